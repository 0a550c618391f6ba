#include "sim_driver.hpp"

namespace dp::detail::simulation {
namespace {

using Cause = NoDevice::Cause;

constexpr int operating_system_error = 304;

/// What cudaGetDeviceCount gives; 0 where the failure comes later.
int count_code(Cause cause) {
  switch (cause) {
    case Cause::no_driver:
    case Cause::driver_too_old:
      return cuda_code::driver_too_old;
    case Cause::driver_mismatch:
      return cuda_code::driver_mismatch;
    case Cause::built_without_cuda:
    case Cause::no_hardware:
    case Cause::mask_empty:
    case Cause::mask_invalid:
    case Cause::other:  // As in MIG mode without a compute instance.
      return cuda_code::no_device;
    case Cause::forked:
      return cuda_code::not_initialised;
    case Cause::not_ready:
      return cuda_code::system_not_ready;
    default:
      return 0;
  }
}

int open_code(const Fault& fault, Device device) {
  const bool named = !fault.a || (named_gpus(fault) & only(device)) != 0;
  if (fault.cause == Cause::exclusive_mode && named) return cuda_code::device_unavailable;
  if (fault.cause == Cause::no_kernel_image && named) return cuda_code::no_kernel_image;
  if (fault.cause == Cause::too_few_devices && device != 0) return cuda_code::invalid_device;
  return count_code(fault.cause);
}

}  // namespace

Status SimDriver::usable(const char* call, Device device) {
  if (!device.is_host() && !world_.has(device)) {
    return world_.refuse(call, cuda_code::invalid_device, to_string(device) + " does not exist");
  }
  if ((only(device) & ~world_.opened) != 0) {
    return world_.refuse(call, cuda_code::invalid_device, to_string(device) + " was not opened");
  }
  return world_.health(call, only(device));
}

Status SimDriver::admit(const char* call, Device gpu, int failure) {
  world_.scheduler.spend(world_.description.speeds.host_call);
  if (world_.chosen_to_fail(call)) return Status::cuda(failure, call);
  if (gpu.is_host()) return world_.refuse(call, cuda_code::invalid_device, "the host is no GPU");
  return usable(call, gpu);
}

Status SimDriver::block(Lock& lock, const char* call, Mark mark) {
  if (world_.host_wait.block(lock, mark)) return world_.health(call, 0);
  const Status health = world_.health(call, every_gpu);
  if (!health.ok()) return health;
  return world_.refuse(call, cuda_code::unknown, "blocks without limit behind stuck work");
}

Environment SimDriver::environment() {
  const Lock lock(world_.mutex);
  Environment facts;
  facts.simulated = true;
  facts.driver_version = facts.runtime_version = 13000;
  if (world_.description.nvml) facts.installed_gpus = world_.gpu_count;
  const Fault* fault = world_.faults.peek(FaultKind::no_device);
  if (fault == nullptr) return facts;
  switch (fault->cause) {
    case Cause::built_without_cuda:
      facts.built_with_cuda = false;
      facts.runtime_version = 0;
      [[fallthrough]];
    case Cause::no_driver:
      facts.driver_version = 0;
      [[fallthrough]];
    case Cause::driver_mismatch:
      facts.installed_gpus.reset();
      break;
    case Cause::driver_too_old:
      facts.driver_version = 11040;
      break;
    case Cause::no_hardware:
      if (facts.installed_gpus) facts.installed_gpus = 0;
      break;
    case Cause::mask_empty:
      facts.mask = "";
      break;
    case Cause::mask_invalid:
      facts.mask = std::to_string(world_.gpu_count);
      break;
    case Cause::too_few_devices:
      facts.mask = "0";
      break;
    case Cause::forked:
      facts.forked = true;
      break;
    default:
      break;
  }
  return facts;
}

Status SimDriver::count_devices(int& count) {
  const char* call = "cudaGetDeviceCount";
  const Lock lock(world_.mutex);
  count = 0;
  if (world_.chosen_to_fail(call)) return Status::cuda(operating_system_error, call);
  const Fault* fault = world_.faults.trigger_on_gpus(FaultKind::no_device, every_gpu);
  const int code = fault ? count_code(fault->cause) : 0;
  if (code == 0) count = fault && fault->cause == Cause::too_few_devices ? 1 : world_.gpu_count;
  return Status::cuda(code, call);
}

Status SimDriver::open(Device device) {
  const char* call = "cudaSetDevice";
  const Lock lock(world_.mutex);
  if (world_.chosen_to_fail(call)) return Status::cuda(cuda_code::device_unavailable, call);
  if (!world_.has(device)) return Status::cuda(cuda_code::invalid_device, call);
  if (const Fault* fault = world_.faults.trigger_on_gpus(FaultKind::no_device, every_gpu)) {
    if (const int code = open_code(*fault, device); code != 0) return Status::cuda(code, call);
  }
  world_.opened |= only(device);
  return world_.health(call, only(device));
}

Status SimDriver::detect(gsl::span<const Device> devices, Topology& topology) {
  const char* call = "cudaDeviceCanAccessPeer";
  const Lock lock(world_.mutex);
  if (world_.chosen_to_fail(call)) return Status::cuda(cuda_code::invalid_value, call);
  const Topology& whole = world_.description.topology;
  Topology part;
  GpuSet seen = 0;
  for (const Device device : devices) {
    if (!world_.has(device)) return Status::cuda(cuda_code::invalid_device, call);
    if ((seen & only(device)) == 0) part.gpus.push_back(whole.gpus[device.ordinal()]);
    seen |= only(device);
  }
  for (const Gpu& a : part.gpus) {
    std::vector<Link>& row = part.links.emplace_back();
    for (const Gpu& b : part.gpus) {
      Link link = whole.links[a.device.ordinal()][b.device.ordinal()];
      if (!world_.description.nvml) link = {LinkKind::unknown, 0, link.capable};
      row.push_back(a.device == b.device ? Link{LinkKind::self, 0, false} : link);
    }
  }
  topology = std::move(part);
  return Status::cuda(0, call);
}

Status SimDriver::admit_peer_change(Lock& lock, const char* call, Device from, Device to) {
  if (const Status status = admit(call, from); !status.ok()) return status;
  if (to.is_host()) return world_.refuse(call, cuda_code::invalid_device, "the host is no GPU");
  const Status status = usable(call, to);
  if (!status.ok() || !world_.description.quirks.peer_changes_wait) return status;
  return block(lock, call, world_.after_work(only(from) | only(to), nullptr));
}

Status SimDriver::enable_peer(Device from, Device to) {
  const char* call = "cudaDeviceEnablePeerAccess";
  Lock lock(world_.mutex);
  if (const Status status = admit_peer_change(lock, call, from, to); !status.ok()) return status;
  const int a = from.ordinal();
  const int b = to.ordinal();
  if (!world_.peers.capable(a, b)) {
    world_.violate(call, to_string(from) + " and " + to_string(to) + " cannot be peers");
  } else if (world_.peers.exceeds_slots(a, b)) {
    world_.violate(call, to_string(from) + " or " + to_string(to) + " is asked for a ninth peer");
  }
  return Status::cuda(world_.peers.enable(a, b, PeerRequester::dp), call);
}

Status SimDriver::disable_peer(Device from, Device to) {
  const char* call = "cudaDeviceDisablePeerAccess";
  Lock lock(world_.mutex);
  if (const Status status = admit_peer_change(lock, call, from, to); !status.ok()) return status;
  return Status::cuda(world_.peers.disable(from.ordinal(), to.ordinal()), call);
}

Duration SimDriver::now() noexcept {
  const Lock lock(world_.mutex);
  return world_.scheduler.now();
}

void SimDriver::pause(Duration since, Duration deadline) noexcept {
  Lock lock(world_.mutex);
  world_.host_wait.pause(lock, since, deadline);
}

std::shared_ptr<void> SimDriver::watch(std::function<Duration()> tick) {
  Lock lock(world_.mutex);
  const auto watch = world_.host_wait.watch(std::move(tick));
  lock.unlock();
  return {nullptr, [world = owner_, watch](void*) {
            Lock ending(world->mutex);
            world->host_wait.unwatch(ending, watch);
          }};
}

void SimDriver::enter(Phase phase, const char* /*name*/) noexcept {
  const Lock lock(world_.mutex);
  if (phase == Phase::operation) ++world_.statistics.operations;
  if (phase == Phase::timing) world_.timing_threads.insert(std::this_thread::get_id());
  world_.host_wait.enter();
}

void SimDriver::leave() noexcept {
  const Lock lock(world_.mutex);
  world_.timing_threads.erase(std::this_thread::get_id());
  world_.host_wait.leave();
}

}  // namespace dp::detail::simulation
