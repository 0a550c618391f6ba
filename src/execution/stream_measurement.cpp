// Times a Communicator's routes as its calls run them, and fixes its choices:
//
//   1. Pieces over each link alone show which links are slower than the rest. A larger sample then
//      shows which of those are slower than the host.
//   2. An all-reduce with all links, without those, and with none decides which links carry pieces.
//   3. Each kind of call at two sizes decides from which sizes NCCL and copy engines carry it.

#include <algorithm>
#include <cmath>

#include "dp/detail/driver/inspector.hpp"
#include "dp/detail/execution/stopwatch.hpp"
#include "dp/detail/execution/stream_engine.hpp"
#include "dp/detail/execution/transports.hpp"

namespace dp::detail {
namespace {

constexpr std::array timed_kinds{CollectiveKind::all_reduce, CollectiveKind::broadcast,
                                 CollectiveKind::all_gather, CollectiveKind::reduce_scatter,
                                 CollectiveKind::reduce};
/// A sample has so many calls in a row that it lasts this long, since later calls are queued while
/// earlier ones run. On a busy GPU it also has to last many time slices.
constexpr double least_sample_seconds = 0.5e-3;
constexpr int least_waits_in_sample = 16;
constexpr int most_calls_in_sample = 32;
/// A link that takes this many times as long as the median one gets a closer look.
constexpr double suspect_ratio = 1.2;
/// Copy engines that take this many times as long over an all-reduce are of no use for any call.
constexpr double hopeless_copies_ratio = 2;
/// Up to this ratio they serve calls beside other work, which kernels would slow by about as much.
constexpr double overlapped_copies_ratio = 1.25;

std::uint64_t largest_stream_sample(Driver& driver, const Options& options) {
  return std::min({std::uint64_t{32} << 20,
                   LaunchLimits::bucket_of(options) * sizeof(protocol::Vector),
                   inspector_of(driver).largest_timed_by_kernels()});
}

}  // namespace

class StreamEngine::Measurer {
 public:
  Measurer(StreamEngine& engine, Stopwatch& stopwatch)
      : engine_(engine),
        stopwatch_(stopwatch),
        ranks_(engine.memory_->ranks()),
        largest_(largest_stream_sample(engine.driver(), engine.engine_->options())),
        links_(ranks_),
        unused_(ranks_) {}

  void run() {
    allocate();
    for (const int rank : own_ranks()) links_[rank] = engine_.memory_->links(rank);
    if (ProcessGroup* processes = engine_.processes())
      links_ = processes->all_gather(links_[processes->rank()]);
    delay_ = stopwatch_.busy_delay(outputs_, communicator_call);
    choose_links();
    for (const CollectiveKind kind : timed_kinds) choose_sizes(kind);
  }

  /// Leaves every channel with the links that were chosen. Packets look them up only now and then.
  void settle() {
    engine_.watchdog_->leave_unused(unused_);
    if (!changed_links_) return;
    stopwatch_.any(false);
    queue_and_wait(collective(CollectiveKind::broadcast, largest_, unused_), 1);
  }

  const std::vector<protocol::RankSet>& unused() const { return unused_; }

 private:
  using Links = std::vector<protocol::RankSet>;  // By rank.
  using Pair = std::pair<int, int>;

  /// A call on every rank.
  struct Sample {
    std::vector<LaunchPlan> plans;  ///< For this process's ranks.
    Links unused;
  };

  const std::vector<int>& own_ranks() const { return engine_.memory_->own_ranks(); }

  /// The inputs are zeros, since arbitrary floats could overflow and fail NCCL's check.
  void allocate() {
    Driver& driver = engine_.driver();
    bool ready = true;
    for (const int rank : own_ranks()) {
      for (std::vector<Memory>* buffers : {&inputs_, &outputs_}) {
        ready = ready && buffers->emplace_back(Memory::try_allocate(driver, engine_.device(rank),
                                                                    largest_, communicator_call));
      }
    }
    const std::vector<std::byte> zeros(ready ? largest_ : 0);
    for (std::size_t i = 0; i < own_ranks().size() && ready; ++i) {
      const Queue queue = engine_.own_queues_[i];
      ready =
          driver
              .copy(queue, queue.device, inputs_[i].data(), Device::host(), zeros.data(), largest_)
              .ok();
    }
    ready = engine_.await_own_queues(limit()).ok() && ready;
    if (stopwatch_.any(!ready)) throw Stopwatch::Stopped{"a GPU had no room for the samples"};
  }

