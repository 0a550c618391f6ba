#include "shim/clique.hpp"

#include <vector>

#include "dp/detail/driver/check.hpp"
#include "shim/reentry.hpp"

namespace dp::detail::shim {

Comm Clique::real_comm(int rank) {
  std::call_once(made_real_, [this] {
    std::map<int, Comm> made = on_own_thread([this] { return make_real_comms(); }).get();
    const std::lock_guard lock(mutex_);
    real_comms_ = std::move(made);
  });
  if (const Comm comm = existing_real_comm(rank)) return comm;
  throw NcclError(nccl_code::invalid_argument, "the communicator has been destroyed");
}

Comm Clique::existing_real_comm(int rank, bool take) {
  const std::lock_guard lock(mutex_);
  const auto found = real_comms_.find(rank);
  if (found == real_comms_.end()) return nullptr;
  return take ? std::exchange(found->second, nullptr) : found->second;
}

Result Clique::real_state(int rank) {
  const std::lock_guard lock(mutex_);
  const auto found = real_comms_.find(rank);
  Result state = 0;
  if (found != real_comms_.end() && found->second != nullptr)
    host_.call_real("ncclCommGetAsyncError", found->second, &state);
  return state;
}

std::map<int, Comm> Clique::make_real_comms() {
  std::vector<int> ordinals;
  for (const Device device : devices()) ordinals.push_back(device.ordinal());
  std::vector<Comm> comms(ordinals.size());
  host_.must_call_real("ncclCommInitAll", comms.data(), size(), ordinals.data());
  std::map<int, Comm> made;
  for (int rank = 0; rank < size(); ++rank) made[rank] = comms[rank];
  return made;
}

/// Pinned, managed and mapped peer memory are as good as the GPU's own, as they are for NCCL.
Location Clique::check_reachable(Device gpu, const RankCall::Buffer& buffer) const {
  const auto refuse = [&](const std::string& problem) {
    throw NcclError(nccl_code::invalid_argument,
                    "a buffer of " + std::to_string(buffer.bytes) + " bytes " + problem);
  };
  Location location;
  check(driver(), driver().locate(buffer.data, location), "a buffer", gpu);
  if (location.kind == MemoryKind::device && buffer.end() > location.end)
    refuse("runs past the end of its allocation");
  const bool on_peer = !location.device.is_host() && location.device != gpu;
  if (on_peer ? !driver().is_mapped(gpu, buffer.data)
              : location.kind == MemoryKind::pageable && !host_.reaches_pageable(gpu)) {
    refuse("is not in memory that " + to_string(gpu) + " can reach");
  }
  return location;
}

void Clique::write_record(bool if_due) noexcept try {
  const std::optional<bool> leads = leads_processes();
  if (!leads.value_or(true)) return;
  const std::lock_guard lock(mutex_);
  if (if_due ? record_.is_due() : JobRecord::any_in_this_process())
    record_.write(report(), size(), !leads);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the older record stays.
}

}  // namespace dp::detail::shim
