#include "execution/measure_routes.hpp"

#include <algorithm>
#include <deque>

#include "dp/detail/driver/devices.hpp"
#include "dp/detail/driver/inspector.hpp"
#include "dp/detail/execution/stopwatch.hpp"

namespace dp::detail {
namespace {

/// The most used come first, in case the budget runs out.
constexpr std::array measured_kinds{CollectiveKind::all_reduce, CollectiveKind::broadcast,
                                    CollectiveKind::all_gather, CollectiveKind::reduce_scatter,
                                    CollectiveKind::reduce,     CollectiveKind::scatter,
                                    CollectiveKind::gather};
constexpr std::size_t common_kinds = 4;
constexpr std::uint64_t largest_sample = std::uint64_t{32} << 20;
/// The sizes are the largest, halved so many times. They lie closer where algorithms change.
constexpr std::array sample_halvings{13, 9, 7, 6, 5, 4, 2, 0};
/// An extra sample is so many times the largest. It repeats tensors, and so takes no more memory.
constexpr int extra_growth = 8;
/// A route's time is in proportion to the size once four times that takes so many times as long.
constexpr double proportional_ratio = 3.6;
/// A route that takes this many times as long as another needs no exact figure.
constexpr double outrun_ratio = 2;

struct RouteFailed {
  std::optional<Failure> failure;  ///< Empty if the kernels went round a link by themselves.
};

/// Makes the Collectives that calls on one float32 tensor would, on two buffers of each rank.
class SampleCalls {
 public:
  SampleCalls(const Executor& executor, std::uint64_t bytes, const char* call,
              const char* operation)
      : devices_(executor.ranks()), call_(call), operation_(operation) {
    for (const Device device : devices_) {
      for (std::vector<Memory>* buffers : {&inputs_, &outputs_}) {
        if (!buffers->emplace_back(Memory::try_allocate(executor.driver(), device, bytes, call)))
          throw Stopwatch::Stopped{to_string(device) + " had no room for the samples"};
      }
    }
  }

  const std::vector<Memory>& outputs() const { return outputs_; }

  /// `bytes` counts the larger side, and may exceed the buffers.
  Collective make(CollectiveKind kind, std::uint64_t bytes, int root) {
    Collective made{kind, call_, operation_};
    made.local.resize(is_reduction(kind) || kind == CollectiveKind::broadcast ? 0 : ranks());
    // Shares overlap rather than be cut into more tensors, each of which would cost launches.
    const int parts = protocol::has_shares(kind) ? ranks() : 1;
    const std::uint64_t room = inputs_[0].bytes();
    const std::uint64_t tensors = divide_up(bytes / parts, room);
    const std::uint64_t share = bytes / parts / tensors / flat_alignment * flat_alignment;
    for (int part = 0; part < parts; ++part) {
      const std::uint64_t offset = part % (room / share) * share;
      const auto layout = [&](const std::vector<Memory>& buffers, int rank, bool has_shares) {
        const TensorView& view = views_.emplace_back(
            buffers[rank].data() + (has_shares ? offset : 0), devices_[rank], DType::float32,
            Shape{static_cast<std::int64_t>(share / sizeof(float))});
        return FlatLayout{rank, std::vector<CheckedTensor>(tensors, {&view, true})};
      };
      const bool to_all = kind == CollectiveKind::broadcast || kind == CollectiveKind::all_gather ||
                          kind == CollectiveKind::all_reduce;
      const int source = protocol::has_output_shares(kind) ? part : root;
      const int target = protocol::has_input_shares(kind) ? part : root;
      std::vector<FlatLayout> layouts;
      for (int rank = 0; rank < ranks(); ++rank) {
        if (is_reduction(kind) || rank == source)
          layouts.push_back(layout(inputs_, rank, protocol::has_input_shares(kind)));
      }
      const auto sources = static_cast<int>(layouts.size());
      for (int rank = 0; rank < ranks(); ++rank) {
        if (!to_all && rank != target) continue;
        FlatLayout to = layout(outputs_, rank, protocol::has_output_shares(kind));
        const bool is_local = !is_reduction(kind) && rank == source;
        if (is_local && !made.local.empty())
          made.local[rank].assign(tensors,
                                  move_between(*layouts[0].tensors[0].view, views_.back()));
        if (!is_local || kind == CollectiveKind::all_gather) layouts.push_back(std::move(to));
      }
      if (layouts.size() > 1) made.add_transfer(std::move(layouts), sources, 0);
    }
    views_.clear();
    return made;
  }

 private:
  int ranks() const { return static_cast<int>(devices_.size()); }

  const DeviceList& devices_;
  const char* call_;
  const char* operation_;
  std::vector<Memory> inputs_;
  std::vector<Memory> outputs_;
  std::deque<TensorView> views_;
};

/// For each kind of call and from the smallest size up, it plans the call on every route as a
/// prepared operation would be, checks included, and has the Stopwatch compare them.
class RouteTimer {
 public:
  RouteTimer(Executor& executor, Transports& transports, RouteChooser& chooser,
             Stopwatch& stopwatch, const char* call, const char* operation)
      : executor_(executor),
        roots_(transports.telling_roots()),
        chooser_(chooser),
        stopwatch_(stopwatch),
        call_(call),
        checking_(executor.options().verify_every == 1 ? Checking::on : Checking::off),
        largest_(std::min(largest_sample, executor.options().bucket_bytes)),
        calls_(executor, largest_, call, operation) {}

