#include "faults/scenario.hpp"

#include <algorithm>
#include <sstream>

namespace dp::test {
namespace {

using sim::FaultKind;

Link draw_link(Dice& dice) {
  if (dice.percent(25)) return {LinkKind::nvlink, dice.between(1, 4), true};
  return {dice.pick({LinkKind::pix, LinkKind::pxb, LinkKind::phb, LinkKind::node}), 0, true};
}

sim::Description draw_topology(Dice& dice, int most_gpus) {
  if (most_gpus == 16 && dice.percent(30)) return sim::preset(dice.pick(sim::preset_names()));
  const int gpus = dice.percent(3) ? 1 : dice.between(2, most_gpus);
  if (dice.percent(8)) return sim::uniform(gpus, {LinkKind::nvswitch, 12, true});
  if (dice.percent(35)) return sim::uniform(gpus, draw_link(dice));

  sim::Description machine = sim::uniform(gpus, {LinkKind::sys, 0, false});
  machine.name = "irregular";
  const int islands = dice.pick({1, 1, 2, 3});
  const int density = dice.pick({30, 60, 100});
  std::vector<int> island;
  for (int a = 0; a < gpus; ++a) {
    island.push_back(dice.below(islands));
    for (int b = 0; b < a; ++b) {
      if (island[a] == island[b] && dice.percent(density)) machine.connect(a, b, draw_link(dice));
    }
  }
  return machine;
}

void draw_habits(Dice& dice, sim::Description& machine) {
  machine.schedule = dice.percent(80) ? sim::Schedule::random : sim::Schedule::timed;
  machine.nvml = dice.percent(90);
  machine.nccl = {dice.percent(6) ? dice.pick({21200, 22304}) : 22809, dice.percent(50),
                  dice.percent(12)};
  machine.quirks = {dice.pick({101, 217}), dice.percent(50), dice.percent(50), dice.percent(50),
                    dice.percent(50)};
  if (dice.percent(10)) machine.pinned_limit = dice.pick({0, 4 << 10, 64 << 10, 128 << 10});
  if (dice.percent(50)) {
    for (Gpu& gpu : machine.topology.gpus) gpu.compute_capability = dice.percent(95) ? 90 : 89;
  }
}

DeviceList draw_ranks(Dice& dice, int gpus) {
  DeviceList ranks;
  for (int gpu = 0; gpu < gpus; ++gpu) ranks.emplace_back(gpu);
  if (dice.percent(35)) {
    for (int i = 1; i < gpus; ++i) std::swap(ranks[i], ranks[dice.below(i + 1)]);
    if (dice.percent(40)) ranks.erase(ranks.begin() + dice.between(1, gpus), ranks.end());
  }
  for (int more = dice.percent(15) ? dice.between(1, 3) : 0; more > 0; --more) {
    const Device again = dice.pick(ranks);
    ranks.insert(ranks.begin() + dice.below(ranks.size() + 1), again);
  }
  return ranks;
}

std::vector<Transport> draw_transports(Dice& dice) {
  if (dice.percent(35)) return {Transport::nccl, Transport::p2p, Transport::staged};
  if (dice.percent(40)) return {Transport::p2p, Transport::staged};
  std::vector<Transport> left(all_transports.begin(), all_transports.end());
  std::vector<Transport> order;
  for (int count = dice.between(1, 3); count > 0; --count) {
    const auto next = left.begin() + dice.below(left.size());
    order.push_back(*next);
    left.erase(next);
  }
  return order;
}

Options draw_options(Dice& dice, const DeviceList& ranks, bool large) {
  Options options;
  options.transports = draw_transports(dice);
  options.bucket_bytes = large ? dice.pick({16 << 10, 256 << 10, 512 << 10})
                               : dice.pick({256, 300, 512, 1024, 2000, 4096, 16384});
  options.staging_bytes = large ? 1 << 20 : dice.pick({64 << 10, 100000, 1 << 20});
  options.prove = dice.percent(80);
  options.verify_every = dice.pick({0, 0, 0, 1, 2, 3});
  options.peer_cap = dice.percent(20) ? dice.between(0, 7) : 8;
  options.max_busy_gpus = dice.percent(15) ? dice.between(1, 4) : 0;
  options.avoid_links.clear();
  for (int count = dice.percent(12) ? dice.between(1, 3) : 0; count > 0; --count) {
    const Device a = dice.pick(ranks);
    const Device b = dice.pick(ranks);
    if (a != b) options.avoid_links.emplace_back(a, b);
  }
  return options;
}

FaultKind draw_fault_kind(Dice& dice, bool large) {
  if (large && dice.percent(50))
    return dice.pick({FaultKind::oom, FaultKind::oom, FaultKind::no_pinned});
  // These end a run early, so they are rarer.
  if (dice.percent(6)) {
    return dice.pick({FaultKind::device_lost, FaultKind::sticky, FaultKind::no_device});
  }
  return dice.pick({FaultKind::nccl_missing, FaultKind::nccl_init,    FaultKind::nccl_init_hang,
                    FaultKind::nccl_op,      FaultKind::nccl_op,      FaultKind::nccl_hang,
                    FaultKind::nccl_hang,    FaultKind::nccl_async,   FaultKind::nccl_corrupt,
                    FaultKind::peer_711,     FaultKind::peer_205,     FaultKind::peer_217,
                    FaultKind::peer_corrupt, FaultKind::peer_corrupt, FaultKind::peer_corrupt,
                    FaultKind::peer_hang,    FaultKind::peer_slow,    FaultKind::peer_error,
                    FaultKind::peer_error,   FaultKind::slots_taken,  FaultKind::no_pinned,
                    FaultKind::oom});
}

sim::Fault draw_fault(Dice& dice, const Scenario& scenario, bool large) {
  sim::Fault fault;
  fault.kind = draw_fault_kind(dice, large);
  const bool of_links = fault.kind >= FaultKind::peer_711 && fault.kind <= FaultKind::peer_error;
  const bool of_memory = fault.kind == FaultKind::oom || fault.kind == FaultKind::no_pinned;
  const bool of_start = fault.kind <= FaultKind::nccl_init_hang ||
                        (of_links && fault.kind <= FaultKind::peer_217) ||
                        fault.kind == FaultKind::slots_taken;
  if (fault.kind == FaultKind::no_device) {
    fault.cause = dice.pick({NoDevice::Cause::no_driver, NoDevice::Cause::mask_empty,
                             NoDevice::Cause::forked, NoDevice::Cause::exclusive_mode});
    return fault;
  }
  if (dice.percent(75)) fault.a = dice.pick(scenario.ranks).ordinal();
  if (const int b = dice.pick(scenario.ranks).ordinal(); of_links && fault.a && fault.a != b) {
    if (dice.percent(80)) fault.b = b;
    fault.one_way = dice.percent(25);
  }
  if (dice.percent(of_start ? 10 : 65)) fault.from_operation = dice.between(1, scenario.operations);
  if (dice.percent(40)) fault.after_calls = dice.between(1, dice.pick({3, 10, 60}));
  fault.corruption = dice.pick({sim::Corruption::junk, sim::Corruption::zeros,
                                sim::Corruption::nothing_written, sim::Corruption::one_bit});
  fault.slots = dice.between(4, 8);
  if (of_memory) {
    if (large) fault.after_calls = 0;
    fault.above_bytes = large ? dice.pick({256 << 10, 512 << 10}) : dice.pick({0, 0, 4096, 16384});
  } else if (!of_start && dice.percent(20)) {
    fault.above_bytes = scenario.options.bucket_bytes / 2;
  }
  return fault;
}

}  // namespace

Scenario draw_scenario(Dice& dice, std::uint64_t seed) {
  // Routes change and buffers shrink only at some hundreds of KiB, so a few seeds go that far.
  const bool large = dice.percent(6);
  Scenario scenario;
  scenario.machine =
      draw_topology(dice, large ? dice.pick({3, 4, 6, 10}) : dice.pick({3, 4, 4, 4, 6, 8, 16}));
  scenario.machine.seed = seed;
  draw_habits(dice, scenario.machine);
  const Topology& topology = scenario.machine.topology;
  scenario.ranks = draw_ranks(dice, static_cast<int>(topology.gpus.size()));
  scenario.options = draw_options(dice, scenario.ranks, large);
  scenario.operations = large ? 2 : dice.between(2, 4);
  scenario.elements = large ? 160000 : scenario.ranks.size() > 6 ? 500 : 2000;

  const Device a = dice.pick(scenario.ranks);
  const Device b = dice.pick(scenario.ranks);
  if (dice.percent(15) && topology.links[a.ordinal()][b.ordinal()].capable) {
    scenario.callers_link = {a, b};
  }
  for (int count = dice.pick({0, 1, 1, 2, 2, 3, 4}); count > 0; --count) {
    scenario.faults.push_back(draw_fault(dice, scenario, large));
  }
  // Only verification promises to catch what the proofs cannot.
  for (const sim::Fault& fault : scenario.faults) {
    if (escapes_proofs(fault, scenario)) scenario.options.verify_every = 1;
  }
  return scenario;
}

bool escapes_proofs(const sim::Fault& fault, const Scenario& scenario) {
  if (fault.kind != FaultKind::peer_corrupt && fault.kind != FaultKind::nccl_corrupt) return false;
  // Short of memory, a proof sends less.
  const bool small_proofs =
      std::any_of(scenario.faults.begin(), scenario.faults.end(),
                  [](const sim::Fault& other) { return other.kind == FaultKind::oom; });
  return !scenario.options.prove || fault.from_operation > 0 || fault.after_calls > 0 ||
         (fault.above_bytes > 0 && small_proofs);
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
        << fault.after_calls << " calls, above " << fault.above_bytes << " bytes";
  }
  return out.str();
}

}  // namespace dp::test