  /// The kernels' own deadlines come first.
  Duration limit() const {
    return Duration(2 * engine_.memory_->context(own_ranks()[0]).deadlines.nccl);
  }

  Sample collective(CollectiveKind kind, std::uint64_t bytes, const Links& unused,
                    Route route = Route::kernels) const {
    LaunchLimits limits = engine_.limits_;
    limits.through_host = limits.through_host || unused != Links(ranks_);
    limits.packet_vectors = 0;
    limits.nccl_halvings.fill(route == Route::nccl ? 63 : 0);
    limits.copied_above.fill(route == Route::staged ? 1 : 0);
    const std::uint64_t vectors =
        bytes / sizeof(protocol::Vector) / (protocol::has_shares(kind) ? ranks_ : 1);
    Sample sample{{}, unused};
    for (const int rank : own_ranks()) {
      const std::size_t i = sample.plans.size();
      const bool reads = kind != CollectiveKind::broadcast || rank == 0;
      const bool writes = kind != CollectiveKind::reduce || rank == 0;
      LaunchPlan& plan = sample.plans.emplace_back(
          CollectivePlanner(limits, kind, Reduction::sum, 0)
              .plan({{reads ? inputs_[i].data() : nullptr, writes ? outputs_[i].data() : nullptr,
                      DType::float32, vectors * sizeof(protocol::Vector) / sizeof(float)}}));
      plan.parts.back().launch.arguments.ends_call = 0;
    }
    return sample;
  }

  /// Two ranks send to each other.
  Sample exchange(Pair pair, std::uint64_t bytes, const Links& unused) const {
    Sample sample{{}, unused};
    for (const int rank : own_ranks()) {
      const std::size_t i = sample.plans.size();
      LaunchPlan& plan = sample.plans.emplace_back();
      if (rank != pair.first && rank != pair.second) continue;
      const int peer = pair.first + pair.second - rank;
      plan = plan_exchange(engine_.limits_, CollectiveKind::all_to_all,
                           {{inputs_[i].data(), nullptr, DType::uint8, bytes, 0, peer, true},
                            {nullptr, outputs_[i].data(), DType::uint8, bytes, 0, peer, false}});
    }
    return sample;
  }

  void queue_and_wait(const Sample& sample, int calls) {
    try {
      for (int call = 0; call < calls; ++call) {
        for (std::size_t i = 0; i < sample.plans.size(); ++i) {
          engine_.launch_parts(own_ranks()[i], sample.plans[i], engine_.own_queues_[i], false,
                               communicator_call);
        }
      }
    } catch (...) {
      engine_.fail(std::current_exception());
    }
    static_cast<void>(engine_.await_own_queues(limit()));
  }

  /// The sample must outlive it.
  Stopwatch::Contender contender(const Sample& sample, int calls) {
    return {[this, &sample, calls] { queue_and_wait(sample, calls); },
            [this, &sample] { use_links_of(sample); }, calls};
  }

  /// The time of one call of each.
  std::vector<Timing> compare(const std::vector<Sample>& samples) {
    const double wanted = least_sample_seconds + least_waits_in_sample * delay_;
    std::vector<Stopwatch::Contender> contenders;
    for (const Sample& sample : samples) {
      const double once = std::max(stopwatch_.time(contender(sample, 1)) - delay_, 1e-6);
      const double calls = std::min<double>(std::ceil(wanted / once), most_calls_in_sample);
      contenders.push_back(contender(sample, static_cast<int>(calls)));
    }
    std::vector<Timing> timings = stopwatch_.compare(contenders);
    for (std::size_t i = 0; i < timings.size(); ++i)
      timings[i].doubt = 2 * delay_ / contenders[i].calls;
    stop_after_failure();
    return timings;
  }

