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

void Oracle::note_proofs() {
  proofs_met_hangs_ = options_.prove && on_some_link({FaultKind::peer_hang});
}

void Oracle::heal() {
  pending_.clear();
  active_.clear();
}

bool Oracle::excuses_no_device() const { return any({FaultKind::no_device}); }

bool Oracle::excuses_out_of_memory(bool for_results) const {
  if (for_results) return any({FaultKind::oom});
  // Buckets shrink to 64 KiB, and scratch memory is at most eight of them.
  return std::any_of(active_.begin(), active_.end(), [](const sim::Fault& fault) {
    return fault.kind == FaultKind::oom && fault.above_bytes < 8 * (64 << 10);
  });
}

bool Oracle::excuses_transfer_error(Demand demand) const {
  if (demand == Demand::nothing || scenario_.ranks.size() == 1) return false;
  return !may_use(Transport::staged) && !p2p_is_sound() && !nccl_is_sound(demand, false);
}

bool Oracle::excuses_unrecoverable(Demand demand) const {
  if (gpu_may_be_dead()) return true;
  if (demand == Demand::nothing || options_.max_busy_gpus == 1) return false;
  if (!on_some_link({FaultKind::peer_hang})) return false;
  const bool peers = may_use(Transport::p2p);
  // Wrong bytes make dp prove its links again.
  const bool proofs =
      demand == Demand::proofs || any({FaultKind::peer_corrupt, FaultKind::nccl_corrupt});
  if (proofs && options_.prove && (peers || may_use(Transport::nccl))) return true;
  if (!peers || demand == Demand::proofs) return false;
  // A link that passes its own proof and then hangs NCCL's looks like a fault of NCCL.
  if (proofs_met_hangs_) return true;
  const bool may_fold_to_one = demand == Demand::fold_to_one || demand == Demand::float8;
  if (may_fold_to_one && options_.verify_every != 0) return true;
  // Later, NCCL's hang can be aborted, and then the host must take over.
  return options_.transports.front() != Transport::nccl || !may_use(Transport::staged) ||
         !nccl_is_sound(Demand::star, true) || !nccl_is_sound(demand, true);
}

bool Oracle::excuses(const Fallback& fallback) const {
  using Cause = Fallback::Cause;
  const bool crowded = any({FaultKind::slots_taken}) || widest() > 8;
  const bool link = fallback.devices.size() == 2;
  const int a = link ? fallback.devices[0].ordinal() : -1;
  const int b = link ? fallback.devices[1].ordinal() : -1;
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
      return any({FaultKind::nccl_corrupt}) || on_some_link({FaultKind::peer_corrupt});
    case Cause::nccl_unsafe:
      return on_some_link({FaultKind::peer_corrupt}) && !scenario_.machine.nccl.p2p_disabled;
    case Cause::peer_refused:
      return link &&
             (crowded ||
              on_link({FaultKind::peer_711, FaultKind::peer_205, FaultKind::peer_217}, a, b));
    case Cause::peer_error:
      return link && on_link({FaultKind::peer_error}, a, b);
    case Cause::peer_corrupt:
      return link && on_link({FaultKind::peer_corrupt}, a, b);
    case Cause::scratch_shrunk:
      return any({FaultKind::oom});
    case Cause::staging_shrunk:
    case Cause::staging_pageable:
      return any({FaultKind::no_pinned}) || scenario_.machine.pinned_limit <= (1 << 20);
    case Cause::peer_unproved:
      return any({FaultKind::oom}) && any({FaultKind::peer_corrupt, FaultKind::nccl_corrupt});
    case Cause::retry:
    case Cause::peer_hang:  // It comes from a child process, which no scenario has.
      break;
  }
  return false;
}

bool Oracle::gpu_may_be_dead() const { return any({FaultKind::device_lost, FaultKind::sticky}); }

bool Oracle::nccl_may_lie() const {
  return std::any_of(active_.begin(), active_.end(),
                     [this](const sim::Fault& fault) { return escapes_proofs(fault, scenario_); });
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

int Oracle::widest() const {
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

bool Oracle::nccl_is_sound(Demand demand, bool despite_hangs) const {
  const sim::Nccl& nccl = scenario_.machine.nccl;
  const auto ranks = static_cast<int>(scenario_.ranks.size());
  if (!may_use(Transport::nccl) || nccl.version < 21400) return false;
  for (const int gpu : gpus_) {
    const int capability = scenario_.machine.topology.gpus[gpu].compute_capability;
    if (demand == Demand::float8 && (nccl.version < 22400 || capability < 90)) return false;
  }
  if (static_cast<int>(gpus_.size()) < ranks && !nccl.shares_gpus) return false;
  if (options_.max_busy_gpus > 0 && options_.max_busy_gpus < ranks) return false;
  if (any({FaultKind::nccl_missing, FaultKind::nccl_init, FaultKind::nccl_init_hang,
           FaultKind::nccl_op, FaultKind::nccl_hang, FaultKind::nccl_async,
           FaultKind::nccl_corrupt})) {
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
  return demand != Demand::star || ranks == 2 || widest() <= options_.peer_cap;
}

bool Oracle::p2p_is_sound() const {
  if (!may_use(Transport::p2p)) return false;
  if (gpus_.size() == 1) return true;
  if (options_.max_busy_gpus == 1) return false;
  // After wrong bytes the other links are trusted only once proved again, which takes memory.
  if (any({FaultKind::oom}) && any({FaultKind::peer_corrupt, FaultKind::nccl_corrupt}))
    return false;

  // Grows a tree of sound links. The best tree under a cap is a hard problem, so where the cap
  // binds, one must exist with half the slots to spare, or else every link must be sound.
  const int cap = options_.peer_cap;
  const int most = widest() <= cap ? sim::max_gpus : cap / 2;
  const auto sound = [this](int a, int b) {
    return capable(a, b) && !avoided(a, b) &&
           !on_link({FaultKind::peer_711, FaultKind::peer_205, FaultKind::peer_217,
                     FaultKind::peer_corrupt, FaultKind::peer_error, FaultKind::slots_taken},
                    a, b);
  };
  bool all_sound = true;
  std::map<int, int> degrees{{*gpus_.begin(), 0}};
  for (std::size_t round = 0; round < gpus_.size(); ++round) {
    for (const int a : gpus_) {
      for (const int b : gpus_) {
        all_sound = all_sound && (a == b || sound(a, b));
        if (degrees.count(a) == 0 || degrees.count(b) != 0) continue;
        if (degrees[a] >= most || !sound(a, b)) continue;
        ++degrees[a];
        degrees[b] = 1;
      }
    }
  }
  return degrees.size() == gpus_.size() || (all_sound && cap >= 2);
}

}  // namespace dp::test
