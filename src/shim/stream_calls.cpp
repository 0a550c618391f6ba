#include "shim/stream_calls.hpp"

#include <algorithm>

#include "shim/transfers.hpp"

namespace dp::detail::shim {

const Member* StreamCalls::find(Comm comm) const {
  const auto run = std::find_if(runs_.rbegin(), runs_.rend(),
                                [comm](const Run& each) { return each.comm == comm; });
  return run != runs_.rend() ? &run->member : nullptr;
}

void StreamCalls::add(Comm comm, const Member& member, Stream stream, const DataCall& transfer,
                      std::optional<Operand> factor) {
  const auto found = std::find_if(runs_.rbegin(), runs_.rend(),
                                  [comm](const Run& each) { return each.comm == comm; });
  Run& run = found != runs_.rend() ? *found : runs_.emplace_back(Run{comm, member});
  const std::size_t position = run.calls.size();
  append_calls(transfer, run.member.rank, run.clique().size(), run.calls, true);
  if (run.calls.size() == position) return;
  if (factor) run.factors[position] = *factor;
  if (std::count(run.streams.begin(), run.streams.end(), stream) == 0)
    run.streams.push_back(stream);
}

void StreamCalls::enqueue() {
  std::vector<Partners> turns;
  for (Run& run : runs_) {
    if (run.calls.empty()) continue;
    const auto own = std::find_if(turns.begin(), turns.end(), [&](const Partners& each) {
      return each.front()->clique().id() == run.clique().id();
    });
    (own != turns.end() ? *own : turns.emplace_back()).push_back(&run);
  }
  for (const Partners& partners : turns) {
    for (Run* run : partners) plan(*run, partners);
  }
  try {
    for (const Partners& partners : turns) enqueue(partners);
  } catch (const Error&) {
    // Other ranks have made these calls or will, so they are out of step for good.
    for (const Run& run : runs_) {
      run.clique().own(run.member.rank).refused = true;
      run.clique().engine().fail(std::current_exception());
    }
    throw;
  }
  for (const Partners& partners : turns) partners.front()->clique().write_record(true);
}

void StreamCalls::plan(Run& run, const Partners& partners) {
  StreamClique& clique = run.clique();
  const Device gpu = run.member.device();
  StreamClique::Rank& own = clique.own(run.member.rank);
  const std::lock_guard lock(own.mutex);
  StreamClique::Plans* const kept =
      run.factors.empty() ? own.cache.seen_before(run.calls, run.calls.size(), 1) : nullptr;
  if (kept != nullptr) run.plans = *kept;
  // A lookup takes longer than a small buffer's transfer, so a kept plan repeats only the others.
  const std::uint64_t least =
      run.plans ? clique.engine().engine().options().bucket_bytes / 32 + 1 : 1;
  for (const RankCall& call : run.calls) {
    if (call.input.bytes >= least) clique.check_reachable(gpu, call.input);
    if (call.output.bytes >= least && !(call.output == call.input))
      clique.check_reachable(gpu, call.output);
  }
  for (const Stream stream : run.streams)
    run.capturing = clique.is_capturing(run.member.rank, stream) || run.capturing;
  if (!run.plans) {
    run.plans = std::make_shared<std::vector<LaunchPlan>>(
        plan_calls(clique.engine(), run.member.rank, run.calls, run.factors, own.scratch.data()));
    if (kept != nullptr && run.plans->size() <= StreamClique::Cache::most_operations)
      *kept = run.plans;
  }

  // Kernels that wait for each other cannot share a stream, and NCCL's threads, which launch
  // between machines, have per-thread streams of their own.
  run.stream = run.streams.front();
  const bool shared = std::any_of(partners.begin(), partners.end(), [&](const Run* other) {
    return other != &run && other->streams.front() == run.stream;
  });
  if (shared || (is_per_thread(run.stream) && clique.engine().network() != nullptr))
    run.stream = own.stream.get();
}

void StreamCalls::enqueue(const Partners& partners) {
  std::vector<std::unique_lock<std::mutex>> locks;
  std::size_t most = 0;
  for (const Run* run : partners) {
    StreamClique::Rank& own = run->clique().own(run->member.rank);
    locks.emplace_back(own.mutex);
    if (own.aborted)
      throw NcclError(nccl_code::invalid_usage, "the communicator has been aborted or revoked");
    own.captured = own.captured || run->capturing;
    most = std::max(most, run->plans->size());
  }
  for (const Run* run : partners) order_streams(*run, true);
  // In turns, since CUDA queues only so many launches behind one that waits.
  for (std::size_t i = 0; i < most; ++i) {
    for (const Run* run : partners) {
      if (i >= run->plans->size()) continue;
      run->clique().engine().enqueue(run->member.rank, (*run->plans)[i], run->stream,
                                     communicator_call);
    }
  }
  for (const Run* run : partners) order_streams(*run, false);
}

/// Makes the kernels' stream wait for the run's other streams, or afterwards those for it.
void StreamCalls::order_streams(const Run& run, bool before_kernels) {
  Driver& driver = run.clique().driver();
  const Device gpu = run.member.device();
  const Event event = run.clique().own(run.member.rank).event.get();
  for (const Stream other : run.streams) {
    if (other == run.stream) continue;
    check(driver, driver.record({gpu, before_kernels ? other : run.stream}, event),
          communicator_call, gpu);
    check(driver, driver.wait({gpu, before_kernels ? run.stream : other}, event), communicator_call,
          gpu);
  }
}

}  // namespace dp::detail::shim
