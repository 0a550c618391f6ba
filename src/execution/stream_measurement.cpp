// Times a Communicator's routes as its calls run them, and fixes its choices:
//
//   1. Pieces over each link alone show which links are slower than the rest. A larger sample then
//      shows which of those are slower than the host.
//   2. An all-reduce with all links, without those, and with none decides which links pieces
//      usually go round. A small one decides whether packets and signals do so too.
//   3. For each kind of call, two sizes decide which links its pieces go round, and two more from
//      which sizes NCCL and copy engines carry it.
//   4. The ends of the slowest link repeat that as roots.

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
/// Links or copy engines that take this many times as long over an all-reduce are of no use for any
/// call.
constexpr double useless_ratio = 2;
/// Up to this ratio copy engines serve calls beside other work, which kernels would slow by about
/// as much.
constexpr double overlapped_copies_ratio = 1.25;
/// NCCL gets no large sample if its small one takes so many times as long as pieces, and also more
/// seconds than its fixed cost explains. It would lose, and use up the budget. Copies always get
/// one, since their fixed cost grows with the ranks of a process.
constexpr double far_behind_ratio = 4;
constexpr double longest_small_sample = 2e-3;

std::uint64_t largest_stream_sample(Driver& driver, const Options& options) {
  return std::min({std::uint64_t{32} << 20,
                   LaunchLimits::bucket_of(options) * sizeof(protocol::Vector),
                   inspector_of(driver).largest_timed_by_kernels()});
}

