#include "faults/scenario.hpp"

#include <algorithm>
#include <sstream>

namespace dp::test {
namespace {

using sim::FaultKind;

Link draw_link(Random& rng) {
  if (rng.percent(25)) return {LinkKind::nvlink, rng.between(1, 4), true};
  return {rng.pick({LinkKind::pix, LinkKind::pxb, LinkKind::phb, LinkKind::node}), 0, true};
}

sim::Description draw_topology(Random& rng, int most_gpus) {
  if (most_gpus == 16 && rng.percent(30)) return sim::preset(rng.pick(sim::preset_names()));
  const int gpus = rng.percent(3) ? 1 : rng.between(2, most_gpus);
  if (rng.percent(8)) return sim::uniform(gpus, {LinkKind::nvswitch, 12, true});
  if (rng.percent(35)) return sim::uniform(gpus, draw_link(rng));

  sim::Description machine = sim::uniform(gpus, {LinkKind::sys, 0, false});
  machine.name = "irregular";
  const int islands = rng.pick({1, 1, 2, 3});
  const int density = rng.pick({30, 60, 100});
  std::vector<int> island;
  for (int a = 0; a < gpus; ++a) {
    island.push_back(rng.below(islands));
    for (int b = 0; b < a; ++b) {
      if (island[a] == island[b] && rng.percent(density)) machine.connect(a, b, draw_link(rng));
    }
  }
  return machine;
}

void draw_habits(Random& rng, sim::Description& machine) {
  machine.schedule = rng.percent(80) ? sim::Schedule::random : sim::Schedule::timed;
  machine.nvml = rng.percent(90);
  machine.nccl = {rng.percent(6) ? rng.pick({21200, 22304}) : 22809, rng.percent(50),
                  rng.percent(12)};
  machine.quirks = {rng.pick({101, 217}), rng.percent(50), rng.percent(50), rng.percent(50),
                    rng.percent(50)};
  if (rng.percent(10)) machine.pinned_limit = rng.pick({0, 4 << 10, 64 << 10, 128 << 10});
  if (rng.percent(50)) {
    for (Gpu& gpu : machine.topology.gpus) gpu.compute_capability = rng.percent(95) ? 90 : 89;
  }
}

DeviceList draw_ranks(Random& rng, int gpus) {
  DeviceList ranks;
  for (int gpu = 0; gpu < gpus; ++gpu) ranks.emplace_back(gpu);
  if (rng.percent(35)) {
    for (int i = 1; i < gpus; ++i) std::swap(ranks[i], ranks[rng.below(i + 1)]);
    if (rng.percent(40)) ranks.erase(ranks.begin() + rng.between(1, gpus), ranks.end());
  }
  for (int more = rng.percent(15) ? rng.between(1, 3) : 0; more > 0; --more) {
    const Device again = rng.pick(ranks);
    ranks.insert(ranks.begin() + rng.below(ranks.size() + 1), again);
  }
  return ranks;
}

std::vector<Transport> draw_transports(Random& rng) {
  if (rng.percent(35)) return {Transport::nccl, Transport::p2p, Transport::staged};
  if (rng.percent(40)) return {Transport::p2p, Transport::staged};
  std::vector<Transport> left(all_transports.begin(), all_transports.end());
  std::vector<Transport> order;
  for (int count = rng.between(1, 3); count > 0; --count) {
    const auto next = left.begin() + rng.below(left.size());
    order.push_back(*next);
    left.erase(next);
  }
  return order;
}

Options draw_options(Random& rng, const DeviceList& ranks, bool large) {
  Options options;
  options.transports = draw_transports(rng);
  options.measure_budget = Duration::zero();  // The oracle goes by the fixed order.
  options.bucket_bytes = large ? rng.pick({16 << 10, 256 << 10, 512 << 10})
                               : rng.pick({256, 300, 512, 1024, 2000, 4096, 16384});
  options.staging_bytes = large ? 1 << 20 : rng.pick({64 << 10, 100000, 1 << 20});
  options.prove = rng.percent(80);
  options.verify_every = rng.pick({0, 0, 1, 1, 2, 3});
  options.peer_cap = rng.percent(20) ? rng.between(0, 7) : 8;
  options.max_busy_gpus = rng.percent(15) ? rng.between(1, 4) : 0;
  options.avoid_links.clear();
  for (int count = rng.percent(12) ? rng.between(1, 3) : 0; count > 0; --count) {
    const Device a = rng.pick(ranks);
    const Device b = rng.pick(ranks);
    if (a != b) options.avoid_links.emplace_back(a, b);
  }
  return options;
}

FaultKind draw_fault_kind(Random& rng, bool large) {
  if (large && rng.percent(50))
    return rng.pick({FaultKind::oom, FaultKind::oom, FaultKind::no_pinned});
  // These end a run early, so they are rarer.
  if (rng.percent(6)) {
    return rng.pick({FaultKind::device_lost, FaultKind::sticky, FaultKind::no_device});
  }
  return rng.pick({FaultKind::nccl_missing, FaultKind::nccl_init,     FaultKind::nccl_init_hang,
                   FaultKind::nccl_op,      FaultKind::nccl_op,       FaultKind::nccl_hang,
                   FaultKind::nccl_hang,    FaultKind::nccl_async,    FaultKind::nccl_corrupt,
                   FaultKind::peer_711,     FaultKind::peer_205,      FaultKind::peer_217,
                   FaultKind::peer_corrupt, FaultKind::peer_corrupt,  FaultKind::peer_corrupt,
                   FaultKind::peer_hang,    FaultKind::peer_slow,     FaultKind::peer_error,
                   FaultKind::peer_error,   FaultKind::slots_taken,   FaultKind::no_pinned,
                   FaultKind::oom,          FaultKind::nccl_wrong_sum});
}

sim::Corruption draw_corruption(Random& rng) {
  using sim::Corruption;
  return rng.pick({Corruption::junk, Corruption::zeros, Corruption::nothing_written,
                   Corruption::one_bit, Corruption::wrong_page});
}

sim::Fault draw_fault(Random& rng, const Scenario& scenario, bool large) {
  sim::Fault fault;
  fault.kind = draw_fault_kind(rng, large);
  const bool of_links = fault.kind >= FaultKind::peer_711 && fault.kind <= FaultKind::peer_error;
  const bool of_memory = fault.kind == FaultKind::oom || fault.kind == FaultKind::no_pinned;
  const bool of_start = fault.kind <= FaultKind::nccl_init_hang ||
                        (of_links && fault.kind <= FaultKind::peer_217) ||
                        fault.kind == FaultKind::slots_taken;
  if (fault.kind == FaultKind::no_device) {
    fault.cause = rng.pick({NoDevice::Cause::no_driver, NoDevice::Cause::mask_empty,
                            NoDevice::Cause::forked, NoDevice::Cause::exclusive_mode});
    return fault;
  }
  if (rng.percent(75)) fault.a = rng.pick(scenario.ranks).ordinal();
  if (const int b = rng.pick(scenario.ranks).ordinal(); of_links && fault.a && fault.a != b) {
    if (rng.percent(80)) fault.b = b;
    fault.one_way = rng.percent(25);
  }
  if (rng.percent(of_start ? 10 : 65)) fault.from_operation = rng.between(1, scenario.operations);
  if (rng.percent(40)) fault.after_calls = rng.between(1, rng.pick({3, 10, 60}));
  fault.corruption = draw_corruption(rng);
  fault.slots = rng.between(4, 8);
  if (of_memory) {
    if (large) fault.after_calls = 0;
    fault.above_bytes = large ? rng.pick({256 << 10, 512 << 10}) : rng.pick({0, 0, 4096, 16384});
  } else if (!of_start && rng.percent(20)) {
    fault.above_bytes = scenario.options.bucket_bytes / 2;
  }
  return fault;
}

}  // namespace

Scenario draw_scenario(Random& rng, std::uint64_t seed) {
  // Routes change and buffers shrink only at some hundreds of KiB, so a few seeds go that far.
  const bool large = rng.percent(6);
  Scenario scenario;
  scenario.machine =
      draw_topology(rng, large ? rng.pick({3, 4, 6, 10}) : rng.pick({3, 4, 4, 4, 6, 8, 16}));
  scenario.machine.seed = seed;
  draw_habits(rng, scenario.machine);
  const Topology& topology = scenario.machine.topology;
  scenario.ranks = draw_ranks(rng, static_cast<int>(topology.gpus.size()));
  scenario.options = draw_options(rng, scenario.ranks, large);
  if (!large && rng.percent(12)) {
    // Enough for a Communicator's kernels to take the reductions.
    scenario.options.bucket_bytes = 4 << 20;
    scenario.options.staging_bytes = 8 << 20;
  }
  scenario.operations = large ? 2 : rng.between(2, 4);
  scenario.elements = large ? 160000 : scenario.ranks.size() > 6 ? 500 : 2000;

  const Device a = rng.pick(scenario.ranks);
  const Device b = rng.pick(scenario.ranks);
  if (rng.percent(15) && topology.links[a.ordinal()][b.ordinal()].capable) {
    scenario.callers_link = {a, b};
  }
  for (int count = rng.pick({0, 1, 1, 2, 2, 3, 4}); count > 0; --count) {
    scenario.faults.push_back(draw_fault(rng, scenario, large));
  }
  // Only verification promises to catch what the probes cannot.
  for (const sim::Fault& fault : scenario.faults) {
    if (escapes_probes(fault, scenario)) scenario.options.verify_every = 1;
  }
  return scenario;
}

Scenario draw_corruption_scenario(Random& rng, std::uint64_t seed) {
  // Only a few seeds pass the probes' 1 MiB, because those take long.
  const bool large = rng.percent(3);
  Scenario scenario;
  scenario.machine = draw_topology(rng, large ? 4 : rng.pick({2, 3, 4, 4, 4, 6}));
  scenario.machine.seed = seed;
  draw_habits(rng, scenario.machine);
  scenario.ranks = draw_ranks(rng, static_cast<int>(scenario.machine.topology.gpus.size()));
  scenario.operations = large ? 2 : rng.between(3, 6);
  scenario.elements = large ? 900000 : rng.pick({2000, 2000, 20000});
  for (int count = rng.pick({1, 1, 2}); count > 0; --count) {
    sim::Fault& fault = scenario.faults.emplace_back();
    fault.kind = rng.pick({FaultKind::peer_corrupt, FaultKind::peer_corrupt,
                           FaultKind::nccl_corrupt, FaultKind::nccl_wrong_sum});
    if (rng.percent(50)) fault.a = rng.pick(scenario.ranks).ordinal();
    fault.one_way = fault.a && rng.percent(25);
    fault.corruption = draw_corruption(rng);
    if (large) {
      fault.above_bytes = 1 << 20;
      continue;
    }
    fault.from_operation = rng.between(1, 3);
    if (rng.percent(40)) fault.after_calls = fault.calls_between = rng.between(1, 8);
    if (rng.percent(25)) fault.above_bytes = scenario.elements;
  }
  // With NCCL out of the way, dp's own routes meet the corruption first.
  if (rng.percent(35)) scenario.faults.push_back({FaultKind::nccl_missing});
  // This leaves no room for dp's kernels, so small reductions go as those too large for them do.
  if (rng.percent(50)) scenario.options.staging_bytes = 512 << 10;
  return scenario;
}

Scenario draw_communicator_scenario(Random& rng, std::uint64_t seed) {
  // NCCL's calls take a second channel only above 32 KiB, so a few seeds go that far.
  const bool large = rng.percent(3);
  Scenario scenario;
  scenario.machine = draw_topology(rng, large ? 3 : rng.pick({2, 3, 3, 4, 4, 4, 5, 8}));
  scenario.machine.seed = seed;
  scenario.machine.schedule = rng.percent(90) ? sim::Schedule::random : sim::Schedule::timed;
  scenario.machine.nccl = {rng.percent(5) ? 22304 : 22809, rng.percent(50), rng.percent(12)};
  scenario.ranks = draw_ranks(rng, static_cast<int>(scenario.machine.topology.gpus.size()));
  scenario.options.bucket_bytes = large ? 80 << 10 : rng.pick({4096, 4096, 4096, 5000, 8192});
  scenario.options.staging_bytes =
      rng.pick({64 << 10, 64 << 10, 100000, large ? 4 << 20 : 256 << 10});
  if (rng.percent(10)) scenario.options.transports = {Transport::staged};
  scenario.options.copy_engines = rng.percent(70);
  const int ranks = static_cast<int>(scenario.ranks.size());
  scenario.operations = large || ranks > 4 ? rng.between(3, 8) : rng.between(8, 24);
  for (int count = rng.pick({0, 1, 1, 1, 2, 2, 3}); count > 0; --count) {
    sim::Fault& fault = scenario.faults.emplace_back();
    const bool of_links = rng.percent(55);
    fault.kind =
        of_links
            ? rng.pick({FaultKind::peer_corrupt, FaultKind::peer_corrupt, FaultKind::peer_hang})
            : rng.pick({FaultKind::nccl_op, FaultKind::nccl_hang, FaultKind::nccl_async,
                        FaultKind::nccl_corrupt, FaultKind::nccl_wrong_sum});
    if (rng.percent(6)) {
      fault.kind = rng.pick({FaultKind::nccl_missing, FaultKind::nccl_init,
                             FaultKind::nccl_init_hang, FaultKind::peer_slow});
      continue;
    }
    if (rng.percent(60)) fault.a = rng.pick(scenario.ranks).ordinal();
    if (const int b = rng.pick(scenario.ranks).ordinal(); of_links && fault.a && fault.a != b) {
      if (rng.percent(70)) fault.b = b;
      fault.one_way = rng.percent(30);
    }
    fault.corruption = draw_corruption(rng);
    // A link's calls are batches of stores, of which there are many more than NCCL has calls.
    const int calls = of_links ? rng.pick({10, 60, 300}) : 4;
    if (rng.percent(70)) fault.after_calls = rng.below(calls);
    if (rng.percent(40)) fault.calls_between = rng.between(1, calls);
    if (rng.percent(15)) fault.from_operation = rng.between(1, ranks * scenario.operations);
    // This spares the signals, so that a checksum is what finds the damage.
    if (of_links && rng.percent(50)) fault.above_bytes = rng.pick({96, 96, 256});
  }
  return scenario;
}

bool escapes_probes(const sim::Fault& fault, const Scenario& scenario) {
  if (fault.kind == FaultKind::nccl_wrong_sum) return true;
  if (fault.kind != FaultKind::peer_corrupt && fault.kind != FaultKind::nccl_corrupt) return false;
  // Short of memory, a probe sends less.
  const bool small_probes =
      std::any_of(scenario.faults.begin(), scenario.faults.end(),
                  [](const sim::Fault& other) { return other.kind == FaultKind::oom; });
  return !scenario.options.prove || fault.from_operation > 0 || fault.after_calls > 0 ||
         fault.above_bytes >= (small_probes ? 1 : 1 << 20);
}

std::string to_string(const Scenario& scenario) {
  const sim::Description& machine = scenario.machine;
  const Options& options = scenario.options;
  std::ostringstream out;
  out << machine.name << (machine.nvml ? "" : " without NVML") << ", capable links:";
  for (std::size_t a = 0; a < machine.topology.gpus.size(); ++a) {
    for (std::size_t b = a + 1; b < machine.topology.gpus.size(); ++b) {
      if (machine.topology.links[a][b].capable) out << ' ' << a << '-' << b;
    }
  }
  out << "\nNCCL " << machine.nccl.version << (machine.nccl.shares_gpus ? ", shares GPUs" : "")
      << (machine.nccl.p2p_disabled ? ", no P2P" : "") << "\nranks:";
  for (const Device device : scenario.ranks) out << ' ' << device.ordinal();
  out << "\ntransports:";
  for (const Transport transport : options.transports) out << ' ' << to_string(transport);
  out << ", bucket " << options.bucket_bytes << ", staging " << options.staging_bytes << ", prove "
      << options.prove << ", verify " << options.verify_every << ", peer cap " << options.peer_cap
      << ", busy cap " << options.max_busy_gpus;
  for (const auto& [a, b] : options.avoid_links) {
    out << ", avoid " << a.ordinal() << '-' << b.ordinal();
  }
  for (const sim::Fault& fault : scenario.faults) {
    out << "\nfault " << to_string(fault) << (fault.one_way ? " one way" : "") << " after "
        << fault.after_calls << " calls, then sparing " << fault.calls_between << ", corruption "
        << static_cast<int>(fault.corruption) << ", above " << fault.above_bytes << " bytes";
  }
  return out.str();
}

}  // namespace dp::test
