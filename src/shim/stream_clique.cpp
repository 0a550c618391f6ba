#include "shim/stream_clique.hpp"

#include "shim/stream_plans.hpp"

namespace dp::detail::shim {

StreamClique::StreamClique(Host& host, std::string id, std::shared_ptr<StreamGroup> group,
                           int own_rank)
    : Clique(host, std::move(id)), group_(std::move(group)), own_rank_(own_rank) {
  for (const Device gpu : engine().engine().ranks()) {
    Rank& rank = ranks_.emplace_back();
    rank.stream = make_stream(driver(), gpu, communicator_call);
    rank.event = make_event(driver(), gpu, communicator_call);
    // Now, since a call may come while a graph is captured.
    rank.scratch = Memory::try_allocate(driver(), gpu, scratch_bytes(engine()), communicator_call);
    if (!rank.scratch) throw NcclError(nccl_code::cuda_error, to_string(gpu) + " is out of memory");
  }
  write_record();
}

StreamClique::~StreamClique() { write_record(); }

/// A rank that has gone is no error for one that did not need it. Programs end that way.
std::exception_ptr StreamClique::error(int rank) {
  const auto if_needed = [&] {
    return own(rank).refused || engine().has_failed_call(rank) ? std::current_exception() : nullptr;
  };
  try {
    engine().check();
    return nullptr;
  } catch (const RankLost&) {
    return if_needed();
  } catch (const Aborted&) {
    return if_needed();
  } catch (const Error&) {
    return std::current_exception();
  }
}

void StreamClique::finish(int rank) {
  try {
    engine().synchronize(rank, std::nullopt);
  } catch (const Error&) {
    if (error(rank) || !engine().is_idle(rank)) throw;
  }
}

void StreamClique::abort(int rank) {
  Rank& self = own(rank);
  // A thread that holds the lock may be waiting for room behind a kernel that only an abort ends.
  if (const std::unique_lock lock(self.mutex, std::try_to_lock); lock) {
    self.aborted = true;
    // The others may still be in calls that do not need this rank any more.
    if (!self.captured && gathering_ == 0 && engine().is_idle(rank)) return;
  }
  engine().abort(rank, "the program has aborted or revoked its communicator");
  const std::lock_guard lock(self.mutex);
  self.aborted = true;
  try {
    engine().synchronize(rank, std::nullopt);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the calls were meant to fail.
  }
}

StreamGroup::Member StreamClique::split(StreamGroup::Choice choice) {
  ++gathering_;
  const auto end = gsl::finally([this] { --gathering_; });
  return group_->split(own_rank_, choice);
}

bool StreamClique::is_capturing(int rank, Stream stream) const {
  const Device gpu = devices()[rank];
  bool capturing = false;
  if (driver().inspect_stream({gpu, stream}, capturing).is_cuda(cuda_code::invalid_handle))
    throw NcclError(nccl_code::invalid_argument, "the stream is not one of " + to_string(gpu));
  return capturing;
}

std::map<int, Comm> StreamClique::make_real_comms() {
  if (engine().processes() == nullptr) return Clique::make_real_comms();
  struct Offer {
    UniqueId id;
    Result result;
  };
  Offer own{};
  if (own_rank_ == 0) {
    own.result = host().find_real("ncclGetUniqueId") != nullptr
                     ? host().call_real("ncclGetUniqueId", &own.id)
                     : nccl_code::invalid_usage;
  }
  std::vector<Offer> offers(size());
  ++gathering_;
  const auto end = gsl::finally([this] { --gathering_; });
  engine().all_gather(&own, offers.data(), sizeof own);
  if (offers[0].result != 0)
    throw NcclError(offers[0].result, "this needs the real NCCL, which gave rank 0 no id");
  host().set_device(devices()[own_rank_]);
  Comm comm = nullptr;
  host().must_call_real("ncclCommInitRank", &comm, size(), offers[0].id, own_rank_);
  return {{own_rank_, comm}};
}

std::optional<bool> StreamClique::leads_processes() const {
  const ProcessGroup* const processes = engine().processes();
  return processes != nullptr ? std::optional(processes->rank() == 0) : std::nullopt;
}

}  // namespace dp::detail::shim
