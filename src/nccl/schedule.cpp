#include "nccl/schedule.hpp"

#include <algorithm>
#include <utility>

#include "nccl/transfers.hpp"

namespace dp::detail::nccl {
namespace {

/// Null, cudaStreamLegacy or cudaStreamPerThread, which CUDA orders against other streams too.
bool is_default(Stream stream) { return reinterpret_cast<std::uintptr_t>(stream) <= 2; }

}  // namespace

bool Schedule::same_stream(const Use& a, const Use& b) {
  if (!a.queue || !b.queue || a.queue->device != b.queue->device) return false;
  return a.queue->stream == b.queue->stream || is_default(a.queue->stream) ||
         is_default(b.queue->stream);
}

bool Schedule::related(const Use& a, const Use& b) { return a.comm == b.comm || same_stream(a, b); }

bool Schedule::extend(Comm comm, Stream stream, const Transfer& transfer) {
  const auto own = std::find_if(runs_.rbegin(), runs_.rend(),
                                [&](const Run& run) { return run.use.comm == comm; });
  if (own == runs_.rend() || own->use.queue.value().stream != stream) return false;
  const bool overtakes = std::any_of(runs_.rbegin(), own, [&](const Run& later) {
    return later.use.clique != own->use.clique && same_stream(later.use, own->use);
  });
  if (!overtakes) append_calls(transfer, own->rank, own->ranks, own->calls);
  return !overtakes;
}

void Schedule::add(Comm comm, const Member& member, Stream stream, const Transfer& transfer) {
  const Use use{comm, member.clique.get(), Queue{member.device(), stream}};
  Run run{use, member.rank, member.clique->size(), {}, nullptr};
  append_calls(transfer, run.rank, run.ranks, run.calls);
  if (run.calls.empty()) return;
  if (std::none_of(members_.begin(), members_.end(),
                   [&](const auto& known) { return known.first == comm; })) {
    members_.emplace_back(comm, member);
  }
  runs_.push_back(std::move(run));
}

bool Schedule::hold_back(Comm comm, std::optional<Queue> queue,
                         const std::function<Result()>& call) {
  const Use use{comm, nullptr, queue};
  if (std::none_of(runs_.rbegin(), runs_.rend(),
                   [&](const Run& run) { return related(run.use, use); })) {
    return false;
  }
  runs_.push_back({use, 0, 0, {}, call});
  return true;
}

Result Schedule::finish() {
  try {
    const Result result = drive();
    if (is_failure(result) && begun_) {
      abandon(std::make_exception_ptr(Refusal(result, "the real NCCL failed in the same group")));
    }
    return result;
  } catch (...) {
    // What is refused before anything has been posted leaves the ranks in step.
    if (begun_) abandon(std::current_exception());
    throw;
  }
}

/// dp's calls go first where there is a choice, so that the real NCCL, which may wait for all of a
/// collective's ranks in ncclGroupEnd, gets as many of them together as it can.
Result Schedule::drive() {
  using Clock = Rendezvous::Clock;
  Result result = real_.close(!runs_.empty());
  while (!is_failure(result) && (!runs_.empty() || !posted_.empty())) {
    post(take_free(false));
    if (runs_.empty()) {
      collect(Clock::time_point::max());
      continue;
    }
    if (collect(Clock::time_point::min())) continue;
    const std::vector<Run> reals = take_free(true);
    if (reals.empty()) {
      collect(Clock::now() + std::chrono::microseconds(200));
      continue;
    }
    for (auto run = reals.begin(); run != reals.end() && !is_failure(result); ++run) {
      result = real_.add(run->use.comm, run->real);
    }
    const Result closed = real_.close(!runs_.empty());
    if (!is_failure(result)) result = closed;
  }
  return result;
}

/// Takes the real NCCL's runs, or dp's, that follow nothing unfinished but their owner's own.
std::vector<Schedule::Run> Schedule::take_free(bool real) {
  std::vector<Use> under_way;
  for (const Posted& posted : posted_) {
    under_way.insert(under_way.end(), posted.uses.begin(), posted.uses.end());
  }
  std::vector<Run> taken;
  std::vector<Run> left;
  for (Run& run : runs_) {
    const Use use = run.use;
    const bool free = (use.clique == nullptr) == real &&
                      std::none_of(left.rbegin(), left.rend(),
                                   [&](const Run& earlier) { return related(earlier.use, use); }) &&
                      std::none_of(under_way.rbegin(), under_way.rend(), [&](const Use& earlier) {
                        return earlier.clique != use.clique && same_stream(earlier, use);
                      });
    const auto same = [&](const Use& other) {
      return other.comm == use.comm && other.queue && use.queue &&
             other.queue->stream == use.queue->stream;
    };
    if (free && std::none_of(under_way.begin(), under_way.end(), same)) under_way.push_back(use);
    (free ? taken : left).push_back(std::move(run));
  }
  runs_ = std::move(left);
  return taken;
}

void Schedule::post(std::vector<Run> runs) {
  struct Batch {
    Clique* clique;
    std::vector<Rendezvous::Posting> postings;
    std::vector<std::vector<Use>> uses;
  };
  std::vector<Batch> batches;
  for (Run& run : runs) {
    const Use& use = run.use;
    auto batch = std::find_if(batches.begin(), batches.end(),
                              [&](const Batch& each) { return each.clique == use.clique; });
    if (batch == batches.end()) batch = batches.insert(batch, {use.clique, {}, {}});
    std::size_t i = 0;
    while (i < batch->uses.size() && batch->uses[i].front().comm != use.comm) ++i;
    if (i == batch->uses.size()) {
      const bool more = std::any_of(runs_.begin(), runs_.end(),
                                    [&](const Run& later) { return later.use.comm == use.comm; });
      batch->postings.push_back({run.rank, std::move(run.calls), {}, more});
      batch->uses.emplace_back();
    } else {
      std::vector<RankCall>& calls = batch->postings[i].calls;
      calls.insert(calls.end(), run.calls.begin(), run.calls.end());
    }
    std::vector<Use>& uses = batch->uses[i];
    const Stream stream = use.queue.value().stream;
    if (std::none_of(uses.begin(), uses.end(),
                     [&](const Use& each) { return each.queue.value().stream == stream; })) {
      uses.push_back(use);
      batch->postings[i].work.push_back(use.clique->mark(run.rank, stream));
    }
  }
  for (Batch& batch : batches) {
    posted_.reserve(posted_.size() + batch.postings.size());
    const auto tickets = batch.clique->rendezvous().post(std::move(batch.postings));
    begun_ = true;
    for (std::size_t i = 0; i < tickets.size(); ++i) {
      posted_.push_back({std::move(batch.uses[i]), tickets[i]});
    }
  }
}

/// Whether any that were posted are complete.
bool Schedule::collect(Rendezvous::Clock::time_point until) {
  const std::size_t before = posted_.size();
  for (auto posted = posted_.begin(); posted != posted_.end();) {
    const bool done = posted->uses.front().clique->wait(*posted->ticket, until);
    posted = done ? posted_.erase(posted) : posted + 1;
  }
  return posted_.size() < before;
}

/// Other threads would wait in vain for the rest of this group, or match it with the next.
void Schedule::abandon(const std::exception_ptr& error) noexcept {
  for (const auto& [comm, member] : members_) member.clique->rendezvous().close(error);
  for (const Posted& posted : posted_) {
    try {
      // Another thread may be running a round that writes this one's buffers.
      posted.uses.front().clique->wait(*posted.ticket, Rendezvous::Clock::time_point::max());
    } catch (...) {
      continue;
    }
  }
}

}  // namespace dp::detail::nccl
