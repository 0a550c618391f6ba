#include <algorithm>
#include <string>

#include "dp/detail/driver/await_frees.hpp"
#include "dp/detail/driver/devices.hpp"
#include "dp/detail/driver/nccl_versions.hpp"
#include "dp/detail/execution/stopwatch.hpp"
#include "dp/detail/execution/stream_engine.hpp"
#include "dp/detail/execution/transports.hpp"

namespace dp::detail {
namespace {

/// What a probe gathers, unless a bucket is smaller.
constexpr std::uint64_t probe_vectors = (256 << 10) / sizeof(protocol::Vector);
constexpr int most_nccl_restarts = 3;

void check_busy_gpus(const Options& options, const DeviceList& ranks) {
  const std::size_t gpus = gpus_among(ranks);
  if (options.max_busy_gpus <= 0 || static_cast<std::size_t>(options.max_busy_gpus) >= gpus) return;
  throw InvalidArgument(communicator_call, "options.max_busy_gpus",
                        "is " + std::to_string(options.max_busy_gpus) +
                            " (DP_MAX_BUSY_GPUS), and all " + std::to_string(gpus) +
                            " GPUs' kernels must run at once. Use dp::Replicator instead");
}

/// Why a Communicator cannot use an NCCL that works; null if it can.
const char* why_nccl_unfit(const StreamTransports& transports) {
  if (transports.router().first_transport() != Transport::nccl) return "p2p comes before it";
  if (transports.nccl_library().version < nccl_since::revoke)
    return "before 2.28.7 it cannot be stopped while other kernels wait";
  if (transports.nccl_library().launches_together)
    return "NCCL_LAUNCH_MODE=GROUP makes each rank's call wait for the others'";
  return nullptr;
}

}  // namespace

StreamEngine::StreamEngine(DeviceList ranks, Options options, ChildProbe child_probe)
    : devices_(ranks) {
  if (ranks.size() > protocol::most_ranks) {
    throw InvalidArgument(communicator_call, "devices",
                          "has " + std::to_string(ranks.size()) + " ranks; the most is " +
                              std::to_string(protocol::most_ranks));
  }
  start(std::move(ranks), std::move(options), child_probe);
}

StreamEngine::StreamEngine(std::unique_ptr<ProcessGroup> processes, Device device, Options options)
    : processes_(std::move(processes)), devices_(std::vector<Device>(processes_->size(), device)) {
  try {
    start({device}, std::move(options), nullptr);
  } catch (...) {
    processes_->fail(std::current_exception());
    throw;
  }
}

void StreamEngine::start(DeviceList own_devices, Options options, ChildProbe child_probe) {
  check_options(communicator_call, options);
  check_busy_gpus(options, own_devices);
  // The ranks vote through the host, and a call that has returned has no other last resort.
  if (!is_allowed(options, Transport::staged)) {
    options.transports.push_back(Transport::staged);
    options.fixed_order = true;  // The user's order must not pass for the default one now.
  }
  engine_ =
      Engine::start(std::move(own_devices), std::move(options), child_probe, communicator_call);
  if (processes_) {
    engine_->monitor().status().update(
        [this](StatusRecord& record) { processes_->describe(record); });
  }
  orders_.resize(devices_.size());
  engine_->exclusively([this] {
    const Monitor::Scope scope(driver(), Phase::setup, "construction");
    set_up();
  });
}

void StreamEngine::set_up() {
  const Options& options = engine_->options();
  Executor& executor = engine_->executor();
  transports_ = &engine_->transports();
  if (processes_) transports_ = &process_transports_.emplace(executor, *processes_);
  const DeviceList& all = transports_->devices();
  check_busy_gpus(options, all);
  // From here on the probes' memory is of no use.
  executor.workspace().free_scratch();
  await_frees(driver(), engine_->ranks(), options.caller_timeout, communicator_call);

  unsigned blocks = LaunchLimits::most_blocks;
  for (const Device gpu : engine_->ranks())
    detail::check(driver(), driver().load_protocol(gpu, blocks), communicator_call, gpu);
  if (processes_) {
    for (const unsigned each : processes_->all_gather(blocks)) blocks = std::min(blocks, each);
  }
  limits_ = LaunchLimits::of(options, all, blocks);
  bypasses_.emplace_back(all.size());
  memory_ = std::make_unique<ProtocolMemory>(driver(), engine_->ranks(), processes_.get(), limits_,
                                             deadlines_for(options));
  for (const int rank : memory_->own_ranks()) {
    orders_[rank].latest = make_event(driver(), device(rank), communicator_call);
    orders_[rank].captured = make_event(driver(), device(rank), communicator_call);
    const PlanStream own{PlanStream::Kind::nccl, static_cast<int>(own_queues_.size())};
    own_queues_.push_back(executor.workspace().stream(own, 1, communicator_call).queue());
  }
  own_queue_ = own_queues_.front();
  if (process_transports_) process_transports_->open(*memory_);
  limits_.through_host = !everywhere(transports_->router().mesh());

  std::string unmeasured = why_unmeasured(options, all.size());
  if (processes_) {
    for (const FixedText<100>& each : processes_->all_gather(FixedText<100>(unmeasured))) {
      if (unmeasured.empty()) unmeasured = each.str();
    }
  }
  measures_ = unmeasured.empty();

  watchdog_ = std::make_unique<Watchdog>(executor, *transports_, *memory_, processes_.get());
  Watchdog& watchdog = *watchdog_;
  try_kernels();
  // In one process the Engine has probed already.
  const bool probes = processes_ && options.prove && all.size() > 1;
  if (probes) probe(false);
  start_nccl();
  if (!nccl_) limits_.bucket_vectors = 0;
  start_copies();
  executor.monitor().update([&](Report& report) {
    report.scratch_bytes = memory_->device_bytes();
    report.staging_bytes = memory_->pinned_bytes();
    if (!measures_) report.measurement_summary = "nothing, since " + unmeasured;
  });
  watchdog.look();
  watch_ = driver().watch([&watchdog] { return watchdog.look(); });
  if (probes && nccl_) probe(true);
  if (measures_) {
    measure();
    await_frees(driver(), engine_->ranks(), options.caller_timeout, communicator_call);
  }
  limits_.overlapped = options.copy_engines;
  if (!processes_ && !measures_) return;

  // Between these barriers no rank has a kernel running.
  if (processes_) processes_->barrier();
  watchdog.pause();
  memory_->restart_totals();
  watchdog.resume(nccl_ ? &*nccl_ : nullptr);
  if (processes_) processes_->barrier();
}

Status StreamEngine::on_own_queues(Duration limit,
                                   const std::function<Status(int rank, Queue)>& queue_one) {
  const std::vector<int>& ranks = memory_->own_ranks();
  Status first;
  for (std::size_t i = 0; i < ranks.size() && first.ok(); ++i)
    first = queue_one(ranks[i], own_queues_[i]);
  for (std::size_t i = 0; i < ranks.size() && !first.ok(); ++i)
    memory_->tell(ranks[i], &protocol::Control::stopped, 1);
  const Status waited = await_own_queues(limit);
  return first.ok() ? waited : first;
}

Status StreamEngine::await_own_queues(Duration limit) {
  Status first;
  for (const Queue queue : own_queues_) {
    const Status status = poll_for(driver(), limit, [&] {
      if (processes_ && !watch_) watchdog_->look();
      const Status own = driver().query_stream(queue);
      if (first.ok() && !own.pending()) first = own;
      return pending_unless_fatal(own);
    });
    if (status.pending())
      give_up(engine_->options(), communicator_call, Failure::hang({queue.device}, limit));
    detail::check(driver(), status, communicator_call, queue.device);
  }
  return first;
}

/// A barrier tries a kernel's stores on every link, and shows that the ranks' kernels can run at
/// once.
void StreamEngine::try_kernels() {
  const Duration limit = engine_->options().transfer_timeout;
  const std::vector<int>& ranks = memory_->own_ranks();
  Watchdog& watchdog = *watchdog_;
  const auto on_every_rank = [&](auto queue_one) {
    detail::check(driver(), on_own_queues(3 * limit, queue_one), communicator_call,
                  own_queue_.device);
  };
  on_every_rank([&](int rank, Queue queue) { return memory_->initialise(rank, queue.stream); });
  if (processes_) processes_->barrier();

  protocol::Launch barrier = CollectivePlanner(limits_, CollectiveKind::barrier, Reduction::sum, 0)
                                 .plan({})
                                 .parts[0]
                                 .launch;
  barrier.arguments.ends_call = 0;
  // Nothing follows the barrier, so it need hold no stream.
  for (const int rank : ranks) watchdog.release(rank);
  on_every_rank([&](int rank, Queue queue) {
    barrier.arguments.context = memory_->context(rank);
    barrier.arguments.context.deadlines.caller = barrier.arguments.context.deadlines.transfer;
    return driver().launch(queue, barrier);
  });
  for (const int rank : ranks) memory_->tell(rank, &protocol::Control::released, 0);
  watchdog.look();
  if (!watchdog.failed()) return;
  try {
    watchdog.throw_if_failed();
  } catch (const Timeout&) {
    throw TransferError(std::string(communicator_call) +
                            ": the ranks' kernels did not meet within " + duration_text(limit) +
                            ". They must all fit on their GPUs at once, beside any other work.",
                        transports_->devices());
  }
}

/// Gathers test bytes with checks on, so that what corrupts them is retired before any call.
void StreamEngine::probe(bool with_nccl) {
  LaunchLimits limits = limits_;
  limits.packet_vectors = 0;
  limits.bucket_vectors = std::min(limits_.bucket_vectors, probe_vectors);
  limits.checks_nccl = true;
  std::vector<std::uint64_t> words(2 * (limits.bucket_vectors / devices_.size()));
  for (std::size_t i = 0; i < words.size(); ++i)
    words[i] = hash64(i, 2 * local(0) + (with_nccl ? 1 : 0));
  std::vector<std::uint64_t> all(devices_.size() * words.size());
  gather(limits, words.data(), all.data(), words.size() * sizeof words[0]);
}

void StreamEngine::all_gather(const void* mine, void* all, std::uint64_t bytes) {
  gather(limits_, mine, all, bytes);
}

void StreamEngine::gather(const LaunchLimits& limits, const void* mine, void* all,
                          std::uint64_t bytes) {
  const int rank = network_ ? network_->layout().rank : local(0);
  // No event is recorded behind it, so later calls must wait here.
  const std::lock_guard lock(orders_[local(0)].mutex);
  try {
    if (gathered_.bytes() < devices_.size() * bytes)
      gathered_ = memory_->allocate(Device::host(), devices_.size() * bytes);
    std::byte* const share = gathered_.data() + rank * bytes;
    std::memcpy(share, mine, bytes);
    LaunchPlan plan = plan_collective(limits, network(), CollectiveKind::all_gather, Reduction::sum,
                                      0, {{share, gathered_.data(), DType::uint8, bytes}});
    plan.parts.back().launch.arguments.ends_call = 0;
    follow_earlier_calls(local(0), own_queue_, false, communicator_call);
    launch_parts(local(0), plan, own_queue_, false, communicator_call);
  } catch (...) {
    fail(std::current_exception());
  }
  synchronize(rank, own_queue_.stream);
  std::memcpy(all, gathered_.data(), devices_.size() * bytes);
}

void StreamEngine::connect(const AllRanks& all, Machines machines) {
  engine_->exclusively([&] {
    const Monitor::Scope scope(driver(), Phase::setup, "construction");
    Executor& executor = engine_->executor();
    watchdog_->watch(network_.emplace(executor, *memory_, own_queue_, all, std::move(machines)));
    executor.monitor().update(
        [this](Report& report) { report.scratch_bytes = memory_->device_bytes(); });
  });
  // The bucket now holds the messages between machines.
  limits_.most_copy_steps = 0;
  devices_ = std::vector<Device>(all.size(), device(0));
}

void StreamEngine::start_nccl() {
  StreamTransports& transports = *transports_;
  if (!transports.agree_on_nccl()) return;
  if (const char* reason = why_nccl_unfit(transports)) {
    transports.decline_nccl(reason, nullptr);
  } else if (!memory_->add_buckets(limits_.bucket_vectors)) {
    transports.decline_nccl("a GPU has no room for its bucket (DP_BUCKET_BYTES)", "construction");
  }
  if (!transports.agree_on_nccl()) return;
  transports.start_nccl();
  if (!transports.agree_on_nccl()) return;
  connect_nccl("construction");
  if (nccl_) watchdog_->watch(*nccl_);
}

void StreamEngine::connect_nccl(const char* operation) {
  StreamTransports& transports = *transports_;
  Executor& executor = engine_->executor();
  if (const std::optional<Failure> failure = GuardedNccl::connect(
          executor.nccl(), *memory_, own_queues_, limits_.bucket_vectors, least_nccl_bytes())) {
    if (!failure->recoverable()) give_up(engine_->options(), communicator_call, *failure);
    // The other processes must hear of it first, since their kernels may be waiting for this one's.
    if (processes_) transports.take_out(*failure, operation);
    const auto has_ended = [this](Queue queue) { return driver().query_stream(queue).ok(); };
    // An abort also waits for the program's own kernels. NCCL has had only dp's buckets, so it is
    // enough that its kernels have ended.
    if (!executor.nccl().stop(own_queues_) &&
        !std::all_of(own_queues_.begin(), own_queues_.end(), has_ended)) {
      give_up(engine_->options(), communicator_call,
              {Failure::Kind::hang, {}, 0, failure->what + ", and it could not be aborted"});
    }
    transports.take_out(*failure, operation);
  }
  if (transports.agree_on_nccl()) nccl_.emplace(executor, *memory_);
}

/// Processes cannot see each other's calls, so they meet at calls whose numbers all can foresee.
/// Each miss doubles the gap, and the later ones are still among any other process's.
bool StreamEngine::halt_processes() {
  constexpr std::uint64_t first_gap = 16;
  constexpr std::chrono::milliseconds patience(500);
  const std::uint64_t call = ++nccl_calls_;
  if (!watchdog_->is_nccl_due() || call % (first_gap << missed_halts_) != 0) return false;
  // It counts as a miss until NCCL has been tried.
  ++missed_halts_;
  if (!processes_->try_to_meet(static_cast<std::uint32_t>(call / first_gap), patience))
    return false;
  static_cast<void>(poll_for(driver(), engine_->options().transfer_timeout,
                             [this] { return query(local(0), std::nullopt); }));
  return true;
}

/// A collective ends on no rank before all have made it. So while every rank is idle and locked,
/// all stand before the same one, and will agree on whether NCCL carries it.
void StreamEngine::retry_nccl() {
  constexpr const char* operation = "reprobe";
  const std::vector<int>& ranks = memory_->own_ranks();
  const auto all_idle = [&] {
    return std::all_of(ranks.begin(), ranks.end(), [this](int rank) { return is_idle(rank); });
  };
  // With several ranks here, each error may have leaked an NCCL.
  if (ranks.size() > 1 && nccl_restarts_ >= most_nccl_restarts) return;
  if (processes_ ? !halt_processes() : !watchdog_->is_nccl_due() || !all_idle()) return;
  try {
    engine_->exclusively([&] {
      std::vector<std::unique_lock<std::mutex>> locks;
      bool ready = true;
      // A lock's holder may be waiting in a launch for this thread's call.
      for (const int rank : ranks)
        ready = ready && locks.emplace_back(orders_[rank].mutex, std::try_to_lock).owns_lock();
      watchdog_->look();
      if (!everywhere(ready && all_idle() && watchdog_->is_nccl_due())) return;
      const Monitor::Scope scope(driver(), Phase::setup, operation);
      watchdog_->pause();
      const auto resume = gsl::finally([this] { watchdog_->resume(nccl_ ? &*nccl_ : nullptr); });
      nccl_.reset();
      for (std::size_t i = 0; i < ranks.size() && ready; ++i)
        ready = memory_->forget_nccl_failure(ranks[i], own_queues_[i].stream).ok();
      if (!everywhere(await_own_queues(engine_->options().transfer_timeout).ok() && ready)) return;
      missed_halts_ = 0;
      transports_->restart_nccl(operation);
      if (transports_->agree_on_nccl()) connect_nccl(operation);
      if (!nccl_) return;
      ++nccl_restarts_;
      engine_->executor().monitor().recovered(operation, "NCCL");
    });
  } catch (...) {
    fail(std::current_exception());
    throw;
  }
}

}  // namespace dp::detail