  /// What matters less comes later, since the budget or the memory may run out.
  void measure() {
    for (const CollectiveKind kind : measured_kinds) add_series(kind, std::nullopt);
    refine(0, common_kinds);
    refine(common_kinds, measured_kinds.size());
  }

  /// Gives the chooser and the Stopwatch's record the series that were finished.
  void hand_over() {
    RouteTimes times;
    for (const Series& series : all_) {
      for (const Row& row : series.rows) {
        for (const Sample& each : row.samples)
          times.add(series.kind, each.route, row.bytes, {each.seconds, series.delay}, series.root);
      }
    }
    chooser_.set_times(times);
    for (const Series& series : all_) {
      for (const Row& row : series.rows) record(series, row, times);
    }
  }

 private:
  struct Sample {
    Route route;
    double steps = 0;  ///< Of its plan.
    double seconds = 0;
    bool timed = false;  ///< If not, its time is in proportion to that of the row before.
  };
  struct Row {
    std::uint64_t bytes = 0;
    std::vector<Sample> samples;

    const Sample* find(Route route) const {
      const auto found = std::find_if(samples.begin(), samples.end(),
                                      [route](const Sample& each) { return each.route == route; });
      return found == samples.end() ? nullptr : &*found;
    }
  };
  struct Series {
    CollectiveKind kind;
    std::optional<int> root;  ///< Empty if it stands for every root that has no series of its own.
    double delay = 0;         ///< What a busy GPU may have added to any time.
    std::vector<Row> rows = {};
  };

  double busy_delay() { return stopwatch_.busy_delay_in_own_slices(calls_.outputs(), call_); }

  Series& add_series(CollectiveKind kind, std::optional<int> root) {
    const std::uint64_t unit = executor_.ranks().size() * flat_alignment;
    Series series{kind, root, busy_delay()};
    for (const int halvings : sample_halvings) {
      // On a busy GPU the middle sizes would show only waits, and use up the budget.
      if (series.delay > 0 && halvings != sample_halvings.front() && halvings > 2) continue;
      const std::uint64_t bytes = std::max((largest_ >> halvings) / unit * unit, unit);
      if (series.rows.empty() || bytes > series.rows.back().bytes) add_row(series, bytes);
    }
    series.delay = std::max(series.delay, busy_delay());
    // A route waits for a busy GPU once for each trip to it, and its smallest call is all waiting.
    for (const Sample& each : series.rows.front().samples) {
      if (series.delay > 0) series.delay = std::max(series.delay, each.seconds);
    }
    return all_.emplace_back(std::move(series));
  }

  /// Adds the extra samples and the other roots, for this range of measured_kinds.
  void refine(std::size_t first, std::size_t last) {
    for (std::size_t i = first; i < last; ++i) add_extra_row(all_[i]);
    for (std::size_t i = first; i < last; ++i) {
      if (!has_root(measured_kinds[i])) continue;
      // A ring from one root leaves out one link, which may be the slow one.
      for (const int root : gsl::span(roots_).subspan(1))
        add_extra_row(add_series(measured_kinds[i], root));
    }
  }

  void add_extra_row(Series& series) {
    add_row(series, extra_growth * series.rows.back().bytes);
    // Times with waits cannot be set beside those that were foreseen without any.
    if (series.delay == 0 && stopwatch_.includes_waits()) series.rows.pop_back();
  }

  Collective call_of(const Series& series, std::uint64_t bytes) {
    return calls_.make(series.kind, bytes, series.root.value_or(roots_.front()));
  }

  /// A large sample that need not run, since its time follows from the two before and its plan.
  std::optional<Sample> foreseen(const Series& series, Route route, const Collective& collective,
                                 std::uint64_t bytes) {
    if (2 * bytes <= largest_ || series.rows.size() < 2) return std::nullopt;
    const Row& row = series.rows.back();
    const Sample* last = row.find(route);
    const Sample* before = series.rows[series.rows.size() - 2].find(route);
    if (last == nullptr || before == nullptr) return std::nullopt;
    const bool in_proportion = last->seconds > proportional_ratio * before->seconds;
    const bool outrun = std::any_of(row.samples.begin(), row.samples.end(), [&](const auto& other) {
      return last->seconds - series.delay > outrun_ratio * other.seconds;
    });
    if (!outrun && !(in_proportion && bytes > largest_)) return std::nullopt;
    // Launches that grew with the size look like a rate, until the plan takes larger chunks.
    const bool bound_by_rate = in_proportion && last->steps < 2 * before->steps;
    const double growth = static_cast<double>(bytes) / static_cast<double>(row.bytes);
    const double steps = steps_of(chooser_.plan(collective, route, checking_));
    if (!bound_by_rate && steps <= 0.9 * growth * last->steps) return std::nullopt;
    return Sample{route, steps, growth * last->seconds, false};
  }

