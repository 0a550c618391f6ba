#include "dp/detail/execution/stopwatch.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "dp/detail/driver/inspector.hpp"
#include "dp/detail/execution/allowed_transports.hpp"

namespace dp::detail {
namespace {

/// With smaller buckets, samples would show little but launches.
constexpr std::uint64_t least_measured_bucket = std::uint64_t{1} << 20;

constexpr std::size_t most_rounds = 7;
/// A route needs no more runs once its best two are this close.
constexpr double settled_ratio = 1.02;
/// Nor if its third run still takes this many times as long as another route's best.
constexpr double hopeless_ratio = 1.5;

/// An idle GPU runs a tiny kernel in some 10 us, and another program's time slice is milliseconds.
constexpr Duration longest_idle_launch = std::chrono::microseconds(250);
constexpr std::size_t busy_samples = 5;
/// A free waits this long at most for the kernel that fills the time slices.
constexpr Duration filler_time = std::chrono::milliseconds(10);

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
  fill_slices();
  // This also lines the processes up.
  if (any(driver_.now() - start_ >= executor_.options().measure_budget))
    throw Stopped{"the budget (DP_MEASURE) ran out"};
  const Duration begin = driver_.now();
  contender.run();
  return in_seconds(slowest(driver_.now() - begin));
}

std::vector<Timing> Stopwatch::compare(const std::vector<Contender>& contenders) {
  std::vector<std::vector<double>> samples(contenders.size());  // Each in rising order.
  for (std::size_t round = 0; round < most_rounds; ++round) {
    double best = 0;
    for (const std::vector<double>& own : samples) {
      if (!own.empty() && (best == 0 || own[0] < best)) best = own[0];
    }
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      std::vector<double>& own = samples[i];
      // Two runs that both sat out another program's slice would also agree.
      if (own.size() >= 2 && own[1] <= settled_ratio * own[0] &&
          (slice_ == Duration::zero() || own[0] < in_seconds(slice_) / 2)) {
        continue;
      }
      if (own.size() >= 3 && own[0] > hopeless_ratio * best) continue;
      const double seconds = time(contenders[i]);
      own.insert(std::upper_bound(own.begin(), own.end(), seconds), seconds);
    }
  }
  std::vector<Timing> timings;
  // Among time slices, the second best says only how often a run is interrupted.
  for (const std::vector<double>& own : samples)
    timings.push_back({own[0], slice_ == Duration::zero() ? own[1] - own[0] : 0});
  return timings;
}

Duration Stopwatch::wait_of(int rank, std::byte* memory, const char* call) {
  const Options& options = executor_.options();
  const Queue queue =
      executor_.workspace().stream({PlanStream::Kind::kernels, rank}, 1, call).queue();
  ReduceLaunch launch;
  launch.elements = probe_bytes / 2 / sizeof(float);
  launch.input_count = 1;
  launch.inputs[0] = memory;
  launch.output = memory + probe_bytes / 2;
  std::array<Duration, busy_samples> times{};
  for (Duration& each : times) {
    const Duration begin = driver_.now();
    check(driver_, driver_.reduce(queue, launch), call, queue.device);
    // After a query that fails the kernel may still run, and so still need its memory.
    const Status status = poll_for(driver_, options.transfer_timeout, [&] {
      return pending_unless_fatal(driver_.query_stream(queue));
    });
    if (status.pending())
      give_up(options, call, Failure::hang({queue.device}, options.transfer_timeout));
    check(driver_, status, call, queue.device);
    each = driver_.now() - begin;
  }
  std::sort(times.begin(), times.end());
  return times[busy_samples / 2] > longest_idle_launch ? times.back() : Duration::zero();
}

double Stopwatch::busy_delay(const std::vector<Memory>& memory, const char* call) {
  Duration worst{};
  std::set<Device> busy;
  if (filler_) busy.insert(filler_.get_deleter().device);
  for (int rank = 0; rank < static_cast<int>(memory.size()); ++rank) {
    if (busy.count(executor_.ranks()[rank]) != 0) continue;
    const Duration wait = wait_of(rank, memory[rank].data(), call);
    if (wait != Duration::zero()) busy.insert(executor_.ranks()[rank]);
    worst = std::max(worst, wait);
  }
  worst = std::max(slowest(worst), slice_);
  const std::vector<std::size_t> counts =
      processes_ != nullptr ? processes_->all_gather(busy.size()) : std::vector{busy.size()};
  const std::size_t count = std::accumulate(counts.begin(), counts.end(), std::size_t{0});
  if (count == 0) return 0;
  // The slices of several GPUs seldom coincide, and a filler would count against the cap.
  if (count > 1 || executor_.options().max_busy_gpus > 0) {
    several_busy_ = true;
    return in_seconds(worst);
  }
  slice_ = worst;
  if (!busy.empty() && !filler_) filler_ = make_stream(driver_, *busy.begin(), call);
  return 0;
}

/// A program loses the rest of its time slice as soon as it has nothing running, as between any two
/// runs. The next would then wait for the other program's slice to end.
void Stopwatch::fill_slices() {
  if (!filler_) return;
  const Queue queue{filler_.get_deleter().device, filler_.get()};
  if (driver_.query_stream(queue).ok())
    static_cast<void>(inspector_of(driver_).burn(queue, filler_time, false));
}

void Stopwatch::record(CollectiveKind kind, std::uint64_t bytes,
                       const std::vector<std::string>& routes, const std::vector<Timing>& timings,
                       std::size_t chosen) {
  RouteMeasurement& row = rows_.emplace_back(
      RouteMeasurement{std::string(name_of(kind)), bytes, {}, routes.at(chosen)});
  for (std::size_t i = 0; i < routes.size(); ++i)
    row.times.push_back({routes[i], timings[i].seconds});
}

void Stopwatch::finish(const std::string& why_stopped) {
  if (filler_) {
    static_cast<void>(poll_for(driver_, executor_.options().transfer_timeout, [this] {
      return driver_.query_stream({filler_.get_deleter().device, filler_.get()});
    }));
  }
  std::string summary = "took " + duration_text(driver_.now() - start_);
  if (several_busy_) {
    summary += " while other work kept GPUs busy, so only wide gaps count";
  } else if (slice_ != Duration::zero()) {
    summary += " while other work kept a GPU busy";
  }
  if (!why_stopped.empty())
    summary += "; " + why_stopped + ", so what was not timed keeps the fixed order";
  executor_.monitor().update([&](Report& report) {
    report.measurements = std::move(rows_);
    report.measurement_summary = std::move(summary);
  });
}

}  // namespace dp::detail
