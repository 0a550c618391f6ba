#include <algorithm>

#include "dp/sim/machine.hpp"
#include "sim_driver.hpp"

namespace dp::detail::simulation {

HostFacts SimDriver::host(gsl::span<const Gpu> gpus) {
  const Lock lock(world_.mutex);
  HostFacts facts;
  facts.shm_free = std::uint64_t{world_.faults.peek(FaultKind::small_shm) ? 64U : 16384U} << 20;
  facts.interfaces = {"eth0", "lo"};
  for (const Gpu& gpu : gpus) {
    facts.slots.push_back({gpu.device, true, false, std::vector<std::string>()});
  }
  for (const Link& link : world_.description.topology.links.front()) {
    facts.nvswitch = facts.nvswitch || link.kind == LinkKind::nvswitch;
  }
  facts.fabric_manager = facts.nvswitch && !world_.faults.peek(FaultKind::no_device);
  facts.booted = booted_;
  if (world_.description.nccl.p2p_disabled) facts.settings["NCCL_P2P_DISABLE"] = "1";
  return facts;
}

bool SimDriver::was_forked() { return environment().forked; }

CardList SimDriver::cards() {
  const std::map<int, int> watts_by_capability{{37, 150}, {70, 300}, {80, 400}};
  CardList list;
  const std::optional<int> installed = environment().installed_gpus;
  if (!installed) list.problem = "libnvidia-ml.so.1 cannot be loaded";
  for (int ordinal = 0; ordinal < installed.value_or(0); ++ordinal) {
    const Gpu& gpu = world_.description.topology.gpus[ordinal];
    Card& card = list.cards.emplace_back();
    card.name = gpu.name;
    card.bus_id = gpu.bus_id;
    card.width = card.max_width = 16;
    card.generation = card.max_generation = world_.description.speeds.pcie > 16e9 ? 4 : 3;
    card.bar1_bytes = std::uint64_t{16} << 30;
    const auto rated = watts_by_capability.find(gpu.compute_capability);
    card.power_limit_watts = rated != watts_by_capability.end() ? rated->second : 250;
    card.processes_known = true;
  }
  return list;
}

Status SimDriver::burn(Queue queue, Duration time) {
  const char* call = "cudaLaunchKernel";
  const Lock lock(world_.mutex);
  SimStream* stream = nullptr;
  if (const Status status = admit(call, queue, Foreign::refused, stream); !status.ok())
    return status;
  auto job = std::make_shared<Job>();
  job->latency = time;
  ++world_.statistics.kernel_launches;
  world_.handles.push(*stream, {std::move(job), {}, only(queue.device)});
  if (time > Duration::zero() && world_.statistics.busy_gpus.live > 2 &&
      world_.faults.trigger_on_gpus(FaultKind::power_cut, every_gpu)) {
    world_.poison(every_gpu, cuda_code::unknown);
  }
  return world_.health(call, only(queue.device));
}

std::unique_ptr<SliceClock> SimDriver::slice_clock(Device gpu, const char* /*call*/) {
  class Clock final : public SliceClock {
   public:
    Clock(World& world, int gpu) : world_(world), gpu_(gpu) {}

    std::optional<Duration> start() override { return keep_slices(true); }
    std::optional<Duration> read() override { return keep_slices(true); }
    void stop() noexcept override { keep_slices(false); }

   private:
    Duration keep_slices(bool keep) {
      const Lock lock(world_.mutex);
      return world_.scheduler.keep_slices(gpu_, keep);
    }

    World& world_;
    int gpu_;
  };
  return std::make_unique<Clock>(world_, gpu.ordinal());
}

std::shared_ptr<Driver> SimDriver::clone() {
  const sim::Machine machine(world_.description);
  const Lock lock(world_.mutex);
  for (Fault fault : world_.faults.all()) {
    // The copy counts its operations from 0, and a fault that has begun is there for it too.
    fault.from_operation -= std::min(fault.from_operation, world_.statistics.operations);
    if (!is_fork(fault)) machine.inject(fault);
  }
  for (int gpu = 0; world_.description.exclusive && gpu < world_.gpu_count; ++gpu) {
    Fault held{FaultKind::no_device, gpu};
    held.cause = NoDevice::Cause::exclusive_mode;
    if ((world_.opened & only(gpu)) != 0) machine.inject(held);
  }
  std::shared_ptr<Driver> driver = machine.backend().driver();
  static_cast<SimDriver&>(*driver).world_.faults.share_strikes_of(world_.faults);
  return driver;
}

bool SimDriver::lost_power() {
  const Lock lock(world_.mutex);
  const std::vector<Fault>& faults = world_.faults.all();
  return std::any_of(faults.begin(), faults.end(), [this](const Fault& fault) {
    return fault.kind == FaultKind::power_cut && world_.faults.has_struck(fault);
  });
}

bool SimDriver::works_in_parallel() { return world_.description.schedule == sim::Schedule::timed; }

bool SimDriver::may_hang_or_crash() {
  const Lock lock(world_.mutex);
  const std::vector<Fault>& faults = world_.faults.all();
  return std::any_of(faults.begin(), faults.end(), [this](const Fault& fault) {
    return (fault.kind == FaultKind::peer_hang || fault.kind == FaultKind::nccl_sticky) &&
           fault.from_operation <= world_.statistics.operations;
  });
}

std::uint64_t SimDriver::largest_distinct_transfer() {
  const Lock lock(world_.mutex);
  std::uint64_t spared = 0;
  for (const Fault& fault : world_.faults.all()) spared = std::max(spared, fault.above_bytes);
  return std::max(spared, spared + 1);
}

}  // namespace dp::detail::simulation
