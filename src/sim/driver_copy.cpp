#include "sim_driver.hpp"

namespace dp::detail::simulation {
namespace {

/// One end of a copy, as it was when the copy was queued.
struct CopyEnd {
  CopyEnd(Heap& heap, const void* address)
      : block(heap.find(address)), serial(block ? block->serial : 0) {}

  Memory kind() const { return block ? block->kind : Memory::pageable; }
  bool freed() const { return block && (!block->live || block->serial != serial); }

  const Block* block;
  std::uint64_t serial;
};

/// Why a copy cannot use this end; empty if it can.
std::string problem_with(const CopyEnd& end, Device named, const void* address,
                         std::uint64_t bytes) {
  if (address == nullptr) return "is null";
  if (end.freed()) return "is freed memory";
  if (end.block && !end.block->holds(address, bytes)) return "runs out of bounds";
  const Device owner = end.block ? end.block->device : Device::host();
  if (owner == named || end.kind() == Memory::managed) return {};
  return "is on " + to_string(owner) + ", not on " + to_string(named);
}

void count_copy(sim::Statistics& statistics, const sim::Hop& hop, std::uint64_t bytes) {
  if (hop.from == hop.to) {
    if (!hop.from.is_host()) statistics.local_bytes += bytes;
  } else if (hop.to.is_host()) {
    statistics.to_host_bytes += bytes;
  } else if (hop.from.is_host()) {
    statistics.from_host_bytes += bytes;
  } else if (hop.through_host) {
    statistics.bounced_bytes += bytes;
  } else {
    statistics.peer_bytes += bytes;
    statistics.link_bytes[hop.from.ordinal()][hop.to.ordinal()] += bytes;
  }
}

struct QueuedCopy {
  World* world;
  const char* call;
  sim::Hop hop;
  void* to;
  const void* from;
  std::uint64_t bytes;
  CopyEnd target;
  CopyEnd source;
  std::optional<sim::Corruption> corruption = std::nullopt;
  std::vector<std::byte> staged = {};  ///< What a pageable source held during the call.
  bool moves_bytes = world->moves_bytes() || (!world->description.move_bytes && is_table());

  /// The protocol's kernels run even where only time is kept, and need what dp uploads for them.
  bool is_table() const {
    return source.kind() == Memory::pinned && !source.block->callers && !hop.to.is_host() &&
           target.block != nullptr && !target.block->callers && bytes <= 64 << 10;
  }

  void stage() {
    const auto* begin = static_cast<const std::byte*>(from);
    if (moves_bytes) staged.assign(begin, begin + bytes);
    source.block = nullptr;
  }

  void operator()() const {
    if (target.freed() || source.freed()) {
      world->violate(call, "its memory was freed before it ran");
      return world->poison(only(hop.from) | only(hop.to), cuda_code::illegal_address);
    }
    count_copy(world->statistics, hop, bytes);
    if (const Device gpu = hop.from.is_host() ? hop.to : hop.from;
        hop.socket && !gpu.is_host() && *hop.socket != world->model.socket_of(gpu)) {
      world->statistics.remote_host_bytes += bytes;
    }
    if (!moves_bytes) return;
    deliver(to, staged.empty() ? from : staged.data(), bytes, corruption, world->random);
  }
};

}  // namespace

Status SimDriver::copy(Queue queue, Device to_device, void* to, Device from_device,
                       const void* from, std::uint64_t bytes) {
  const bool between_gpus =
      !to_device.is_host() && !from_device.is_host() && to_device != from_device;
  const char* call = between_gpus ? "cudaMemcpyPeerAsync" : "cudaMemcpyAsync";
  Lock lock(world_.mutex);
  world_.scheduler.spend(world_.description.speeds.host_launch);
  SimStream* stream = nullptr;
  Status status = admit(call, queue, Foreign::allowed, stream);
  for (const Device end : {from_device, to_device}) {
    if (status.ok() && end != queue.device) status = usable(call, end);
  }
  if (!status.ok() || bytes == 0) return status;

  QueuedCopy work{&world_, call,  {from_device, to_device}, to,
                  from,    bytes, {world_.heap, to},        {world_.heap, from}};
  if (const std::string problem = problem_with(work.source, from_device, from, bytes);
      !problem.empty()) {
    return world_.refuse(call, cuda_code::invalid_value, "the source " + problem);
  }
  if (const std::string problem = problem_with(work.target, to_device, to, bytes);
      !problem.empty()) {
    return world_.refuse(call, cuda_code::invalid_value, "the target " + problem);
  }

  const int a = from_device.ordinal();
  const int b = to_device.ordinal();
  const bool covered = work.source.kind() == Memory::device && work.target.kind() == Memory::device;
  const bool pageable_source = work.source.kind() == Memory::pageable;
  const Block* const on_host = (from_device.is_host() ? work.source : work.target).block;
  if (from_device.is_host() || to_device.is_host()) work.hop.socket = on_host ? on_host->socket : 0;
  auto job = std::make_shared<Job>();
  world_.handles.join_legacy(*stream);
  if (between_gpus && covered && world_.peers.open(a, b)) {
    if (world_.faults.trigger_on_link(FaultKind::peer_error, a, b, bytes)) {
      return Status::cuda(cuda_code::map_failed, call);
    }
    work.corruption = world_.add_peer_flow(*job, a, b, bytes);
  } else if (pageable_source || work.target.kind() == Memory::pageable) {
    // CUDA may read a pageable source before the stream's earlier work or after it.
    const bool early = world_.random.one_in(2);
    if (pageable_source && early) work.stage();
    if (status = block(lock, call, stream->tail()); !status.ok()) return status;
    if (pageable_source && !early) work.stage();
    auto way = std::make_shared<sim::Model::Path>(*world_.path(work.hop));
    way->limit = std::min(way->limit, world_.description.speeds.pageable);
    job->add_flow(std::move(way), bytes);
  } else {
    work.hop.through_host = between_gpus;
    job->add_flow(world_.path(work.hop), bytes);
  }
  if (to_device.is_host() && !from_device.is_host()) {
    const auto* fault =
        world_.faults.trigger_on_gpus(FaultKind::copy_corrupt, only(from_device), bytes);
    if (fault != nullptr) work.corruption = fault->corruption;
  }
  job->effect = std::move(work);
  ++world_.statistics.copies;
  world_.scheduler.push(*stream, {std::move(job), {}, only(from_device) | only(to_device)});
  return status;
}

}  // namespace dp::detail::simulation
