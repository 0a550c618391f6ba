#include "world.hpp"

namespace dp::detail::simulation {

World::World(sim::Description machine)
    : description(std::move(machine)),
      model(description),
      gpu_count(static_cast<int>(description.topology.gpus.size())),
      random(description.seed),
      faults(statistics),
      heap(description, statistics),
      peers(description, faults, statistics),
      scheduler(description, model, statistics),
      handles(scheduler, gpu_count),
      host_wait(scheduler, description.seed) {
  statistics.device_bytes_on.resize(gpu_count);
  statistics.peers.resize(gpu_count);
  statistics.link_bytes.assign(gpu_count, std::vector<std::uint64_t>(gpu_count));
  scheduler.share_gpus_if([this](int gpu) {
    return faults.trigger_on_gpus(FaultKind::gpu_busy, only(gpu)) != nullptr;
  });
}

void World::violate(const char* call, const std::string& problem) {
  if (violations.size() < 100) violations.push_back(std::string(call) + ": " + problem);
}

Status World::refuse(const char* call, int code, const std::string& problem) {
  violate(call, problem);
  return Status::cuda(code, call);
}

bool World::chosen_to_fail(const char* call) {
  if (++statistics.driver_calls != call_to_fail) return false;
  failed_call = call;
  return true;
}

void World::poison(GpuSet gpus, int code) {
  if (poisoned_ == 0) sticky_code_ = code;
  poisoned_ |= description.quirks.sticky_spreads ? every_gpu : gpus;
  scheduler.halt(poisoned_);
}

Status World::health(const char* call, GpuSet gpus) {
  for (const FaultKind kind : {FaultKind::device_lost, FaultKind::sticky}) {
    if (gpus == 0 || (poisoned_ & gpus) != 0) break;
    const Fault* fault = faults.trigger_on_gpus(kind, gpus);
    if (fault == nullptr) continue;
    poison(fault->a ? named_gpus(*fault) : every_gpu,
           kind == FaultKind::sticky ? cuda_code::illegal_address : cuda_code::unknown);
  }
  if (const Fault* cut = faults.peek(FaultKind::power_cut); cut && cut->from_operation != 0) {
    if (poisoned_ != every_gpu && faults.trigger_on_gpus(FaultKind::power_cut, every_gpu)) {
      poison(every_gpu, cuda_code::unknown);
    }
  }
  const bool failing = poisoned_ == every_gpu || (poisoned_ & gpus) != 0;
  return Status::cuda(failing ? sticky_code_ : 0, call);
}

bool World::kernel_may_touch(const char* call, int gpu, const void* address, std::uint64_t bytes) {
  const Block* block = heap.find(address);
  std::string problem;
  if (block == nullptr || block->kind == Memory::pageable) {
    problem = "memory that CUDA does not know";
  } else if (!block->live) {
    problem = "freed memory";
  } else if (!block->holds(address, bytes)) {
    problem = "memory out of bounds";
  } else if (!block->device.is_host() && block->device != gpu) {
    problem = "memory of " + to_string(block->device);
  } else {
    return true;
  }
  violate(call, to_string(Device(gpu)) + " touches " + problem);
  poison(only(gpu), cuda_code::illegal_address);
  return false;
}

Mark World::after_work(GpuSet gpus, std::function<void()> action) {
  SimStream& helper = handles.behind(gpus);
  if (action) {
    auto job = std::make_shared<Job>();
    job->instant = true;
    job->effect = std::move(action);
    scheduler.push(helper, {std::move(job), {}});
  }
  const Mark end = helper.tail();
  scheduler.retire(helper);
  return end;
}

GpuSet World::free_waits_for(const Block& block) const {
  if (block.kind == Memory::device) return only(block.device);
  const bool pinned_waits = block.kind == Memory::pinned && description.quirks.pinned_free_waits;
  return pinned_waits || block.kind == Memory::managed ? every_gpu : 0;
}

std::shared_ptr<const sim::Model::Path> World::path(const sim::Hop& hop, double slowdown) {
  int key = hop.through_host ? 1 : 0;
  for (const int part : {hop.from.ordinal(), hop.to.ordinal(), hop.socket.value_or(-1)}) {
    key = key * (gpu_count + 1) + part + 1;
  }
  auto& known = paths_[{key, slowdown}];
  if (known) return known;
  sim::Model::Path way = model.path(hop);
  way.limit /= slowdown;
  way.latency = std::chrono::duration_cast<Duration>(way.latency * slowdown);
  return known = std::make_shared<const sim::Model::Path>(std::move(way));
}

std::shared_ptr<const sim::Model::Path> World::peer_path(int from, int to, std::uint64_t bytes) {
  const Fault* slow = faults.trigger_on_link(FaultKind::peer_slow, from, to, bytes);
  return path({from, to}, slow ? slow->slowdown : 1);
}

std::shared_ptr<const sim::Model::Path> World::kernel_path(const sim::Hop& hop,
                                                           std::uint64_t bytes) {
  const Fault* slow =
      faults.trigger_on_gpus(FaultKind::host_slow, only(hop.from) | only(hop.to), bytes);
  return path(hop, slow ? slow->slowdown : 1);
}

std::optional<sim::Corruption> World::add_peer_flow(Job& job, int from, int to,
                                                    std::uint64_t bytes) {
  job.add_flow(peer_path(from, to, bytes), bytes);
  if (faults.trigger_on_link(FaultKind::peer_hang, from, to, bytes)) ++job.blockers;
  const Fault* corrupt = faults.trigger_on_link(FaultKind::peer_corrupt, from, to, bytes);
  return corrupt ? std::optional(corrupt->corruption) : std::nullopt;
}

}  // namespace dp::detail::simulation
