#include "dp/detail/execution/stopwatch.hpp"

#include <algorithm>
#include <gsl/util>

#include "dp/detail/execution/allowed_transports.hpp"

namespace dp::detail {
namespace {

/// With smaller buckets, samples would show little but launches.
constexpr std::uint64_t least_measured_bucket = std::uint64_t{1} << 20;

constexpr std::size_t most_rounds = 7;
/// Beside other work, runs seldom agree, and more of them would only use up the budget.
constexpr std::size_t most_busy_rounds = 3;
/// A route needs no more runs once its best two are this close.
constexpr double settled_ratio = 1.02;
/// Nor if its third run still takes this many times as long as another route's best.
constexpr double hopeless_ratio = 1.5;

/// An idle GPU runs a tiny kernel in some 10 us, and another program's time slice is milliseconds.
constexpr Duration longest_idle_launch = std::chrono::microseconds(250);
constexpr std::size_t busy_samples = 5;
constexpr Duration longest_in_one_slice = std::chrono::microseconds(1500);
constexpr int most_attempts = 3;

/// The clock's kernel runs beside all other work, and a wait for it must not time out.
bool allows_slice_clock(const Options& options) {
  return options.max_busy_gpus == 0 && !launches_block() &&
         std::min(options.transfer_timeout, options.nccl_timeout) >= 5 * SliceClock::longest_launch;
}

double in_seconds(Duration time) { return std::chrono::duration<double>(time).count(); }

}  // namespace

std::string why_unmeasured(const Options& options, std::size_t ranks) {
  if (ranks < 2) return "there is one rank";
  if (has_chosen_order(options)) return "the order of transports was given";
  if (options.measure_budget == Duration::zero()) return "DP_MEASURE is off";
  if (!options.prove) return "DP_PROVE is off";
  if (options.bucket_bytes < least_measured_bucket) return "buckets are smaller than 1 MiB";
  if (!inspector_of(*options.backend.driver()).works_in_parallel())
    return "the simulator's random schedule says nothing of speed";
  return "";
}

Stopwatch::Stopwatch(Executor& executor, ProcessGroup* processes, Duration spent)
    : executor_(executor),
      driver_(executor.driver()),
      processes_(processes),
      start_(driver_.now() - spent) {}

Duration Stopwatch::slowest(Duration own) {
  if (processes_ == nullptr) return own;
  const std::vector<Duration> all = processes_->all_gather(own);
  return *std::max_element(all.begin(), all.end());
}

bool Stopwatch::any(bool condition) { return slowest(Duration(condition ? 1 : 0)).count() != 0; }

double Stopwatch::time(const Contender& contender) {
  if (contender.prepare) contender.prepare();
  // This also lines the processes up.
  if (any(driver_.now() - start_ >= executor_.options().measure_budget))
    throw Stopped{"the budget (DP_MEASURE) ran out"};
  return in_seconds(slowest(time_of(contender))) / contender.calls;
}

Duration Stopwatch::time_of(const Contender& contender) {
  for (int attempt = 1, failures = 0; clock_ && !includes_waits_; ++attempt) {
    const std::optional<Duration> first = clock_->start();
    const Duration begin = driver_.now();
    if (first) contender.run();
    const Duration wall = driver_.now() - begin;
    const std::optional<Duration> last = first ? clock_->read() : std::nullopt;
    if (!last) {
      // A first run may free memory, and so wait for the clock. If two do, the clock is of no use.
      stop_clock();
      includes_waits_ = ++failures == 2;
      continue;
    }
    const Duration own = *last - *first;
    if (wall - own < longest_idle_launch) return wall;
    // The host works on while the clock stands, so a run that fits a slice gets another chance.
    if (own > longest_in_one_slice || attempt >= most_attempts)
      return contender.ignores_slices ? wall : own;
  }
  const Duration begin = driver_.now();
  contender.run();
  return driver_.now() - begin;
}

void Stopwatch::stop_clock() noexcept {
  if (clock_) clock_->stop();
}

std::vector<Timing> Stopwatch::compare(const std::vector<Contender>& contenders) {
  const auto end = gsl::finally([this] { stop_clock(); });
  std::vector<std::vector<double>> samples(contenders.size());  // Each in rising order.
  for (std::size_t round = 0; round < (includes_waits_ ? most_busy_rounds : most_rounds); ++round) {
    double best = 0;
    for (const std::vector<double>& own : samples) {
      if (!own.empty() && (best == 0 || own[0] < best)) best = own[0];
    }
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      std::vector<double>& own = samples[i];
      if (own.size() >= 2 && own[1] <= settled_ratio * own[0]) continue;
      if (own.size() >= 3 && own[0] > hopeless_ratio * best) continue;
      const double seconds = time(contenders[i]);
      own.insert(std::upper_bound(own.begin(), own.end(), seconds), seconds);
    }
  }
  std::vector<Timing> timings;
  for (const std::vector<double>& own : samples) timings.push_back({own[1]});
  return timings;
}

