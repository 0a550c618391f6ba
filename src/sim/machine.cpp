#include "dp/sim/machine.hpp"

#include <cstring>

#include "sim_driver.hpp"

namespace dp::sim {
namespace {

using detail::simulation::Job;
using detail::simulation::Lock;
using detail::simulation::SimStream;
using detail::simulation::World;

[[noreturn]] void refuse_call(const char* member, const char* argument,
                              const std::string& problem) {
  throw InvalidArgument(std::string("dp::sim::Machine::") + member, argument, problem);
}

int gpu_of(const World& world, const char* member, const char* argument, Device device) {
  if (world.has(device)) return device.ordinal();
  refuse_call(member, argument,
              "names " + to_string(device) + ", and the machine has GPUs 0 to " +
                  std::to_string(world.gpu_count - 1));
}

SimStream& stream_of(World& world, const char* member, Device device, Stream stream) {
  SimStream* found = world.handles.find_stream(gpu_of(world, member, "device", device), stream);
  if (found == nullptr || device != found->gpu) {
    refuse_call(member, "stream", "is no stream of " + to_string(device));
  }
  return *found;
}

void check_fault(const World& world, const Fault& fault) {
  if (fault.kind > FaultKind::copy_corrupt) refuse_call("inject", "fault.kind", "is unknown");
  if (fault.a) gpu_of(world, "inject", "fault.a", *fault.a);
  if (fault.b) gpu_of(world, "inject", "fault.b", *fault.b);
  if (fault.b && (!fault.a || fault.a == fault.b)) {
    refuse_call("inject", "fault.b", "needs another GPU in fault.a");
  }
  if (!(fault.slowdown >= 1 && fault.slowdown <= 1e12)) {
    refuse_call("inject", "fault.slowdown", "must be from 1 to 1e12");
  }
  if (fault.slots < 0 || fault.slots > 8) refuse_call("inject", "fault.slots", "must be 0 to 8");
}

Description seeded(Description description, std::uint64_t seed) {
  description.seed = seed;
  return description;
}

}  // namespace

Machine::Machine(Description description)
    : world_(std::make_shared<World>(std::move(description))),
      driver_(std::make_shared<detail::simulation::SimDriver>(world_)) {}

Machine::Machine(std::string_view preset_name, std::uint64_t seed)
    : Machine(seeded(preset(preset_name), seed)) {}

Backend Machine::backend() const { return Backend(driver_); }
const Description& Machine::description() const noexcept { return world_->description; }
const Model& Machine::model() const noexcept { return world_->model; }
int Machine::gpu_count() const noexcept { return world_->gpu_count; }

DeviceList Machine::devices() const {
  DeviceList list;
  for (const Gpu& gpu : description().topology.gpus) list.push_back(gpu.device);
  return list;
}

void* Machine::allocate(Device device, std::uint64_t bytes) const {
  return allocate(device, bytes, device.is_host() ? Memory::pinned : Memory::device);
}

void* Machine::allocate(Device device, std::uint64_t bytes, Memory kind) const {
  const Device owner =
      kind <= Memory::vmm ? Device(gpu_of(*world_, "allocate", "device", device)) : Device::host();
  if (bytes == 0) return nullptr;
  const Lock lock(world_->mutex);
  if (const auto* block = world_->heap.allocate(owner, bytes, kind, true)) return block->data;
  throw OutOfMemory("dp::sim::Machine::allocate: " + to_string(owner) + " has no room for " +
                        std::to_string(bytes) + " bytes",
                    {owner}, detail::cuda_code::out_of_memory);
}

void Machine::free(void* address) const {
  if (address == nullptr) return;
  Lock lock(world_->mutex);
  auto* block = world_->heap.find(address);
  if (block == nullptr || block->data != address || !block->live || !block->callers) {
    refuse_call("free", "address", "is no live allocation of the caller's");
  }
  const auto idle = world_->after_work(world_->free_waits_for(*block), nullptr);
  world_->host_wait.run_until(lock, [idle] { return idle.reached(); });
  world_->heap.free(*block);
}

Stream Machine::create_stream(Device device, bool blocking) const {
  const Lock lock(world_->mutex);
  return world_->handles.create_stream(gpu_of(*world_, "create_stream", "device", device), true,
                                       blocking);
}

void Machine::destroy_stream(Device device, Stream stream) const {
  const Lock lock(world_->mutex);
  stream_of(*world_, "destroy_stream", device, stream);
  if (!world_->handles.destroy_stream(stream, true)) {
    refuse_call("destroy_stream", "stream", "did not come from create_stream");
  }
}

void Machine::enqueue(Device device, Stream stream, std::function<void()> callback,
                      Duration duration) const {
  if (duration < Duration{}) refuse_call("enqueue", "duration", "is negative");
  Job job;
  job.effect = std::move(callback);
  // The limit keeps a wait for this work from overflowing the clock.
  job.latency = std::min<Duration>(duration, std::chrono::hours(24 * 365));
  job.sleeps = true;
  const Lock lock(world_->mutex);
  queue_or_capture(stream_of(*world_, "enqueue", device, stream),
                   [&handles = world_->handles, job](SimStream& target) {
                     handles.push(target, {std::make_shared<Job>(job), {}});
                   });
}

void Machine::write(Device device, Stream stream, void* to, const void* from, std::uint64_t bytes,
                    Duration duration) const {
  if (bytes == 0) return enqueue(device, stream, nullptr, duration);
  if (!to || !from) refuse_call("write", to ? "from" : "to", "is null");
  const auto* begin = static_cast<const std::byte*>(from);
  auto store = [to, data = std::vector<std::byte>(begin, begin + bytes)] {
    std::memcpy(to, data.data(), data.size());
  };
  enqueue(device, stream, std::move(store), duration);
}

Hold Machine::hold(Device device, Stream stream) const {
  auto job = std::make_shared<Job>();
  ++job->blockers;
  {
    const Lock lock(world_->mutex);
    world_->handles.push(stream_of(*world_, "hold", device, stream), {job, {}});
    world_->host_wait.count_hold(1);
  }
  return Hold(std::shared_ptr<void>(nullptr, [world = world_, job](void*) {
    const Lock lock(world->mutex);
    world->host_wait.count_hold(-1);
    world->scheduler.unblock(job);
  }));
}

void Machine::set_capturing(Device device, Stream stream, bool capturing) const {
  const Lock lock(world_->mutex);
  stream_of(*world_, "set_capturing", device, stream).capturing = capturing;
}

void Machine::begin_capture(Device device, Stream stream) const {
  const Lock lock(world_->mutex);
  SimStream& source = stream_of(*world_, "begin_capture", device, stream);
  if (source.capturing) refuse_call("begin_capture", "stream", "is capturing already");
  source.capturing = true;
  source.captured.emplace();
}

Graph Machine::end_capture(Device device, Stream stream) const {
  const Lock lock(world_->mutex);
  SimStream& source = stream_of(*world_, "end_capture", device, stream);
  if (!source.captured) refuse_call("end_capture", "stream", "has begun no capture");
  Graph graph;
  graph.launch_ = [world = world_, device, work = std::move(*source.captured)](Stream target) {
    const Lock launching(world->mutex);
    for (const auto& each : work)
      queue_or_capture(stream_of(*world, "launch", device, target), each);
  };
  source.captured.reset();
  source.capturing = false;
  return graph;
}

bool Machine::synchronize(Device device, Stream stream) const {
  Lock lock(world_->mutex);
  const SimStream& queued = stream_of(*world_, "synchronize", device, stream);
  return world_->host_wait.run_until(lock, [&] { return world_->handles.drained(queued); });
}

bool Machine::drain() const {
  Lock lock(world_->mutex);
  return world_->host_wait.run_until(lock, [this] { return world_->scheduler.idle(); });
}

bool Machine::idle() const {
  const Lock lock(world_->mutex);
  return world_->scheduler.idle();
}

int Machine::enable_peer(Device from, Device to) const {
  if (!world_->has(from) || !world_->has(to)) return detail::cuda_code::invalid_device;
  const Lock lock(world_->mutex);
  return world_->peers.enable(from.ordinal(), to.ordinal(),
                              detail::simulation::PeerRequester::caller);
}

int Machine::disable_peer(Device from, Device to) const {
  if (!world_->has(from) || !world_->has(to)) return detail::cuda_code::invalid_device;
  const Lock lock(world_->mutex);
  return world_->peers.disable(from.ordinal(), to.ordinal());
}

bool Machine::peer_enabled(Device from, Device to) const {
  const Lock lock(world_->mutex);
  return world_->has(from) && world_->has(to) &&
         world_->peers.enabled(from.ordinal(), to.ordinal());
}

void Machine::inject(const Fault& fault) const {
  check_fault(*world_, fault);
  const Lock lock(world_->mutex);
  world_->faults.add(fault);
}

void Machine::inject(std::string_view faults) const {
  const std::vector<Fault> parsed = parse_faults(faults);
  for (const Fault& fault : parsed) check_fault(*world_, fault);
  const Lock lock(world_->mutex);
  for (const Fault& fault : parsed) world_->faults.add(fault);
}

std::vector<Fault> Machine::idle_faults() const {
  const Lock lock(world_->mutex);
  std::vector<Fault> idle;
  for (const Fault& fault : world_->faults.all()) {
    if (!world_->faults.has_struck(fault)) idle.push_back(fault);
  }
  return idle;
}

void Machine::clear_faults() const {
  const Lock lock(world_->mutex);
  world_->faults.clear(std::nullopt);
}

void Machine::clear_faults(FaultKind kind) const {
  const Lock lock(world_->mutex);
  world_->faults.clear(kind);
}

void Machine::drop_wait(std::uint64_t n) const {
  const Lock lock(world_->mutex);
  world_->wait_to_drop = world_->statistics.event_waits + n;
}

void Machine::fail_call(std::uint64_t n) const {
  const Lock lock(world_->mutex);
  world_->call_to_fail = world_->statistics.driver_calls + n;
  if (n != 0) world_->failed_call = "";
}

std::string Machine::failed_call() const {
  const Lock lock(world_->mutex);
  return world_->failed_call;
}

std::vector<std::string> Machine::violations() const {
  const Lock lock(world_->mutex);
  return world_->violations;
}

Statistics Machine::statistics() const {
  const Lock lock(world_->mutex);
  return world_->statistics;
}

void Machine::reset_peaks() const {
  const Lock lock(world_->mutex);
  Statistics& all = world_->statistics;
  for (Gauge* gauge : {&all.device_bytes, &all.pinned_bytes, &all.streams, &all.events,
                       &all.communicators, &all.busy_gpus}) {
    gauge->peak = gauge->live;
  }
  for (Gauge& gauge : all.device_bytes_on) gauge.peak = gauge.live;
  for (Gauge& gauge : all.peers) gauge.peak = gauge.live;
}

Duration Machine::now() const {
  const Lock lock(world_->mutex);
  return world_->scheduler.now();
}

}  // namespace dp::sim