const char* stream_name(Route route) {
  if (route == Route::nccl) return "nccl";
  return route == Route::staged ? "copies" : "pieces";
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
    for (const CollectiveKind kind : timed_kinds) choose({kind, std::nullopt});
    if (suspects_.empty()) return;
    // NCCL's ring leaves a slow link out for one root, and a root's own links carry most pieces.
    for (const CollectiveKind kind : timed_kinds) {
      for (const int root : {suspects_[0].first, suspects_[0].second}) {
        if (has_root(kind) && root != usual_root(ranks_, suspects_)) choose({kind, root});
      }
    }
  }

  /// Leaves every channel with the links that were chosen. Packets look them up only now and then.
  void settle() {
    engine_.watchdog_->leave_unused(unused_);
    if (!changed_links_) return;
    stopwatch_.any(false);
    queue_and_wait(collective({CollectiveKind::broadcast}, largest_, unused_), 1);
  }

 private:
  using Links = std::vector<protocol::RankSet>;  // By rank.
  using Pair = std::pair<int, int>;

  /// The calls for which one choice is made, as in LaunchChoices::set.
  struct Calls {
    CollectiveKind kind;
    std::optional<int> root = std::nullopt;
  };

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

  std::uint64_t packet_sample() const {
    return engine_.limits_.packet_vectors / 2 * sizeof(protocol::Vector);
  }

  Sample collective(Calls calls, std::uint64_t bytes, const Links& unused,
                    Route route = Route::kernels) const {
    const CollectiveKind kind = calls.kind;
    const int root = has_root(kind) ? calls.root.value_or(usual_root(ranks_, suspects_)) : 0;
    LaunchLimits limits = engine_.limits_;
    limits.through_host = limits.through_host || unused != Links(ranks_);
    if (bytes > packet_sample()) limits.packet_vectors = 0;
    LaunchChoice forced = limits.choices.of(kind, root);
    forced.nccl_halvings = route == Route::nccl ? 63 : 0;
    forced.copied_above = route == Route::staged ? 1 : 0;
    limits.choices.set(kind, root, forced);
    const std::uint64_t vectors =
        bytes / sizeof(protocol::Vector) / (protocol::has_shares(kind) ? ranks_ : 1);
    Sample sample{{}, unused};
    for (const int rank : own_ranks()) {
      const std::size_t i = sample.plans.size();
      const bool reads = kind != CollectiveKind::broadcast || rank == root;
      const bool writes = kind != CollectiveKind::reduce || rank == root;
      LaunchPlan& plan = sample.plans.emplace_back(
          CollectivePlanner(limits, kind, Reduction::sum, root)
              .plan({{reads ? inputs_[i].data() : nullptr, writes ? outputs_[i].data() : nullptr,
                      DType::float32, vectors * sizeof(protocol::Vector) / sizeof(float)}}));
      plan.parts.back().launch.arguments.ends_call = 0;
      plan.parts.front().launch.arguments.fresh_links = 1;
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
    // A lone link has no others to be compared with.
    if (times.size() == 1) suspects_ = {times[0].second};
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
      suspects_.insert(suspects_.begin(), pair);
      const std::uint64_t bytes = largest_ / 2;
      if (fastest_of(compare({exchange(pair, bytes, unused_), exchange(pair, bytes, links_)})) == 0)
        continue;
      slow[pair.first] |= protocol::only(pair.second);
      slow[pair.second] |= protocol::only(pair.first);
    }
    return slow;
  }

  /// Reports a time for each set of links to go round. The budget must not be able to end between
  /// this and the choice that it names.
  void record_links(Calls calls, std::uint64_t bytes, const std::string& route,
                    const std::vector<Links>& sets, const std::vector<Timing>& timings) {
    RouteMeasurement row{std::string(name_of(calls.kind)), bytes, {}, {}, calls.root};
    for (std::size_t i = 0; i < sets.size(); ++i) {
      const char* way = sets[i] == links_ ? " through the host" : " round slow links";
      row.times.push_back(
          {route + (sets[i] == Links(ranks_) ? " over links" : way), timings[i].seconds});
    }
    row.chosen = row.times[fastest_of(timings)].route;
    stopwatch_.record(std::move(row));
  }

  /// Times and reports an all-reduce for each set, whose links not even signals use.
  std::vector<Timing> compare_unused(std::uint64_t bytes, const std::string& route,
                                     const std::vector<Links>& sets) {
    std::vector<Sample> samples;
    for (const Links& set : sets)
      samples.push_back(collective({CollectiveKind::all_reduce}, bytes, set));
    std::vector<Timing> timings = compare(samples);
    record_links({CollectiveKind::all_reduce}, bytes, route, sets, timings);
    return timings;
  }

  void choose_links() {
    if (links_ == Links(ranks_)) return;
    // Each set holds the ones before it.
    std::vector<Links> sets{Links(ranks_), links_};
    if (const Links slow = slower_than_host(); slow != sets[0] && slow != links_)
      sets.insert(sets.begin() + 1, slow);
    const std::vector<Timing> timings = compare_unused(largest_, "pieces", sets);
    const std::size_t usual = fastest_of(timings);
    engine_.bypasses_[0] = unused_ = sets[usual];
    // A link that has lost its rate may still have the shorter trip, which is what packets need.
    std::size_t least = usual;
    if (usual != 0) {
      const std::vector<Links> fewer(sets.rend() - static_cast<std::ptrdiff_t>(usual) - 1,
                                     sets.rend());
      least -= fastest_of(compare_unused(packet_sample(), "packets", fewer));
      unused_ = sets[least];
    }
    for (std::size_t i = least; i < sets.size(); ++i) {
      if (i != usual && timings[i].seconds < useless_ratio * timings[usual].seconds)
        engine_.bypasses_.push_back(sets[i]);
    }
  }

  void choose(Calls calls) {
    LaunchChoices& choices = engine_.limits_.choices;
    LaunchChoice choice = choices.of(calls.kind, calls.root);
    choice.bypass = choose_bypass(calls);
    // The samples that follow take these links.
    choices.set(calls.kind, calls.root, choice);
    choose_sizes(calls, choice);
    choices.set(calls.kind, calls.root, choice);
  }

  LaunchChoice::Bypass choose_bypass(Calls calls) {
    const std::vector<Links>& sets = engine_.bypasses_;
    if (sets.size() == 1) return {};
    const auto times_at = [&](std::uint64_t bytes) {
      std::vector<Sample> samples(sets.size(), collective(calls, bytes, unused_));
      for (std::size_t i = 0; i < sets.size(); ++i) {
        for (LaunchPlan& plan : samples[i].plans)
          plan.parts[0].bypass = static_cast<std::uint8_t>(i);
      }
      return compare(samples);
    };
    const std::array sizes{largest_ / 64, largest_ / 4};
    const std::vector<Timing> low = times_at(sizes[0]);
    const std::vector<Timing> high = times_at(sizes[1]);
    record_links(calls, sizes[0], "pieces", sets, low);
    record_links(calls, sizes[1], "pieces", sets, high);
    const std::size_t small = fastest_of(low);
    const std::size_t large = fastest_of(high);
    // The choice changes where the lines through their times cross.
    const double lead = std::max(low[large].seconds - low[small].seconds, 1e-9);
    const double lag = std::max(high[small].seconds - high[large].seconds, 0.0);
    const auto beyond =
        static_cast<std::uint64_t>(lead / (lead + lag) * static_cast<double>(sizes[1] - sizes[0]));
    // The largest all-reduce has been timed too, and chose the first set.
    const std::uint64_t limit = calls.kind == CollectiveKind::all_reduce
                                    ? largest_ / 2 / sizeof(protocol::Vector)
                                    : UINT64_MAX;
    return {static_cast<std::uint8_t>(small), static_cast<std::uint8_t>(large),
            (sizes[0] + beyond) / sizeof(protocol::Vector), limit};
  }

  void choose_sizes(Calls calls, LaunchChoice& choice) {
    const CollectiveKind kind = calls.kind;
    const Options& options = engine_.engine_->options();
    LaunchLimits& limits = engine_.limits_;
    const bool times_nccl = engine_.nccl_ && (!is_reduction(kind) || limits.nccl_reduces);
    std::vector<Route> routes{Route::kernels};
    if (times_nccl) routes.push_back(Route::nccl);
    if (times_copies_) routes.push_back(Route::staged);
    if (routes.size() == 1) return;
    const std::array sizes{engine_.least_nccl_bytes(), largest_};
    RouteTimes times;
    std::array<std::vector<Route>, 2> timed{routes};
    for (std::size_t size = 0; size < sizes.size(); ++size) {
      std::vector<Sample> samples;
      for (const Route route : timed[size])
        samples.push_back(collective(calls, sizes[size], unused_, route));
      const std::vector<Timing> timings = compare(samples);
      const double most = std::max(longest_small_sample, far_behind_ratio * timings[0].seconds);
      for (std::size_t i = 0; i < timings.size(); ++i) {
        times.add(kind, timed[size][i], sizes[size], timings[i]);
        if (size == 0 &&
            (routes[i] != Route::nccl || timings[i].seconds - timings[i].doubt <= most))
          timed[1].push_back(routes[i]);
      }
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
    choice.nccl_halvings = by_nccl;
    choice.copied_above = by_copies != 0 ? (bucket >> by_copies) / sizeof(protocol::Vector) : 0;
    if (times_copies_ && kind == timed_kinds[0]) {
      const double ratio = of(Route::staged, bucket).seconds / of(rival(bucket), bucket).seconds;
      times_copies_ = ratio < useless_ratio;
      limits.overlapped_copied_above =
          times_copies_ && (options.copy_engines || ratio < overlapped_copies_ratio)
              ? LaunchLimits::overlap_threshold(options)
              : 0;
    }

    for (std::size_t size = 0; size < sizes.size(); ++size) {
      const std::uint64_t bytes = sizes[size];
      const Route chosen = bytes > bucket >> by_copies ? Route::staged : rival(bytes);
      RouteMeasurement row{std::string(name_of(kind)), bytes, {}, stream_name(chosen), calls.root};
      for (const Route route : timed[size])
        row.times.push_back({stream_name(route), of(route, bytes).seconds});
      stopwatch_.record(std::move(row));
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
  Links unused_;                // By signals too.
  std::vector<Pair> suspects_;  // The links that may be slow, from the slowest on.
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
  stopwatch.finish(why_stopped);
}

}  // namespace dp::detail
