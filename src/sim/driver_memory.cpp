#include <gsl/util>

#include <algorithm>
#include <limits>

#include "sim_driver.hpp"

namespace dp::detail::simulation {
namespace {

/// A memory policy belongs to a thread.
thread_local int preferred_socket = 0;

}  // namespace

void SimDriver::check_not_launching(const char* call) {
  const std::vector<std::thread::id>& threads = world_.nccl_launchers;
  if (std::find(threads.begin(), threads.end(), std::this_thread::get_id()) != threads.end()) {
    world_.violate(call, "an NCCL group is partly issued, which can deadlock");
  }
}

void SimDriver::check_not_freeing(const char* call, Device gpu) {
  for (const auto& [block, device] : world_.stalled_frees) {
    if (device == gpu) return world_.violate(call, "blocks without limit behind a stalled free");
  }
}

Status SimDriver::allocate(Device device, std::uint64_t bytes, void*& address) {
  const bool host = device.is_host();
  const char* call = host ? "cudaHostAlloc" : "cudaMalloc";
  const Lock lock(world_.mutex);
  address = nullptr;
  ++world_.statistics.allocation_calls;
  const Status no_room = Status::cuda(cuda_code::out_of_memory, call);
  if (world_.chosen_to_fail(call)) return no_room;
  const Status status = usable(call, device);
  if (!status.ok() || bytes == 0) return status;
  check_not_launching(call);
  if (world_.faults.trigger_on_gpus(host ? FaultKind::no_pinned : FaultKind::oom,
                                    host ? every_gpu : only(device), bytes)) {
    return no_room;
  }
  Block* block = world_.heap.allocate(device, bytes, host ? Memory::pinned : Memory::device, false);
  if (block == nullptr) return no_room;
  block->socket = host ? preferred_socket : 0;
  address = block->data;
  return status;
}

int SimDriver::numa_node(Device gpu) {
  return world_.model.sockets() > 1 ? world_.model.socket_of(gpu) : -1;
}

void SimDriver::on_numa_node(int node, const std::function<void()>& job) {
  const auto restore = gsl::finally([before = preferred_socket] { preferred_socket = before; });
  preferred_socket = std::max(node, 0);
  job();
}

Status SimDriver::release(Device device, void* address, Duration timeout) noexcept {
  const char* call = device.is_host() ? "cudaFreeHost" : "cudaFree";
  Lock lock(world_.mutex);
  const bool fail = world_.chosen_to_fail(call);
  if (const Status status = usable(call, device); !status.ok()) return status;
  if (address != nullptr) {
    Block* block = world_.heap.find(address);
    if (!block || block->data != address || !block->live || block->free_pending || block->callers ||
        block->device != device) {
      return world_.refuse(call, cuda_code::invalid_value,
                           "the address is no live allocation of dp's on " + to_string(device));
    }
    check_not_launching(call);
    block->free_pending = true;
    const Mark freed = world_.after_work(world_.free_waits_for(*block), [&world = world_, block] {
      world.stalled_frees.erase(block);
      world.heap.free(*block);
    });
    if (!world_.host_wait.block(lock, freed, later(world_.scheduler.now(), timeout))) {
      world_.stalled_frees.emplace(block, device);
      return Status::cuda(cuda_code::not_ready, call);
    }
  }
  return Status::cuda(fail ? cuda_code::invalid_value : 0, call);
}

bool SimDriver::free_is_stalled(Device device) noexcept {
  const Lock lock(world_.mutex);
  const auto concerns = [&](const auto& entry) {
    const Device owner = entry.second;
    // A free on a GPU that has failed ends with that error.
    return (device.is_host() || owner.is_host() || owner == device) &&
           !world_.has_failed(owner.is_host() ? every_gpu : only(owner));
  };
  return std::any_of(world_.stalled_frees.begin(), world_.stalled_frees.end(), concerns);
}

Status SimDriver::locate(const void* address, Location& location) {
  const char* call = "cudaPointerGetAttributes";
  const Lock lock(world_.mutex);
  if (world_.chosen_to_fail(call)) return Status::cuda(cuda_code::invalid_value, call);
  location = {};
  const Block* block = world_.heap.find(address);
  if (block && block->live && block->kind != Memory::pageable && block->holds(address, 1)) {
    location.kind = MemoryKind::device_only;
    if (block->kind == Memory::device) location.kind = MemoryKind::device;
    if (block->kind == Memory::managed) location.kind = MemoryKind::managed;
    if (block->kind == Memory::pinned) location.kind = MemoryKind::pinned;
    location.device = block->device;
    location.begin = reinterpret_cast<std::uintptr_t>(block->data);
    location.end = location.begin + block->bytes;
    if (block->kind == Memory::vmm && world_.description.quirks.one_vmm_reservation) {
      location.begin = 1;
      location.end = std::numeric_limits<std::uintptr_t>::max();
    }
  }
  return world_.health(call, 0);
}

bool SimDriver::is_mapped(Device gpu, const void* address) {
  const Lock lock(world_.mutex);
  const Block* block = world_.heap.find(address);
  // Peer access covers only what came from cudaMalloc.
  return block && block->live && block->kind == Memory::device &&
         world_.peers.enabled(gpu.ordinal(), block->device.ordinal());
}

}  // namespace dp::detail::simulation
