#pragma once

#include <array>
#include <string>

#include "dp/detail/execution/allowed_transports.hpp"
#include "dp/detail/links/avoid_links.hpp"
#include "dp/detail/processes/all_ranks.hpp"

namespace dp::detail {

using Setting = FixedText<400>;

/// `all` has every rank's settings, and `number_of` gives the number that errors call it by.
template <class Settings, class NumberOf>
void require_same_settings(const std::vector<Settings>& all, NumberOf number_of) {
  for (int rank = 1; rank < static_cast<int>(all.size()); ++rank) {
    for (std::size_t i = 0; i < all[0].size(); ++i) {
      if (all[rank].at(i).str() == all[0].at(i).str()) continue;
      throw Mismatch(communicator_call, number_of(rank),
                     "has " + all[rank].at(i).str() + ", and rank " + std::to_string(number_of(0)) +
                         " has " + all[0].at(i).str() +
                         ". Give all ranks the same, by variable or in their Options.");
    }
  }
}

inline Setting verify_setting(const Options& options) {
  return Setting(options.verify_every != 0 ? "DP_VERIFY=always" : "DP_VERIFY=off");
}
inline Setting bucket_setting(const Options& options) {
  return Setting("DP_BUCKET_BYTES=" + std::to_string(options.bucket_bytes));
}

/// Throws Mismatch on every rank unless all have the same options wherever those shape a call
/// between machines.
inline void require_same_options(const AllRanks& all, const Options& options) {
  require_same_settings(
      all.all_gather(std::array{verify_setting(options), bucket_setting(options)}),
      [](int rank) { return rank; });
}

/// The same within a machine.
inline void require_same_options(ProcessGroup& processes, const Options& options) {
  std::string transports;
  for (const Transport transport : options.transports) {
    if (is_allowed(options, transport))
      transports.append(transports.empty() ? "" : ",").append(to_string(transport));
  }
  const auto on_or_off = [](bool on) { return std::string(on ? "on" : "off"); };
  const std::array own{Setting("DP_TRANSPORTS=" + transports),
                       Setting(avoid_links_setting(options.avoid_links, {})),
                       Setting("DP_PEER_CAP=" + std::to_string(options.peer_cap)),
                       Setting("DP_PROVE=" + on_or_off(options.prove)),
                       verify_setting(options),
                       Setting("DP_REPEATABLE=" + on_or_off(options.repeatable)),
                       Setting("DP_COPY_ENGINES=" + on_or_off(options.copy_engines)),
                       Setting("DP_MAX_BUSY_GPUS=" + std::to_string(options.max_busy_gpus)),
                       bucket_setting(options),
                       Setting("DP_STAGING_BYTES=" + std::to_string(options.staging_bytes))};
  require_same_settings(processes.all_gather(own),
                        [&](int rank) { return processes.number_of(rank); });
}

}  // namespace dp::detail