  static double steps_of(const Plan& plan) { return static_cast<double>(plan.steps.size()); }

  void add_row(Series& series, std::uint64_t bytes) {
    const Collective collective = call_of(series, bytes);
    Row row{bytes, {}};
    std::vector<Stopwatch::Contender> contenders;
    for (const Route route : chooser_.candidates(collective, checking_)) {
      if (route == Route::kernels &&
          bytes > inspector_of(executor_.driver()).largest_timed_by_kernels()) {
        continue;
      }
      if (const std::optional<Sample> known = foreseen(series, route, collective, bytes)) {
        row.samples.push_back(*known);
        continue;
      }
      // Executables are used again, since a free of their tables would wait for the whole GPU.
      Executable& executable = executables_.at(static_cast<std::size_t>(route));
      if (!chooser_.compile(executable, collective, route, checking_))
        throw Stopwatch::Stopped{"dp's kernels had no room"};
      executable.ignore_checks();
      row.samples.push_back({route, steps_of(executable.plan()), 0, true});
      contenders.push_back({[this, &executable] { run(executable); }});
      contenders.back().ignores_slices =
          spans_gpus_ && (route == Route::p2p || route == Route::staged);
    }
    if (fallback_count() != fallbacks_) throw Stopwatch::Stopped{"memory was short"};
    const std::vector<Timing> timings = stopwatch_.compare(contenders);
    auto timing = timings.begin();
    for (Sample& each : row.samples) {
      if (each.timed) each.seconds = timing++->seconds;
    }
    series.rows.push_back(std::move(row));
  }

  void run(Executable& executable) {
    const bool by_kernels = executable.plan().by_kernels;
    // The kernels steer by what they send each other, so their bytes matter.
    const Monitor::Scope scope(executor_.driver(), by_kernels ? Phase::setup : Phase::timing,
                               "sample");
    // Another route's plan may have taken the place of its staging rings.
    if (executable.reserve(executor_.workspace(), call_))
      throw Stopwatch::Stopped{"memory was short"};
    Outcome outcome;
    executor_.execute(executable, call_, outcome);
    if (outcome.failure && !outcome.failure->recoverable())
      give_up(executor_.options(), call_, *outcome.failure);
    if (outcome.failure || (by_kernels && !executor_.kernels().bad_links().empty()))
      throw RouteFailed{std::move(outcome.failure)};
  }

  /// The report has the routes that were timed, and the chosen one in any case.
  void record(const Series& series, const Row& row, const RouteTimes& times) {
    const Route chosen = chooser_.choose(call_of(series, row.bytes), checking_);
    RouteMeasurement shown{std::string(name_of(series.kind)),
                           row.bytes,
                           {},
                           std::string(name_of(chosen)),
                           series.root};
    for (const Sample& each : row.samples) {
      if (each.timed) shown.times.push_back({std::string(name_of(each.route)), each.seconds});
    }
    if (shown.times.empty()) return;
    if (const Sample* own = row.find(chosen); own == nullptr || !own->timed) {
      const auto estimate = times.estimate(series.kind, chosen, row.bytes, series.root);
      shown.times.push_back({shown.chosen, estimate.value_or(Timing{}).seconds});
    }
    stopwatch_.record(std::move(shown));
  }

  std::uint64_t fallback_count() const {
    std::uint64_t count = 0;
    executor_.monitor().update([&](const Report& report) { count = report.fallback_count; });
    return count;
  }

  Executor& executor_;
  std::vector<int> roots_;
  RouteChooser& chooser_;
  Stopwatch& stopwatch_;
  const char* call_;
  Checking checking_;
  std::uint64_t largest_;
  bool spans_gpus_ = gpus_among(executor_.ranks()) > 1;
  std::uint64_t fallbacks_ = fallback_count();
  SampleCalls calls_;
  std::array<Executable, 4> executables_;  // By route.
  std::vector<Series> all_;
};

}  // namespace

std::optional<Failure> measure_routes(Executor& executor, Transports& transports,
                                      RouteChooser& chooser, const char* call,
                                      const char* operation) {
  Stopwatch stopwatch(executor, nullptr, transports.time_spent_on_links());
  std::optional<Failure> failure;
  std::string why_stopped;
  std::optional<RouteTimer> timer;
  try {
    timer.emplace(executor, transports, chooser, stopwatch, call, operation);
    timer->measure();
  } catch (const Stopwatch::Stopped& stopped) {
    why_stopped = stopped.why;
  } catch (const RouteFailed& failed) {
    failure = failed.failure;
    why_stopped = "a route failed";
  } catch (const Unrecoverable&) {
    throw;
  } catch (const Error& error) {
    why_stopped = std::string("it met an error (") + error.what() + ")";
  }
  if (timer) timer->hand_over();
  stopwatch.finish(why_stopped);
  return failure;
}

}  // namespace dp::detail
