#pragma once

#include <algorithm>
#include <cstdlib>
#include <string>

#include "dp/options.hpp"

// What the settings alone say about the transports that a group may open.

namespace dp::detail {

/// Staging always has a way, so nothing after it in the order is ever used.
inline bool is_allowed(const Options& options, Transport transport) {
  for (const Transport listed : options.transports) {
    if (listed == transport) return true;
    if (listed == Transport::staged) break;
  }
  return false;
}

inline std::string why_not_allowed(const Options& options, Transport transport) {
  const auto& order = options.transports;
  return std::count(order.begin(), order.end(), transport) == 0 ? "not among the allowed transports"
                                                                : "staged comes before it";
}

/// Whether the user chose the transports, as opposed to leaving the default order alone.
inline bool has_chosen_order(const Options& options) {
  const auto& order = options.transports;
  return options.fixed_order ||
         !std::equal(order.begin(), order.end(), all_transports.begin(), all_transports.end());
}

/// Set where NCCL_P2P_DISABLE comes from dp run, which has found the bad links, and not from the
/// user.
inline constexpr const char* run_disabled_p2p_variable = "DP_RUN_DISABLED_NCCL_P2P";

/// Why no peer link is to be opened; empty if they are.
inline std::string why_links_unused(const Options& options, bool nccl_p2p_disabled) {
  if (!is_allowed(options, Transport::p2p) && !is_allowed(options, Transport::nccl)) {
    return "only staging is in use";
  }
  if (options.max_busy_gpus == 1) return "a peer copy would keep two GPUs busy";
  // People set that variable because peer copies hang or corrupt data on their machine.
  const bool wanted =
      has_chosen_order(options) || std::getenv(run_disabled_p2p_variable) != nullptr;
  if (nccl_p2p_disabled && !(wanted && is_allowed(options, Transport::p2p))) {
    return "NCCL's own P2P is turned off (NCCL_P2P_DISABLE), and DP_TRANSPORTS does not ask for "
           "p2p";
  }
  return "";
}

/// Why NCCL has no place among so many ranks, through no fault of its own; empty if it has.
inline std::string why_nccl_unneeded(const Options& options, int ranks) {
  if (!is_allowed(options, Transport::nccl)) return why_not_allowed(options, Transport::nccl);
  if (ranks == 1) return "there is one rank";
  if (options.max_busy_gpus > 0 && options.max_busy_gpus < ranks) {
    return "it would keep more GPUs busy than max_busy_gpus allows";
  }
  return "";
}

}  // namespace dp::detail