std::map<int, Duration> Stopwatch::waits(const std::vector<Memory>& memory, const char* call) {
  const auto end = gsl::finally([this] { stop_clock(); });
  const Options& options = executor_.options();
  std::map<int, Duration> waits;
  for (std::size_t rank = 0; rank < memory.size(); ++rank) {
    const Queue queue = executor_.workspace()
                            .stream({PlanStream::Kind::kernels, static_cast<int>(rank)}, 1, call)
                            .queue();
    if (waits.count(queue.device.ordinal()) != 0) continue;
    ReduceLaunch launch;
    launch.elements = probe_bytes / 2 / sizeof(float);
    launch.input_count = 1;
    launch.inputs[0] = memory[rank].data();
    launch.output = memory[rank].data() + probe_bytes / 2;
    const auto run = [&] {
      check(driver_, driver_.reduce(queue, launch), call, queue.device);
      // After a query that fails the kernel may still run, and so still need its memory.
      const Status status = poll_for(driver_, options.transfer_timeout, [&] {
        return pending_unless_fatal(driver_.query_stream(queue));
      });
      if (status.pending())
        give_up(options, call, Failure::hang({queue.device}, options.transfer_timeout));
      check(driver_, status, call, queue.device);
    };
    std::array<Duration, busy_samples> times{};
    for (Duration& each : times) each = time_of({run});
    std::sort(times.begin(), times.end());
    if (times[busy_samples / 2] > longest_idle_launch) waits[queue.device.ordinal()] = times.back();
  }
  return waits;
}

double Stopwatch::delay_from(const std::map<int, Duration>& busy) {
  Duration worst{};
  for (const auto& [gpu, wait] : busy) worst = std::max(worst, wait);
  worst = slowest(worst);
  includes_waits_ = includes_waits_ || worst != Duration::zero();
  return in_seconds(worst);
}

double Stopwatch::busy_delay(const std::vector<Memory>& memory, const char* call) {
  return delay_from(waits(memory, call));
}

double Stopwatch::busy_delay_in_own_slices(const std::vector<Memory>& memory, const char* call) {
  std::map<int, Duration> busy = waits(memory, call);
  // The slices of several GPUs need never coincide.
  if (!clock_ && !includes_waits_ && busy.size() == 1 && allows_slice_clock(executor_.options())) {
    clock_ = inspector_of(driver_).slice_clock(busy.begin()->first, call);
    if (clock_) busy = waits(memory, call);
  }
  return delay_from(busy);
}

void Stopwatch::record(RouteMeasurement row) {
  const auto last = std::find_if(rows_.rbegin(), rows_.rend(), [&](const RouteMeasurement& each) {
    return each.operation == row.operation;
  });
  rows_.insert(last == rows_.rend() ? rows_.end() : last.base(), std::move(row));
}

void Stopwatch::finish(const std::string& why_stopped) {
  std::string summary = "took " + duration_text(driver_.now() - start_);
  if (includes_waits_ || clock_) {
    summary += " while other work kept a GPU busy, so ";
    summary += includes_waits_ ? "only wide gaps count" : "the times leave out its time slices";
  }
  if (!why_stopped.empty())
    summary += "; " + why_stopped +
               ", so what was not timed keeps a more general choice or the fixed order";
  executor_.monitor().update([&](Report& report) {
    report.measurements = std::move(rows_);
    report.measurement_summary = std::move(summary);
  });
}

}  // namespace dp::detail