  /// No kernel runs on any rank, so both ends of a link see the change at the same call.
  void use_links_of(const Sample& sample) {
    engine_.check();
    changed_links_ = changed_links_ || sample.unused != unused_;
    engine_.watchdog_->leave_unused(sample.unused);
  }

  /// The kernels go round a route that fails, which spoils the figures.
  void stop_after_failure() {
    engine_.check();
    if (stopwatch_.any(engine_.engine_->report().fallback_count != fallbacks_))
      throw Stopwatch::Stopped{"a route failed"};
  }

  Links slower_than_host() {
    const DeviceList& gpus = engine_.transports_->devices();
    std::vector<std::pair<double, Pair>> times;
    for (int a = 0; a < ranks_; ++a) {
      for (int b = a + 1; b < ranks_; ++b) {
        if (protocol::has(links_[a], b) && gpus[a] != gpus[b]) times.push_back({0, {a, b}});
      }
    }
    Links slow(ranks_);
    if (times.size() < 2) return slow;
    for (auto& [seconds, pair] : times) {
      const Sample sample = exchange(pair, largest_ / 8, unused_);
      const Stopwatch::Contender once = contender(sample, 1);
      seconds = std::min(stopwatch_.time(once), stopwatch_.time(once));
    }
    std::sort(times.begin(), times.end());
    const double median = times[(times.size() - 1) / 2].first;
    for (const auto& [seconds, pair] : times) {
      if (seconds <= suspect_ratio * median + 2 * delay_) continue;
      const std::uint64_t bytes = largest_ / 2;
      if (fastest_of(compare({exchange(pair, bytes, unused_), exchange(pair, bytes, links_)})) == 0)
        continue;
      slow[pair.first] |= protocol::only(pair.second);
      slow[pair.second] |= protocol::only(pair.first);
    }
    return slow;
  }

  void choose_links() {
    if (links_ == Links(ranks_)) return;
    constexpr CollectiveKind kind = CollectiveKind::all_reduce;
    std::vector<Sample> samples{collective(kind, largest_, unused_),
                                collective(kind, largest_, links_)};
    std::vector<std::string> names{"pieces over links", "pieces through the host"};
    if (const Links slow = slower_than_host(); slow != unused_ && slow != links_) {
      samples.push_back(collective(kind, largest_, slow));
      names.emplace_back("pieces round slow links");
    }
    const std::vector<Timing> timings = compare(samples);
    const std::size_t chosen = fastest_of(timings);
    stopwatch_.record(kind, largest_, names, timings, chosen);
    unused_ = samples[chosen].unused;
    engine_.limits_.through_host = engine_.limits_.through_host || chosen != 0;
  }

