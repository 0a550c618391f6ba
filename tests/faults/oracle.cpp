#include "faults/oracle.hpp"

#include <algorithm>
#include <map>

namespace dp::test {

using sim::FaultKind;

Oracle::Oracle(const Scenario& scenario)
    : scenario_(scenario), options_(scenario.options), pending_(scenario.faults) {
  for (const Device device : scenario.ranks) gpus_.insert(device.ordinal());
  advance(0);
}

void Oracle::advance(std::uint64_t operations) {
  active_.clear();
  for (const sim::Fault& fault : pending_) {
    if (fault.from_operation <= operations) active_.push_back(fault);
  }
}

void Oracle::note_probes() {
  // A reprobe has a child try suspended links even where probes are off.
  probes_met_hangs_ = (options_.prove || constructed_) && on_some_link({FaultKind::peer_hang});
  constructed_ = true;
}

void Oracle::clear_faults() {
  pending_.clear();
  active_.clear();
}

bool Oracle::explains_no_device() const { return any({FaultKind::no_device}); }

bool Oracle::explains_out_of_memory(bool for_results) const {
  if (for_results) return any({FaultKind::oom});
  // Buckets shrink to 64 KiB, and scratch memory is at most eight of them.
  return std::any_of(active_.begin(), active_.end(), [](const sim::Fault& fault) {
    return fault.kind == FaultKind::oom && fault.above_bytes < 8 * (64 << 10);
  });
}

bool Oracle::explains_transfer_error(Requirement requirement) const {
  if (requirement == Requirement::nothing || scenario_.ranks.size() == 1) return false;
  return !may_use(Transport::staged) && !p2p_is_healthy() && !nccl_is_healthy(requirement, false);
}

bool Oracle::explains_unrecoverable(Requirement requirement) const {
  if (gpu_may_be_dead()) return true;
  if (requirement == Requirement::nothing || options_.max_busy_gpus == 1) return false;
  if (!on_some_link({FaultKind::peer_hang})) return false;
  const bool peers = may_use(Transport::p2p);
  // Wrong bytes make dp probe its links again, and so does a larger operation that goes unchecked.
  const bool probes =
      requirement == Requirement::probes || options_.verify_every != 1 ||
      any({FaultKind::peer_corrupt, FaultKind::nccl_corrupt, FaultKind::nccl_wrong_sum});
  if (probes && options_.prove && (peers || may_use(Transport::nccl))) return true;
  if (!peers || requirement == Requirement::probes) return false;
  // A link that passes its own probe and then hangs NCCL's looks like a fault of NCCL.
  if (probes_met_hangs_) return true;
  // Later, NCCL's hang can be aborted, and then the host must take over.
  return options_.transports.front() != Transport::nccl || !may_use(Transport::staged) ||
         !nccl_is_healthy(Requirement::star, true) || !nccl_is_healthy(requirement, true);
}

bool Oracle::explains(const Fallback& fallback) const {
  using Cause = Fallback::Cause;
  const bool out_of_slots = any({FaultKind::slots_taken}) || most_peer_slots() > 8;
  const bool link = fallback.devices.size() == 2;
  const int a = link ? fallback.devices[0].ordinal() : -1;
  const int b = link ? fallback.devices[1].ordinal() : -1;
  const bool stores_stray =
      std::any_of(scenario_.faults.begin(), scenario_.faults.end(), [](const sim::Fault& fault) {
        return fault.kind == FaultKind::peer_corrupt &&
               fault.corruption == sim::Corruption::wrong_page;
      });
  switch (fallback.cause) {
    case Cause::nccl_missing:
      return any({FaultKind::nccl_missing}) || scenario_.machine.nccl.version < 21400;
    case Cause::nccl_init:
      return any({FaultKind::nccl_init, FaultKind::nccl_init_hang});
    case Cause::nccl_error:
      return any({FaultKind::nccl_op, FaultKind::nccl_async, FaultKind::slots_taken,
                  FaultKind::device_lost, FaultKind::sticky}) ||
             on_some_link({FaultKind::peer_711, FaultKind::peer_205, FaultKind::peer_217});
    case Cause::nccl_timeout:
      return any({FaultKind::nccl_hang}) || on_some_link({FaultKind::peer_hang});
    case Cause::nccl_corrupt:
      return any({FaultKind::nccl_corrupt, FaultKind::nccl_wrong_sum}) ||
             on_some_link({FaultKind::peer_corrupt});
    case Cause::nccl_unsafe:
      return on_some_link({FaultKind::peer_corrupt, FaultKind::peer_hang}) &&
             !scenario_.machine.nccl.p2p_disabled;
    case Cause::peer_refused:
      return link &&
             (out_of_slots ||
              on_link({FaultKind::peer_711, FaultKind::peer_205, FaultKind::peer_217}, a, b));
    case Cause::peer_error:
      return link && on_link({FaultKind::peer_error}, a, b);
    case Cause::peer_corrupt:
      // A kernel's store that lands on another page may spoil what any other sender wrote there.
      return link && (on_link({FaultKind::peer_corrupt}, a, b) ||
                      (stores_stray && fallback.reason.rfind("stores between", 0) == 0));
    case Cause::scratch_shrunk:
      return any({FaultKind::oom});
    case Cause::staging_shrunk:
    case Cause::staging_pageable:
      return any({FaultKind::no_pinned}) || scenario_.machine.pinned_limit <= (1 << 20);
    case Cause::peer_unproved:
      return on_some_link({FaultKind::peer_hang}) ||
             (any({FaultKind::oom}) &&
              any({FaultKind::peer_corrupt, FaultKind::nccl_corrupt, FaultKind::nccl_wrong_sum}));
    case Cause::peer_hang:
      // The child cannot tell a GPU that dies during a link's probe from a link that kills it.
      return link && (on_link({FaultKind::peer_hang}, a, b) || gpu_may_be_dead());
    case Cause::retry:
      // A sum that is only slightly wrong is redone, and NCCL is kept.
      return nccl_may_corrupt();
  }
  return false;
}

bool Oracle::gpu_may_be_dead() const { return any({FaultKind::device_lost, FaultKind::sticky}); }

bool Oracle::nccl_may_corrupt() const {
  return std::any_of(active_.begin(), active_.end(),
                     [this](const sim::Fault& fault) { return escapes_probes(fault, scenario_); });
}

bool Oracle::may_use(Transport transport) const {
  const auto& order = options_.transports;
  const auto place = std::find(order.begin(), order.end(), transport);
  return place != order.end() && std::count(order.begin(), place, Transport::staged) == 0;
}

bool Oracle::avoided(int a, int b) const {
  return std::any_of(options_.avoid_links.begin(), options_.avoid_links.end(), [&](auto link) {
    return (link.first == a && link.second == b) || (link.first == b && link.second == a);
  });
}

bool Oracle::any(Kinds kinds) const {
  return std::any_of(active_.begin(), active_.end(), [&](const sim::Fault& fault) {
    return std::count(kinds.begin(), kinds.end(), fault.kind) != 0;
  });
}

bool Oracle::on_link(Kinds kinds, int a, int b) const {
  const auto is_end = [&](std::optional<int> gpu) { return !gpu || gpu == a || gpu == b; };
  return std::any_of(active_.begin(), active_.end(), [&](const sim::Fault& fault) {
    return std::count(kinds.begin(), kinds.end(), fault.kind) != 0 && is_end(fault.a) &&
           is_end(fault.b);
  });
}

bool Oracle::on_some_link(Kinds kinds) const {
  for (const int a : gpus_) {
    for (const int b : gpus_) {
      if (capable(a, b) && !avoided(a, b) && on_link(kinds, a, b)) return true;
    }
  }
  return false;
}

bool Oracle::capable(int a, int b) const { return scenario_.machine.topology.links[a][b].capable; }

int Oracle::most_peer_slots() const {
  const sim::Description& machine = scenario_.machine;
  int most = 0;
  for (const int a : gpus_) {
    int slots = 0;
    for (const int b : gpus_) {
      const bool free = machine.nvml && machine.topology.links[a][b].kind == LinkKind::nvswitch;
      slots += capable(a, b) && !free ? 1 : 0;
    }
    most = std::max(most, slots);
  }
  return most;
}

bool Oracle::nccl_is_healthy(Requirement requirement, bool despite_hangs) const {
  const sim::Nccl& nccl = scenario_.machine.nccl;
  const auto ranks = static_cast<int>(scenario_.ranks.size());
  if (!may_use(Transport::nccl) || nccl.version < 21400) return false;
  for (const int gpu : gpus_) {
    const int capability = scenario_.machine.topology.gpus[gpu].compute_capability;
    if (requirement == Requirement::float8 && (nccl.version < 22400 || capability < 90))
      return false;
  }
  if (static_cast<int>(gpus_.size()) < ranks && !nccl.shares_gpus) return false;
  if (options_.max_busy_gpus > 0 && options_.max_busy_gpus < ranks) return false;
  if (any({FaultKind::nccl_missing, FaultKind::nccl_init, FaultKind::nccl_init_hang,
           FaultKind::nccl_op, FaultKind::nccl_hang, FaultKind::nccl_async, FaultKind::nccl_corrupt,
           FaultKind::nccl_wrong_sum})) {
    return false;
  }
  if (nccl.p2p_disabled) return true;
  for (const auto& [a, b] : options_.avoid_links) {
    if (capable(a.ordinal(), b.ordinal())) return false;
  }
  if (!despite_hangs && on_some_link({FaultKind::peer_hang})) return false;
  if (on_some_link({FaultKind::peer_711, FaultKind::peer_205, FaultKind::peer_217,
                    FaultKind::peer_corrupt, FaultKind::slots_taken})) {
    return false;
  }
  return requirement != Requirement::star || ranks == 2 || most_peer_slots() <= options_.peer_cap;
}

bool Oracle::p2p_is_healthy() const {
  if (!may_use(Transport::p2p)) return false;
  if (gpus_.size() == 1) return true;
  if (options_.max_busy_gpus == 1) return false;
  // After wrong bytes the other links are trusted only once probed again, which takes memory.
  if (any({FaultKind::oom}) &&
      any({FaultKind::peer_corrupt, FaultKind::nccl_corrupt, FaultKind::nccl_wrong_sum}))
    return false;

  // Grows a tree of healthy links. The best tree under a cap is a hard problem, so where the cap
  // binds, one must exist with half the slots to spare, or else every link must be healthy.
  const int cap = options_.peer_cap;
  const int most = most_peer_slots() <= cap ? sim::max_gpus : cap / 2;
  const auto healthy = [this](int a, int b) {
    return capable(a, b) && !avoided(a, b) &&
           !on_link({FaultKind::peer_711, FaultKind::peer_205, FaultKind::peer_217,
                     FaultKind::peer_corrupt, FaultKind::peer_error, FaultKind::peer_hang,
                     FaultKind::slots_taken},
                    a, b);
  };
  bool all_healthy = true;
  std::map<int, int> degrees{{*gpus_.begin(), 0}};
  for (std::size_t round = 0; round < gpus_.size(); ++round) {
    for (const int a : gpus_) {
      for (const int b : gpus_) {
        all_healthy = all_healthy && (a == b || healthy(a, b));
        if (degrees.count(a) == 0 || degrees.count(b) != 0) continue;
        if (degrees[a] >= most || !healthy(a, b)) continue;
        ++degrees[a];
        degrees[b] = 1;
      }
    }
  }
  return degrees.size() == gpus_.size() || (all_healthy && cap >= 2);
}

}  // namespace dp::test
