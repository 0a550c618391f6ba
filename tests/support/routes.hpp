#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "dp/report.hpp"
#include "support/rig.hpp"

namespace dp::test {

/// What NCCL must be able to do for an operation.
enum class Need : std::uint8_t {
  ring,
  star,          ///< Connect one rank to each other one, which it may lack the peer slots for.
  float8,        ///< Reduce 8-bit floats.
  checked_fold,  ///< Let a reduction to one rank be verified. It cannot, so it is the last resort.
};

/// What should carry bytes between a rig's ranks, worked out from the machine without asking dp.
struct Routes {
  /// The report matters only for what CUDA alone does not tell: NVSwitch links, which take no peer
  /// slot, and NCCL's version.
  Routes(const Rig& rig, const std::vector<Transport>& transports, Need need = Need::ring,
         const Report& report = {});

  bool joined = false;  ///< The transports can reach every rank.
  bool nccl = false;    ///< It carries everything.
  bool p2p = false;     ///< It carries what stays within an island.
  bool staged = false;  ///< It carries the rest, and there is a rest.
  bool relays = false;  ///< Some ranks of one island may have no open link.
  /// Every rank has a neighbour within its island, so P2P has work in any operation.
  bool no_lone_rank = false;
  /// What construction should report.
  std::set<Fallback::Cause> fallbacks;
};

}  // namespace dp::test
