#include "shim/shim.hpp"

#include <array>
#include <utility>

#include "dp/detail/driver/allocate.hpp"
#include "shim/transfers.hpp"
#include "shim/unique_id.hpp"

namespace dp::detail::shim {
namespace {

// Without a destructor, because programs call NCCL from those of their statics.
thread_local std::array<char, 2048> error_text{};

/// Null while an outer group goes on.
std::unique_ptr<CallGroup> leave_group() {
  CallGroup*& open = CallGroup::open;
  if (open == nullptr) throw NcclError(nccl_code::invalid_usage, "no group is open");
  return std::unique_ptr<CallGroup>(--open->depth > 0 ? nullptr : std::exchange(open, nullptr));
}

}  // namespace

Result Shim::failed(const char* name, const std::exception_ptr& error) noexcept {
  try {
    std::string message = std::string(name) + ": " + message_of(error);
    host_.log(message);
    remember(std::move(message));
  } catch (...) {
    // There is no memory for the message, and the result must do.
  }
  return result_of(error);
}

void Shim::remember(std::string message) {
  const std::lock_guard lock(mutex_);
  last_error_ = std::move(message);
}

void Shim::write_records() const noexcept try {
  for (const std::shared_ptr<Handle>& handle : handles_.all()) {
    if (handle->is_made() && !handle->error()) handle->member().clique->write_record();
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the older records stay.
}

const char* Shim::last_error(Comm comm) noexcept {
  std::unique_lock lock(mutex_);
  if (!last_error_.empty() || owns(comm)) {
    error_text.at(last_error_.copy(error_text.data(), error_text.size() - 1)) = '\0';
    return error_text.data();
  }
  lock.unlock();
  const char* text = "";
  enter("ncclGetLastError", [&] {
    void* real = host_.find_real("ncclGetLastError");
    if (real != nullptr) text = reinterpret_cast<const char* (*)(Comm)>(real)(comm);
    return 0;
  });
  return text;
}

Result Shim::version(int* version) {
  if (host_.find_real("ncclGetVersion") != nullptr) {
    return host_.call_real("ncclGetVersion", version);
  }
  *required(version) = interface_version;
  return 0;
}

Result Shim::unique_id(UniqueId* id) {
  if (Entry::is_nested()) return host_.call_real("ncclGetUniqueId", id);
  required(id);
  // A real id starts a thread that listens until all its ranks have come, so none is made in vain.
  if (host_.single_process() || host_.find_real("ncclGetUniqueId") == nullptr ||
      host_.call_real("ncclGetUniqueId", id) != 0) {
    *id = make_own_id();
  }
  return 0;
}

Result Shim::allocate(void** address, std::size_t bytes) {
  if (Entry::is_nested()) return host_.call_real("ncclMemAlloc", address, bytes);
  required(address);
  // The real NCCL's communicators can register only the memory that it allocates.
  if (host_.find_real("ncclMemAlloc") != nullptr &&
      host_.call_real("ncclMemAlloc", address, bytes) == 0) {
    return 0;
  }
  const std::shared_ptr<void> memory =
      allocate_shared(host_.options().backend, host_.current_device().value_or(0), bytes);
  const std::lock_guard lock(mutex_);
  if (memory) allocations_.emplace(memory.get(), memory);
  *address = memory.get();
  return 0;
}

Result Shim::release(void* address) {
  if (address == nullptr) return 0;
  std::unique_lock lock(mutex_);
  const auto own = allocations_.extract(address);
  lock.unlock();
  return own ? 0 : ask_real([&] { return host_.call_real("ncclMemFree", address); });
}

Result Shim::group_start() {
  if (Entry::is_nested()) return host_.call_real("ncclGroupStart");
  if (CallGroup::open != nullptr) {
    ++CallGroup::open->depth;
  } else {
    CallGroup::open = std::make_unique<CallGroup>(host_, lifetimes_).release();
  }
  return 0;
}

Result Shim::group_end() {
  if (Entry::is_nested()) return host_.call_real("ncclGroupEnd");
  const std::unique_ptr<CallGroup> group = leave_group();
  return group ? finish(*group) : 0;
}

Result Shim::group_simulate_end(void* info) {
  if (Entry::is_nested()) return host_.call_real("ncclGroupSimulateEnd", info);
  const std::unique_ptr<CallGroup> group = leave_group();
  if (!group) return 0;
  // dp's calls are dropped as NCCL's are, and add nothing to its estimate.
  return ask_real([&] {
    const Result added = group->schedule.release_real();
    const Result ended = group->real.simulate_end(info);
    return is_failure(added) ? added : ended;
  });
}

Result Shim::finish(CallGroup& group) {
  try {
    if (group.error) std::rethrow_exception(group.error);
    Result result = start_inits(group);
    const Result ended = ask_real([&] {
      if (is_failure(result)) return group.real.close(false);
      return group.schedule.agenda().empty() ? group.real.close(!group.stream.empty())
                                             : group.schedule.finish();
    });
    if (!is_failure(result)) result = ended;
    if (is_failure(result)) return result;
    group.stream.enqueue();
    await(group.creations);
    return group.in_progress ? nccl_code::in_progress : result;
  } catch (...) {
    group.real.close(false);  // Or it would swallow this thread's later calls.
    throw;
  }
}

bool Shim::serves(Comm comm, Stream stream, const DataCall& transfer) noexcept try {
  if (!is_programs_own(transfer.reduction) && !spans_machines_) return true;
  const Member own = member(comm);
  auto* const clique = dynamic_cast<StreamClique*>(own.clique.get());
  if (clique == nullptr) {
    return !is_programs_own(transfer.reduction) ||
           own.clique->existing_real_comm(own.rank) == nullptr;
  }
  return clique->engine().network() == nullptr || !clique->is_capturing(own.rank, stream);
} catch (const std::exception&) {
  return true;  // The transfer meets the same error, and reports it.
}

Result Shim::transfer(const char* name, Comm comm, Stream stream,
                      const DataCall& transfer) noexcept {
  const auto record = [&](CallGroup& group) { add_transfer(group, comm, stream, transfer); };
  return enter(name, [&] {
    if (CallGroup::open != nullptr) return CallGroup::open->add(record);
    CallGroup alone(host_, lifetimes_);
    record(alone);
    return finish(alone);
  });
}

void Shim::add_transfer(CallGroup& group, Comm comm, Stream stream, DataCall transfer) {
  if (group.schedule.agenda().extend(comm, stream, transfer)) return;
  if (const Member* known = group.stream.find(comm); known && !is_programs_own(transfer.reduction))
    return group.stream.add(comm, *known, stream, transfer, std::nullopt);
  const std::shared_ptr<Handle> handle = handles_.find(comm);
  const Member& own = handle->member();
  if (dynamic_cast<StreamClique*>(own.clique.get()) == nullptr)
    return group.schedule.add(comm, own, stream, transfer);
  std::optional<Operand> factor;
  if (is_programs_own(transfer.reduction)) {
    const Handle::ScaledSum sum = handle->reduction(std::exchange(transfer.reduction, 0));
    if (sum.type != transfer.type)
      throw NcclError(nccl_code::invalid_argument, "the reduction was made for another data type");
    factor = sum.factor;
  }
  group.stream.add(comm, own, stream, transfer, factor);
}

Result Shim::ask_real(const Call& call) {
  const Result result = call();
  if (is_failure(result) && !Entry::is_nested()) remember("");
  return result;
}

Result Shim::call_real(const Call& call, Comm comm) {
  CallGroup* const group = CallGroup::current();
  return ask_real([&] { return group != nullptr ? group->real.add(comm, call) : call(); });
}

Result Shim::order_real(Comm comm, std::optional<Stream> stream, const Call& call,
                        const DataCall* transfer) {
  CallGroup* const group = CallGroup::current();
  const bool waits = blocks_ && group != nullptr && comm != nullptr &&
                     (stream ? !handles_.empty() || !group->schedule.agenda().empty()
                             : group->schedule.agenda().has(comm));
  // Only work on a stream is waited for.
  if (!waits) return call_real(call, stream ? comm : nullptr);
  RealCall later =
      stream ? group->real_comms.describe(comm, *stream, transfer) : RealCall{comm, nullptr};
  later.make = call;
  later.lifetime = lifetimes_.watch(comm);
  group->schedule.agenda().add(std::move(later));
  return 0;
}

Result Shim::free_real(Comm comm, const Call& call) {
  return order_real(comm, std::nullopt, [this, comm, call] {
    lifetimes_.mark_freed(comm);
    return call();
  });
}

}  // namespace dp::detail::shim
