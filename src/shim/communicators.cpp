// The members of Shim that make and end communicators.

#include <algorithm>
#include <gsl/util>
#include <set>

#include "dp/detail/values/machines.hpp"
#include "shim/join_job.hpp"
#include "shim/shim.hpp"
#include "shim/unique_id.hpp"

namespace dp::detail::shim {
namespace {

constexpr int most_in_job = Machines::most * protocol::most_ranks;

/// Null unless it has one rank of a job of several processes.
StreamClique* of_processes(const Member& member) {
  auto* const clique = dynamic_cast<StreamClique*>(member.clique.get());
  return clique != nullptr && clique->engine().processes() != nullptr ? clique : nullptr;
}

bool spans_machines(const Member& member) {
  const StreamClique* const clique = of_processes(member);
  return clique != nullptr && clique->engine().network() != nullptr;
}

}  // namespace

Result Shim::init_all(Comm* comms, int count, const int* devices) {
  const auto real = [&] { return host_.call_real("ncclCommInitAll", comms, count, devices); };
  if (!Entry::is_nested() && count > max_ranks) note_unprotected(count, count);
  if (Entry::is_nested() || count > max_ranks) return call_real(real);
  if (count < 1) throw NcclError(nccl_code::invalid_argument, "there must be at least one device");
  std::fill_n(required(comms), count, nullptr);
  const UniqueId id = make_own_id();
  CallGroup alone(host_, lifetimes_);
  CallGroup& group = CallGroup::open != nullptr ? *CallGroup::open : alone;
  for (int rank = 0; rank < count; ++rank) {
    const Device device = devices != nullptr ? devices[rank] : rank;
    group.creations.push_back(
        {start({nullptr, rank, count, bytes_of(&id), device}, true), comms + rank});
  }
  return finish(alone);
}

Result Shim::init_rank(Init init) {
  if (Entry::is_nested()) return init.real();
  const bool grouped = CallGroup::open != nullptr;
  bool passes_on = false;
  const auto record = [&](CallGroup& group) {
    *required(init.result) = nullptr;
    if (init.rank < 0 || init.rank >= init.ranks) {
      throw NcclError(nccl_code::invalid_argument, "there is no rank " + std::to_string(init.rank) +
                                                       " among " + std::to_string(init.ranks));
    }
    init.device = host_.current_device();
    if (!host_.stream_mode() || !init.device || init.ranks > most_in_job) {
      // A large job's groups of one need all that NCCL offers.
      passes_on = !grouped && ((init.ranks == 1 && !is_own_id(init.id)) || !takes({init}));
      if (!passes_on) group.inits.push_back(init);
      return;
    }
    const std::shared_ptr<Handle> handle = start(init, init.ranks == 1 || host_.single_process());
    // NCCL writes it at once, so the pointer need not outlive this call.
    const bool at_once = grouped || !init.blocking;
    if (at_once) *init.result = handles_.add(handle);
    if (init.blocking) group.creations.push_back({handle, at_once ? nullptr : init.result});
    group.in_progress = group.in_progress || !init.blocking;
  };
  if (grouped) return CallGroup::open->add(record);
  CallGroup alone(host_, lifetimes_);
  record(alone);
  if (!passes_on) return finish(alone);
  note_unprotected(1, init.ranks);
  return ask_real(init.real);
}

/// Starts those that are dp's, and adds the others to the real NCCL's group.
Result Shim::start_inits(CallGroup& group) {
  std::map<std::string, std::vector<Init>> by_id;
  for (const Init& init : group.inits) by_id[init.id].push_back(init);
  for (const Init& init : group.inits) {
    if (takes(by_id[init.id])) {
      group.creations.push_back({start(init, true), init.result});
      continue;
    }
    const std::optional<Device> former = host_.current_device();
    const bool moved = init.device && former && init.device != former;
    if (moved) host_.set_device(*init.device);
    const auto back = gsl::finally([&] {
      if (moved) host_.set_device(*former);
    });
    note_unprotected(1, init.ranks);
    const Result result = ask_real([&] { return group.real.add(nullptr, init.real); });
    if (is_failure(result)) return result;
  }
  return 0;
}

bool Shim::takes(const std::vector<Init>& inits) {
  const int ranks = inits.front().ranks;
  std::set<int> present;
  for (const Init& init : inits) {
    if (present.insert(init.rank).second) continue;
    throw NcclError(nccl_code::invalid_usage,
                    "rank " + std::to_string(init.rank) + " joined twice");
  }
  if (ranks <= max_ranks && (static_cast<int>(present.size()) == ranks || host_.single_process())) {
    return true;
  }
  if (!is_own_id(inits.front().id)) return false;
  throw NcclError(nccl_code::invalid_usage,
                  ranks > max_ranks
                      ? "dp takes at most " + std::to_string(max_ranks) + " ranks"
                      : "the real NCCL could not make this id, so only dp takes it. Use dp run, or "
                        "set DP_NCCL_LOCAL=1 if all its ranks share one process");
}

void Shim::note_unprotected(int own_ranks, int ranks) {
  // A lone rank has no link to protect.
  if (ranks == 1) return;
  for (int rank = 0; rank < own_ranks; ++rank) JobRecord(host_).write_unprotected(ranks);
  std::call_once(logged_unprotected_, [&] {
    const std::string reason = !host_.stream_mode()
                                   ? "Under dp run, dp takes jobs of several processes too"
                               : ranks > max_ranks ? "That is more than dp takes"
                                                   : "CUDA does not work";
    host_.log("a communicator of " + std::to_string(ranks) + " ranks goes to NCCL, unprotected. " +
              reason);
  });
}

std::shared_ptr<Handle> Shim::start(const Init& init, bool in_this_process) {
  // Without a current device CUDA does not work, and making the clique will say why.
  const Applicant applicant{init.id, init.rank, init.ranks, init.device.value_or(0)};
  return std::make_shared<Handle>([=](const std::function<void()>& check) {
    Applicant own = applicant;
    own.check = check;
    Member made = in_this_process ? bootstrap_.join(own) : join_job(host_, bootstrap_, own);
    host_.write_records_at_exit();
    if (spans_machines(made)) spans_machines_ = true;
    return made;
  });
}

Result Shim::create(const std::shared_ptr<Handle>& parent, Handle::Make make, Comm* result) {
  *required(result) = nullptr;
  const auto make_child = [parent, make = std::move(make)](const std::function<void()>& check) {
    return make([&] {
      check();
      parent->throw_if_cancelled();
    });
  };
  CallGroup alone(host_, lifetimes_);
  (CallGroup::open != nullptr ? *CallGroup::open : alone)
      .creations.push_back({std::make_shared<Handle>(make_child), result});
  return finish(alone);
}

/// If it throws, the group gives up those that are left.
void Shim::await(std::vector<Creation>& creations) {
  for (bool waiting = !creations.empty(); std::exchange(waiting, false);) {
    for (const Creation& creation : creations) {
      if (creation.handle->is_made(std::chrono::milliseconds(waiting ? 0 : 10))) {
        creation.handle->member();
      } else {
        waiting = true;
      }
    }
  }
  for (const auto& [handle, result] : std::exchange(creations, {})) {
    if (dynamic_cast<BlockingClique*>(handle->member().clique.get()) != nullptr) blocks_ = true;
    if (result != nullptr && handle->member().clique) *result = handles_.add(handle);
  }
}

Result Shim::async_error(Comm comm) {
  const std::shared_ptr<Handle> handle = handles_.find(comm);
  if (!handle->is_made()) return nccl_code::in_progress;
  if (handle->is_revoked()) return 0;
  std::exception_ptr error = handle->error();
  if (!error) error = handle->member().clique->error(handle->member().rank);
  if (error) {
    remember(message_of(error));
    return result_of(error);
  }
  return handle->member().clique->real_state(handle->member().rank);
}

Member Shim::rejoin(const Member& parent, const Applicant& applicant) {
  const StreamClique* const clique = of_processes(parent);
  if (clique == nullptr) return bootstrap_.join(applicant);
  return join_machine(host_, bootstrap_, applicant, clique->engine().gpu_number());
}

Result Shim::split(Comm comm, int color, int key, Comm* part) {
  const std::shared_ptr<Handle> handle = handles_.find(comm);
  auto turn = std::make_shared<std::promise<void>>();
  const std::shared_future<void> earlier = handle->follow_splits(*turn);
  auto make = [this, color, key, handle, turn = std::move(turn), earlier,
               id = handle->id_of_child("split")](const std::function<void()>& check) {
    if (earlier.valid()) earlier.wait();
    const Member& parent = handle->member();
    Applicant applicant{id, parent.rank, parent.clique->size(), parent.device(), {0, 0}, check};
    // The ranks of a job tell each other their colors through an engine, which must work.
    const bool stand_in =
        handle->is_revoked() && of_processes(parent) != nullptr && !spans_machines(parent);
    const Member source = stand_in ? rejoin(parent, applicant) : parent;
    applicant.choice = {color, key};
    StreamClique* const clique = of_processes(source);
    if (clique == nullptr) return bootstrap_.join(applicant);
    return member_of(host_, id_of_color(id, color), clique->split(applicant.choice));
  };
  return create(handle, std::move(make), part);
}

std::optional<Result> Shim::shrink(Comm comm, gsl::span<const int> excluded, Comm* rest,
                                   int flags) {
  const std::shared_ptr<Handle> handle = handles_.find(comm);
  const Member parent = handle->member();
  const std::set<int> left_out(excluded.begin(), excluded.end());
  const int size = parent.clique->size();
  std::string way = "without";
  for (const int rank : left_out) {
    if (rank < 0 || rank >= size || rank == parent.rank) {
      throw NcclError(nccl_code::invalid_argument,
                      "rank " + std::to_string(parent.rank) + " of " + std::to_string(size) +
                          " cannot leave out rank " + std::to_string(rank));
    }
    way += " " + std::to_string(rank);
  }
  if ((flags & shrink_abort) != 0) parent.clique->abort(parent.rank);
  if (spans_machines(parent)) return std::nullopt;
  const auto below = std::distance(left_out.begin(), left_out.lower_bound(parent.rank));
  const Applicant applicant{handle->id_of_child(way), parent.rank - static_cast<int>(below),
                            size - static_cast<int>(left_out.size()), parent.device()};
  const auto make = [this, handle, applicant](const std::function<void()>& check) {
    Applicant own = applicant;
    own.check = check;
    return rejoin(handle->member(), own);
  };
  return create(handle, make, rest);
}

Result Shim::revoke(Comm comm) {
  const std::shared_ptr<Handle> handle = handles_.find(comm);
  const Member& own = handle->member();
  handle->revoke();
  own.clique->abort(own.rank);
  const Comm real = own.clique->existing_real_comm(own.rank);
  if (real == nullptr) return 0;
  return call_real([&] { return host_.call_real("ncclCommRevoke", real, 0); });
}

Result Shim::finalize(Comm comm) {
  const std::shared_ptr<Handle> handle = handles_.find(comm);
  if (!handle->is_revoked()) handle->member().clique->finish(handle->member().rank);
  return 0;
}

Result Shim::destroy(Comm comm, bool abort) {
  const std::shared_ptr<Handle> handle = handles_.find(comm);
  // Only then, so that another thread can still abort a wait that lasts.
  const auto remove = gsl::finally([&] { handles_.remove(comm); });
  if (abort) handle->cancel();
  if (handle->error()) return 0;
  const Member own = handle->member();
  try {
    if (!abort) own.clique->finish(own.rank);
  } catch (const Error&) {
    abort = true;  // As in NCCL, a communicator that has failed can still be destroyed.
  }
  // First, since its kernels may be ahead of dp's on their streams.
  Result result = 0;
  if (const Comm real = own.clique->existing_real_comm(own.rank, true)) {
    result = free_real(real, [this, abort, real] {
      return host_.call_real(abort ? "ncclCommAbort" : "ncclCommDestroy", real);
    });
  }
  if (abort) own.clique->abort(own.rank);
  return result;
}

std::shared_ptr<Handle> Shim::owner_of_reductions(Comm comm) {
  std::shared_ptr<Handle> handle = handles_.find(comm);
  return dynamic_cast<StreamClique*>(handle->member().clique.get()) != nullptr ? handle : nullptr;
}

Comm Shim::underlying(const char* name, Comm comm) {
  const std::shared_ptr<Handle> handle = handles_.find(comm);
  const Member& own = handle->member();
  if (handle->becomes_unprotected()) {
    JobRecord(host_).write_unprotected(own.clique->size());
    if (own.rank == 0)
      host_.log(std::string(name) + " goes to NCCL, unprotected, as will all else that dp lacks");
  }
  return own.clique->real_comm(own.rank);
}

}  // namespace dp::detail::shim
