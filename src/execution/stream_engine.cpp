#include "dp/detail/execution/stream_engine.hpp"

#include <algorithm>
#include <string>

#include "dp/detail/values/host_memory.hpp"

namespace dp::detail {

StreamEngine::~StreamEngine() {
  const bool drained = !driver().process().poisoned() && drain();
  watchdog_->look();
  watch_.reset();
  if (drained && network_) network_->close();
  if (drained) return;
  // Kernels that may still run need their memory, and a free would wait for them.
  ProtocolMemory::abandon(std::move(memory_));
}

/// No handle is left, so a rank that has nothing queued will never make the call that others await.
bool StreamEngine::drain() {
  Watchdog& watchdog = *watchdog_;
  const Options& options = engine_->options();
  // A kernel still seems to await a rank that has come, until it has looked at both copies of the
  // rank's header.
  const Duration patience(3 * memory_->context(local(0)).deadlines.link);
  std::array<std::optional<Duration>, protocol::most_ranks> idle_since;
  const Status status = poll_for(driver(), options.caller_timeout + options.transfer_timeout, [&] {
    Status all;
    for (const int rank : memory_->own_ranks()) {
      const Status own = query(rank, std::nullopt);
      if (own.pending()) all = own;
      const Duration now = driver().now();
      std::optional<Duration>& since = idle_since.at(rank);
      if (own.ok() && !since) since = now;
      if (since && now - *since >= patience && watchdog.is_awaited(rank) && !watchdog.failed()) {
        abort(rank, "its handle was destroyed without making a call that others had queued");
      }
      if (watchdog.failed()) watchdog.release(rank);
    }
    return all;
  });
  return status.ok();
}

void StreamEngine::enqueue(int rank, const LaunchPlan& plan, Stream stream, const char* call) {
  driver().process().throw_if_inherited(call);
  driver().process().throw_if_poisoned();
  watchdog_->throw_if_failed();
  if (plan.parts.empty()) return;
  rank = local(rank);
  const Queue queue{device(rank), stream};
  bool capturing = false;
  const Status inspected = driver().inspect_stream(queue, capturing);
  if (inspected.is_cuda(cuda_code::invalid_handle)) {
    throw InvalidArgument(call, "stream", "is no stream of " + to_string(queue.device));
  }
  // NCCL's abort would wait for every graph that holds its work, and a graph's branches for copies
  // could share a hardware queue with another rank's.
  const bool kernels_only = capturing || is_per_thread(stream);
  if (kernels_only && plan.parts.back().launch.arguments.kernel != protocol::Kernel::exchange &&
      network_) {
    throw InvalidArgument(
        call, "stream",
        std::string(capturing ? "is capturing a graph" : "is cudaStreamPerThread") +
            ", which a call between machines does not support");
  }

  const auto wants_nccl = [](const LaunchPlan::Part& part) { return part.nccl.has_value(); };
  if (!kernels_only && std::any_of(plan.parts.begin(), plan.parts.end(), wants_nccl)) retry_nccl();

  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are literals.
  const Monitor::Scope scope(driver(), Phase::operation, name_of(plan.kind).data());
  Order& order = orders_[rank];
  const std::lock_guard lock(order.mutex);
  try {
    launched(inspected, queue, call);
    follow_earlier_calls(rank, queue, capturing, call);
    order.kind = plan.kind;
    order.route = launch_parts(rank, plan, queue, kernels_only, call);
    if (capturing) return;
    engine_->monitor().status().update([&](StatusRecord& record) {
      record.rows[rank].call = {StatusRecord::Call::State::queued, StatusRecord::Clock::now(),
                                FixedText<16>(name_of(plan.kind)),
                                FixedText<200>(order.route.load())};
    });
    launched(driver().record(queue, order.latest.get()), queue, call);
    order.stream = stream;
    order.started = true;
  } catch (const InvalidArgument&) {
    throw;
  } catch (...) {
    // The other ranks have made the call or will, so they are out of step for good.
    watchdog_->fail(std::current_exception());
    // What is queued of it still uses the tensors, so later waits must cover that.
    if (!capturing && driver().record(queue, order.latest.get()).ok()) order.started = true;
    throw;
  }
}

void StreamEngine::launched(Status status, Queue queue, const char* call) const {
  if (status.ok()) return;
  if (status.fatal()) detail::fail(driver(), status, call, queue.device);
  throw TransferError(std::string(call) + ": on " + to_string(queue.device) + ", " +
                          explain(driver(), status) +
                          ". The call may be partly queued, so the Communicator has failed.",
                      {queue.device}, status.code);
}

void StreamEngine::follow_earlier_calls(int rank, Queue queue, bool capturing, const char* call) {
  Order& order = orders_[rank];
  const auto require = [&](Status status) { launched(status, queue, call); };
  if (capturing) {
    std::uint64_t capture = 0;
    require(driver().capture_of(queue, capture));
    if (capture == order.capture && queue.stream != order.capture_stream) {
      require(driver().record({queue.device, order.capture_stream}, order.captured.get()));
      require(driver().wait(queue, order.captured.get()));
    }
    order.capture = capture;
    order.capture_stream = queue.stream;
    return;
  }
  for (const int other : memory_->own_ranks()) {
    if (is_per_thread(queue.stream)) break;
    if (other == rank || device(other) != queue.device || orders_[other].stream != queue.stream)
      continue;
    if (!query(other, std::nullopt).pending()) continue;
    throw InvalidArgument(
        call, "stream",
        "has a call of rank " + std::to_string(other) +
            " queued. Ranks that share a GPU wait for each other, so each needs its own stream");
  }
  if (order.started && (order.stream != queue.stream || is_per_thread(queue.stream))) {
    require(driver().wait(queue, order.latest.get()));
  }
}

const char* StreamEngine::launch_parts(int rank, const LaunchPlan& plan, Queue queue,
                                       bool kernels_only, const char* call) {
  constexpr std::array routes{"packets", "pieces", "nccl", "nccl", "pieces", "network"};
  const char* route = nullptr;
  for (const LaunchPlan::Part& part : plan.parts) {
    protocol::Launch launch = part.launch;
    launch.arguments.context = memory_->context(rank);
    const std::vector<protocol::RankSet>& bypassed = bypasses_[part.bypass];
    launch.arguments.bypassed = bypassed[rank];
    if (std::any_of(bypassed.begin(), bypassed.end(), [](auto peers) { return peers != 0; }))
      launch.arguments.through_host = 1;
    if (!plan.holds) launch.arguments.context.deadlines.grace = protocol::Deadlines::no_hold;
    // A rank that has reached the call may be waiting for another machine, which is the cause then.
    if (network_ && &part != &plan.parts.front())
      launch.arguments.context.deadlines.caller += launch.arguments.context.deadlines.transfer;
    const auto launch_as = [&](protocol::Kernel kernel) {
      launch.arguments.kernel = kernel;
      launched(driver().launch(queue, launch), queue, call);
      if (kernel == protocol::Kernel::local) return;
      if (route == nullptr || kernel == protocol::Kernel::network)
        route = routes.at(static_cast<std::size_t>(kernel));
    };
    if (network_ && !part.network_messages.empty())
      network_->launch(part.network_messages, queue.stream);
    if (kernels_only) launch.arguments.copy_piece = 0;
    if (launch.arguments.copy_piece != 0) {
      launch_copies(rank, launch, queue, call);
      if (route == nullptr) route = "copies";
    }
    const bool packed =
        part.nccl && !kernels_only && nccl_ &&
        nccl_->launch(rank, *part.nccl, queue.stream, [&] { launch_as(protocol::Kernel::pack); });
    launch_as(packed ? protocol::Kernel::guard : part.launch.arguments.kernel);
  }
  return route;
}

void StreamEngine::check() {
  driver().process().throw_if_inherited(communicator_call);
  watchdog_->look();
  watchdog_->throw_if_failed();
  driver().process().throw_if_poisoned();
}

Status StreamEngine::query(int rank, std::optional<Stream> stream) {
  if (!stream && !orders_[rank].started) return {};
  const Status status = stream ? driver().query_stream({device(rank), *stream})
                               : driver().query_event(device(rank), orders_[rank].latest.get());
  // After a query that fails the work may still run, and so still need its memory.
  return status.ok() || status.fatal() ? status : Status::cuda(cuda_code::not_ready, status.call);
}

bool StreamEngine::is_idle(int rank) { return query(local(rank), std::nullopt).ok(); }

bool StreamEngine::has_failed_call(int rank) const {
  return load_word(memory_->context(local(rank)).status->held) != 0;
}

void StreamEngine::synchronize(int rank, std::optional<Stream> stream) {
  constexpr const char* call = "dp::Communicator::synchronize";
  driver().process().throw_if_inherited(call);
  driver().process().throw_if_poisoned();
  rank = local(rank);
  Watchdog& watchdog = *watchdog_;
  bool capturing = false;
  if (stream && (driver()
                     .inspect_stream({device(rank), *stream}, capturing)
                     .is_cuda(cuda_code::invalid_handle) ||
                 capturing)) {
    throw InvalidArgument(
        call, "stream",
        capturing ? "is capturing a graph" : "is no stream of " + to_string(device(rank)));
  }
  // A kernel's own deadlines come first, and say more.
  const protocol::Deadlines& deadlines = memory_->context(rank).deadlines;
  const Duration limit(deadlines.caller + deadlines.nccl);
  Status status = poll_for(driver(), limit, [&] {
    if (!watch_) watchdog.look();
    return watchdog.failed() ? Status{} : query(rank, stream);
  });
  watchdog.look();
  if (watchdog.failed()) {
    watchdog.release(rank);
    // The caller may then free its tensors.
    status = poll_for(driver(), Duration(deadlines.nccl), [&] { return query(rank, stream); });
    if (!status.fatal()) watchdog.throw_if_failed();
  }
  if (status.pending()) {
    throw Timeout(std::string(call) + ": the work on " + to_string(device(rank)) +
                      " did not finish in " + duration_text(limit) +
                      ", and no call has failed. If it is only slow, wait again.",
                  {device(rank)}, status.code);
  }
  detail::check(driver(), status, call, device(rank));
}

void StreamEngine::abort(int rank, std::string_view reason) noexcept {
  if (driver().process().inherited()) return;
  rank = local(rank);
  try {
    translate_bad_alloc(communicator_call, [&] {
      throw Aborted(std::string(communicator_call) + ": " + watchdog_->name_of_rank(rank) +
                        " aborted" + (reason.empty() ? "" : ": " + std::string(reason)) +
                        ". The outputs of calls that had not finished are undefined.",
                    watchdog_->number_of(rank), transports_->devices()[rank]);
    });
  } catch (...) {
    watchdog_->fail(std::current_exception());
  }
  watchdog_->release(rank);
}

std::uint64_t StreamEngine::stop(int rank) {
  constexpr const char* call = "dp::Communicator::shrink";
  driver().process().throw_if_inherited(call);
  // If this rank's GPU is lost, the others must hear that, and not of an abort.
  if (const Status own = query(rank, own_queue_.stream); own.fatal()) {
    const auto tell = gsl::finally([this] { watchdog_->look(); });
    detail::fail(driver(), own, call, device(rank));
  }
  abort(rank, "it has called shrink()");
  driver().process().throw_if_poisoned();
  const Duration limit(memory_->context(rank).deadlines.nccl);
  const Status status = poll_for(driver(), limit, [&] { return query(rank, std::nullopt); });
  if (status.pending()) {
    throw Timeout(std::string(call) + ": the calls on " + to_string(device(rank)) +
                      " did not end in " + duration_text(limit) +
                      ". If other work is ahead of them, call it again.",
                  {device(rank)}, status.code);
  }
  detail::check(driver(), status, call, device(rank));
  return load_word(memory_->context(rank).status->collectives);
}

Report StreamEngine::report(int rank) {
  driver().process().throw_if_inherited(communicator_call);
  rank = local(rank);
  watchdog_->look();
  Report report = engine_->report();
  if (network_) report[Transport::nccl] = {!watchdog_->failed(), network_->state()};
  Bytes bytes{};
  for (int each = 0; each < memory_->ranks(); ++each) memory_->add_bytes(each, bytes);
  for (std::size_t i = 0; i < bytes.size(); ++i) report.transports[i].bytes += bytes[i];
  const DeviceList& gpus = transports_->devices();
  for (LinkReport& link : report.links) {
    const auto a = std::find(gpus.begin(), gpus.end(), link.a) - gpus.begin();
    const auto b = std::find(gpus.begin(), gpus.end(), link.b) - gpus.begin();
    link.bypassed =
        link.state == LinkState::open && protocol::has(bypasses_[0][a], static_cast<unsigned>(b));
  }
  report.operations = memory_->operations(rank);
  report.verified_operations = limits_.checks_nccl ? report.operations : 0;
  if (const char* route = orders_[rank].route) {
    report.last_operation = name_of(orders_[rank].kind);
    report.last_route = route;
  }
  return report;
}

}  // namespace dp::detail
