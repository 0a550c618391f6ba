#include "shim/schedule.hpp"

#include <algorithm>

namespace dp::detail::shim {

void Schedule::add(Comm comm, const Member& member, Stream stream, const DataCall& transfer) {
  if (std::none_of(members_.begin(), members_.end(),
                   [&](const auto& known) { return known.first == comm; })) {
    members_.emplace_back(comm, member);
  }
  agenda_.add(comm, member, stream, transfer);
}

Result Schedule::release_real() { return add_real(agenda_.take_all_real({})); }

Result Schedule::add_real(const std::vector<Agenda::Run>& runs) {
  Result result = 0;
  try {
    // First, since the other ranks' parts would wait for ever for one that is gone.
    for (const Agenda::Run& run : runs) real_.keep_alive(run.lifetime);
    for (auto run = runs.begin(); run != runs.end() && !is_failure(result); ++run) {
      result = real_.add(run->use.queue ? run->use.comm : nullptr, run->real);
    }
  } catch (...) {
    real_.close(false);  // Or it would swallow this thread's later calls.
    throw;
  }
  return result;
}

Result Schedule::finish() {
  try {
    const Result result = drive();
    if (is_failure(result) && begun_) {
      abandon(std::make_exception_ptr(NcclError(result, "the real NCCL failed in the same group")));
    }
    return result;
  } catch (...) {
    // What is refused before anything has been posted leaves the ranks in step.
    if (begun_) abandon(std::current_exception());
    throw;
  }
}

/// Where all the real calls can go they go first, since dp's wait for their streams, whose work may
/// wait for a real call. Otherwise dp's do, so that the real NCCL gets as many together as it can.
Result Schedule::drive() {
  using Clock = Rendezvous::Clock;
  Result result = real_.close(!agenda_.empty());
  while (!is_failure(result) && (!agenda_.empty() || !posted_.empty())) {
    post(agenda_.take_own(under_way()));
    if (agenda_.empty()) {
      collect(Clock::time_point::max());
      continue;
    }
    std::vector<Agenda::Run> real = agenda_.take_all_real(under_way());
    if (real.empty() && collect(Clock::time_point::min())) continue;
    if (real.empty()) real = agenda_.take_real(under_way());
    if (real.empty()) {
      collect(Clock::now() + std::chrono::microseconds(200));
      continue;
    }
    result = add_real(real);
    const Result closed = real_.close(!agenda_.empty());
    if (!is_failure(result)) result = closed;
  }
  return result;
}

Agenda::Runs Schedule::under_way() const {
  Agenda::Runs runs;
  for (const Posted& posted : posted_) {
    for (const Agenda::Run& run : posted.runs) runs.push_back(&run);
  }
  return runs;
}

/// While other runs wait, each has a ticket of its own: one that is early must be seen to finish,
/// though a later one of its communicator depends on what waits for it.
void Schedule::post(std::vector<Agenda::Run> runs) {
  while (!runs.empty()) {
    BlockingClique* const clique = runs.front().use.clique;
    std::vector<std::vector<Agenda::Run>> by_comm;
    std::vector<Agenda::Run> later;
    for (Agenda::Run& run : runs) {
      const auto own = std::find_if(by_comm.begin(), by_comm.end(), [&](const auto& each) {
        return each.front().use.comm == run.use.comm;
      });
      if (run.use.clique != clique || (own != by_comm.end() && !agenda_.empty())) {
        later.push_back(std::move(run));
      } else {
        (own != by_comm.end() ? *own : by_comm.emplace_back()).push_back(std::move(run));
      }
    }
    runs = std::move(later);

    std::vector<Rendezvous::Submission> postings;
    for (std::vector<Agenda::Run>& own : by_comm) {
      const Comm comm = own.front().use.comm;
      postings.push_back(posting_of(own));
      postings.back().more = agenda_.has(comm) ||
                             std::any_of(runs.begin(), runs.end(),
                                         [comm](const auto& run) { return run.use.comm == comm; });
    }
    posted_.reserve(posted_.size() + postings.size());
    const auto tickets = clique->rendezvous().post(std::move(postings));
    begun_ = true;
    for (std::size_t i = 0; i < tickets.size(); ++i) {
      posted_.push_back({std::move(by_comm[i]), tickets[i]});
    }
  }
}

/// The runs keep their calls only while there are others to compare with them.
Rendezvous::Submission Schedule::posting_of(std::vector<Agenda::Run>& runs) const {
  Rendezvous::Submission posting;
  posting.rank = runs.front().rank;
  std::vector<Stream> marked;
  for (Agenda::Run& run : runs) {
    if (posting.calls.empty() && agenda_.empty()) {
      posting.calls.swap(run.calls);
    } else {
      posting.calls.insert(posting.calls.end(), run.calls.begin(), run.calls.end());
    }
    const Stream stream = run.use.queue.value().stream;
    if (std::count(marked.begin(), marked.end(), stream) != 0) continue;
    marked.push_back(stream);
    posting.work.push_back(run.use.clique->mark(run.rank, stream));
  }
  return posting;
}

/// Whether one that was posted is complete. What waited for it goes before dp waits for the next.
bool Schedule::collect(Rendezvous::Clock::time_point until) {
  const auto done = std::find_if(posted_.begin(), posted_.end(), [until](const Posted& posted) {
    return posted.runs.front().use.clique->wait(*posted.ticket, until);
  });
  if (done == posted_.end()) return false;
  posted_.erase(done);
  return true;
}

/// Other threads would wait in vain for the rest of this group, or match it with the next.
// NOLINTNEXTLINE(bugprone-exception-escape): a clique always has a rendezvous.
void Schedule::abandon(const std::exception_ptr& error) noexcept {
  for (const auto& [comm, member] : members_)
    static_cast<BlockingClique&>(*member.clique).rendezvous().close(error);
  for (const Posted& posted : posted_) {
    try {
      // Another thread may be running a round that writes this one's buffers.
      posted.runs.front().use.clique->wait(*posted.ticket, Rendezvous::Clock::time_point::max());
    } catch (...) {
      continue;
    }
  }
}

}  // namespace dp::detail::shim
