#include "execution/measure_routes.hpp"

#include <algorithm>
#include <deque>
#include <set>

#include "dp/detail/driver/inspector.hpp"
#include "dp/detail/execution/stopwatch.hpp"

namespace dp::detail {
namespace {

/// The most used come first, in case the budget runs out.
constexpr std::array measured_kinds{CollectiveKind::all_reduce, CollectiveKind::broadcast,
                                    CollectiveKind::all_gather, CollectiveKind::reduce_scatter,
                                    CollectiveKind::reduce,     CollectiveKind::scatter,
                                    CollectiveKind::gather};
constexpr std::uint64_t largest_sample = std::uint64_t{32} << 20;
/// The sizes are the largest, halved so many times. They lie closer where algorithms change.
constexpr std::array sample_halvings{13, 9, 7, 6, 5, 4, 2, 0};
/// An extra sample has the largest tensor so many times, which takes no more memory.
constexpr int tensors_in_extra_sample = 8;
/// A route is bound by its rate, and not by launches, once four times the size takes so many times
/// as long.
constexpr double rate_bound_ratio = 3.6;
/// If it then takes this many times as long as another, larger samples would only use up the
/// budget.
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

  /// `bytes` counts the larger side, and gives each rank a share of whole elements. Beyond the size
  /// of the buffers it is a multiple of that.
  Collective make(CollectiveKind kind, std::uint64_t bytes, int root) {
    Collective made{kind, call_, operation_};
    made.local.resize(is_reduction(kind) || kind == CollectiveKind::broadcast ? 0 : ranks());
    const std::uint64_t tensors = divide_up(bytes, inputs_[0].bytes());
    const bool whole = !protocol::has_shares(kind);
    const std::uint64_t share = bytes / tensors / (whole ? 1 : ranks());
    for (int part = 0; part < (whole ? 1 : ranks()); ++part) {
      const auto layout = [&](const std::vector<Memory>& buffers, int rank, bool has_shares) {
        const TensorView& view = views_.emplace_back(
            buffers[rank].data() + (has_shares ? part * share : 0), devices_[rank], DType::float32,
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
        transports_(transports),
        chooser_(chooser),
        stopwatch_(stopwatch),
        call_(call),
        checking_(executor.options().verify_every == 1 ? Checking::on : Checking::off),
        largest_(std::min(largest_sample, executor.options().bucket_bytes)),
        calls_(executor, largest_, call, operation) {}

  void measure(CollectiveKind kind) {
    const std::uint64_t unit = executor_.ranks().size() * flat_alignment;
    Series series{kind, {}, stopwatch_.busy_delay(calls_.outputs(), call_)};
    for (const int halvings : sample_halvings) {
      // On a busy GPU the middle sizes would show only waits, and use up the budget.
      if (series.delay > 0 && halvings != sample_halvings.front() && halvings > 2) continue;
      const std::uint64_t bytes = std::max((largest_ >> halvings) / unit * unit, unit);
      if (series.rows.empty() || bytes > series.rows.back().bytes) add_row(series, bytes);
    }
    series.delay = std::max(series.delay, stopwatch_.busy_delay(calls_.outputs(), call_));
    // A route waits for a busy GPU once for each trip to it, and its smallest call is all waiting.
    for (const Timing& each : series.rows.front().timings) {
      if (series.delay > 0) series.delay = std::max(series.delay, each.seconds);
    }
    all_.push_back(std::move(series));
  }

  /// Adds a larger sample wherever launches still hide the rate of some route.
  void extend() {
    for (Series& series : all_) {
      const std::vector<Route>& routes = series.rows.back().routes;
      bool all_known = true;
      for (const Route route : routes) {
        if (is_rate_bound(series, route)) {
          series.finished.insert(route);
        } else {
          all_known = false;
        }
      }
      if (!all_known) add_row(series, tensors_in_extra_sample * series.rows.back().bytes);
    }
  }

  /// Gives the chooser and the Stopwatch's record the kinds that were finished.
  void hand_over() {
    RouteTimes times;
    for (const Series& series : all_) {
      for (const Row& row : series.rows) {
        for (std::size_t i = 0; i < row.routes.size(); ++i) {
          times.add(series.kind, row.routes[i], row.bytes, {row.timings[i].seconds, series.delay});
        }
      }
    }
    chooser_.set_times(times);
    for (Series& series : all_) {
      for (Row& row : series.rows) record(series.kind, row, times);
    }
  }

 private:
  struct Row {
    std::uint64_t bytes = 0;
    std::vector<Route> routes;
    std::vector<Timing> timings;

    /// 0 if the route was not timed.
    double seconds_of(Route route) const {
      const auto found = std::find(routes.begin(), routes.end(), route);
      return found == routes.end() ? 0 : timings[found - routes.begin()].seconds;
    }
  };
  struct Series {
    CollectiveKind kind;
    std::vector<Row> rows;
    double delay = 0;               ///< What a busy GPU may have added to any time.
    std::set<Route> finished = {};  ///< They get no larger samples.
  };

  static bool is_rate_bound(const Series& series, Route route) {
    if (series.rows.size() < 2) return false;
    const double before = series.rows[series.rows.size() - 2].seconds_of(route);
    return before > 0 && series.rows.back().seconds_of(route) > rate_bound_ratio * before;
  }

  void add_row(Series& series, std::uint64_t bytes) {
    const Row& row = series.rows.emplace_back(compare_routes(series.kind, bytes, series.finished));
    if (row.routes.empty()) return series.rows.pop_back();
    const auto faster = [](const Timing& a, const Timing& b) { return a.seconds < b.seconds; };
    const double best = std::min_element(row.timings.begin(), row.timings.end(), faster)->seconds;
    // At smaller sizes such a jump can come from a change of algorithm.
    if (8 * bytes <= largest_) return;
    for (const Route route : row.routes) {
      if (is_rate_bound(series, route) && row.seconds_of(route) > outrun_ratio * best)
        series.finished.insert(route);
    }
  }

  Row compare_routes(CollectiveKind kind, std::uint64_t bytes, const std::set<Route>& left_out) {
    // A ring from one root leaves out one link, which may be the slow one.
    const std::vector<int> roots = has_root(kind) ? transports_.telling_roots() : std::vector{0};
    std::vector<Collective> collectives;
    for (const int root : roots) collectives.push_back(calls_.make(kind, bytes, root));
    Row row{bytes, {}, {}};
    std::vector<Stopwatch::Contender> contenders;
    for (const Route route : chooser_.candidates(collectives[0], checking_)) {
      if (left_out.count(route) != 0 ||
          (route == Route::kernels &&
           bytes > inspector_of(executor_.driver()).largest_timed_by_kernels())) {
        continue;
      }
      // Executables are used again, since a free of their tables would wait for the whole GPU.
      Executable* const first = &executables_.at(2 * static_cast<std::size_t>(route));
      for (std::size_t i = 0; i < roots.size(); ++i) {
        if (!chooser_.compile(first[i], collectives[i], route, checking_))
          throw Stopwatch::Stopped{"dp's kernels had no room"};
        first[i].ignore_checks();
      }
      row.routes.push_back(route);
      const auto from_each_root = [this, first, &roots] {
        for (std::size_t i = 0; i < roots.size(); ++i) run(first[i]);
      };
      contenders.push_back({from_each_root, nullptr, static_cast<int>(roots.size())});
    }
    if (fallback_count() != fallbacks_) throw Stopwatch::Stopped{"memory was short"};
    row.timings = stopwatch_.compare(contenders);
    return row;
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

  void record(CollectiveKind kind, Row& row, const RouteTimes& times) {
    const Route chosen = chooser_.choose(calls_.make(kind, row.bytes, 0), checking_);
    const auto place = static_cast<std::size_t>(
        std::find(row.routes.begin(), row.routes.end(), chosen) - row.routes.begin());
    if (place == row.routes.size()) {
      row.routes.push_back(chosen);
      row.timings.push_back(times.estimate(kind, chosen, row.bytes).value_or(Timing{}));
    }
    std::vector<std::string> names;
    for (const Route route : row.routes) names.emplace_back(name_of(route));
    stopwatch_.record(kind, row.bytes, names, row.timings, place);
  }

  std::uint64_t fallback_count() const {
    std::uint64_t count = 0;
    executor_.monitor().update([&](const Report& report) { count = report.fallback_count; });
    return count;
  }

  Executor& executor_;
  Transports& transports_;
  RouteChooser& chooser_;
  Stopwatch& stopwatch_;
  const char* call_;
  Checking checking_;
  std::uint64_t largest_;
  std::uint64_t fallbacks_ = fallback_count();
  SampleCalls calls_;
  std::array<Executable, 8> executables_;  // For each route, one for each of two roots.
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
    for (const CollectiveKind kind : measured_kinds) timer->measure(kind);
    timer->extend();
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
