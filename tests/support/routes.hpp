#pragma once

#include <set>
#include <vector>

#include "dp/report.hpp"
#include "support/rig.hpp"

namespace dp::test {

/// What should carry bytes between a rig's ranks, worked out from the machine without asking dp.
struct Routes {
  /// `star` is for operations that connect one rank to each other one. Of `links`, from a report,
  /// only the NVSwitch ones matter: they take no peer slot, which CUDA alone does not tell.
  Routes(const Rig& rig, const std::vector<Transport>& transports, bool star = false,
         const std::vector<LinkReport>& links = {});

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