  void choose_sizes(CollectiveKind kind) {
    const Options& options = engine_.engine_->options();
    LaunchLimits& limits = engine_.limits_;
    const bool times_nccl = engine_.nccl_ && (!is_reduction(kind) || limits.nccl_reduces);
    std::vector<Route> routes{Route::kernels};
    if (times_nccl) routes.push_back(Route::nccl);
    if (times_copies_) routes.push_back(Route::staged);
    if (routes.size() == 1) return;
    const std::array sizes{engine_.least_nccl_bytes(), largest_};
    RouteTimes times;
    for (const std::uint64_t bytes : sizes) {
      std::vector<Sample> samples;
      for (const Route route : routes) samples.push_back(collective(kind, bytes, unused_, route));
      const std::vector<Timing> timings = compare(samples);
      for (std::size_t i = 0; i < routes.size(); ++i) times.add(kind, routes[i], bytes, timings[i]);
    }
    const auto of = [&](Route route, std::uint64_t bytes) {
      return times.estimate(kind, route, bytes).value();
    };
    const std::uint64_t bucket = LaunchLimits::bucket_of(options) * sizeof(protocol::Vector);
    // Down from a bucket, how often a size can be halved while `wins` holds midway.
    const auto halvings_while = [&](bool wins_bucket, auto wins) {
      std::uint8_t count = wins_bucket ? 1 : 0;
      while (count != 0 && bucket >> count >= 2 * sizes[0] && wins((bucket >> count) / 4 * 3))
        ++count;
      return count;
    };

    // In the fixed order NCCL has the first halving, and pieces have the others.
    const std::uint8_t by_nccl = halvings_while(
        times_nccl && !of(Route::kernels, bucket).clearly_beats(of(Route::nccl, bucket)),
        [&](std::uint64_t bytes) {
          return of(Route::nccl, bytes).clearly_beats(of(Route::kernels, bytes));
        });
    const auto rival = [&](std::uint64_t bytes) {
      return bytes > bucket >> by_nccl ? Route::nccl : Route::kernels;
    };
    const auto copies_win = [&](std::uint64_t bytes) {
      return of(Route::staged, bytes).clearly_beats(of(rival(bytes), bytes));
    };
    const std::uint8_t by_copies = halvings_while(times_copies_ && copies_win(bucket), copies_win);
    const auto index = static_cast<std::size_t>(kind);
    limits.nccl_halvings.at(index) = by_nccl;
    limits.copied_above.at(index) =
        by_copies != 0 ? (bucket >> by_copies) / sizeof(protocol::Vector) : 0;
    if (times_copies_ && kind == timed_kinds[0]) {
      const double ratio = of(Route::staged, bucket).seconds / of(rival(bucket), bucket).seconds;
      times_copies_ = ratio < hopeless_copies_ratio;
      limits.overlapped_copied_above =
          times_copies_ && (options.copy_engines || ratio < overlapped_copies_ratio)
              ? LaunchLimits::overlap_threshold(options)
              : 0;
    }

    for (const std::uint64_t bytes : sizes) {
      const Route chosen = bytes > bucket >> by_copies ? Route::staged : rival(bytes);
      std::vector<std::string> names;
      std::vector<Timing> timings;
      for (const Route route : routes) {
        names.emplace_back(route == Route::nccl ? "nccl"
                                                : (route == Route::staged ? "copies" : "pieces"));
        timings.push_back(of(route, bytes));
      }
      stopwatch_.record(kind, bytes, names, timings,
                        std::find(routes.begin(), routes.end(), chosen) - routes.begin());
    }
  }

  StreamEngine& engine_;
  Stopwatch& stopwatch_;
  int ranks_;
  std::uint64_t largest_;
  std::uint64_t fallbacks_ = engine_.engine_->report().fallback_count;
  std::vector<Memory> inputs_;  // For this process's ranks.
  std::vector<Memory> outputs_;
  Links links_;
  Links unused_;
  bool changed_links_ = false;
  bool times_copies_ = engine_.limits_.copy_piece != 0;
  double delay_ = 0;  // Stopwatch::busy_delay.
};

std::uint64_t StreamEngine::least_nccl_bytes() const {
  const Options& options = engine_->options();
  return measures_ ? largest_stream_sample(driver(), options) / 16
                   : limits_.bucket_vectors * sizeof(protocol::Vector) / 2;
}

void StreamEngine::measure() {
  Stopwatch stopwatch(engine_->executor(), processes(),
                      engine_->transports().time_spent_on_links());
  // Nothing follows the samples, so they need hold no stream.
  for (const int rank : memory_->own_ranks()) watchdog_->release(rank);
  Measurer measurer(*this, stopwatch);
  std::string why_stopped;
  try {
    measurer.run();
  } catch (const Stopwatch::Stopped& stopped) {
    why_stopped = stopped.why;
  }
  measurer.settle();
  check();
  for (const int rank : memory_->own_ranks()) memory_->tell(rank, &protocol::Control::released, 0);
  unused_links_ = measurer.unused();
  stopwatch.finish(why_stopped);
}

}  // namespace dp::detail
