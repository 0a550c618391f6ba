#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "dp/detail/planning/router.hpp"

namespace dp::detail {

/// Routes for groups of ranks that have NVLinks within each group and only PCIe between them, such
/// as bridged pairs. A rail has one rank of every group. A chunk passes from group to group along
/// one rail, and spreads in each over NVLinks. So with chunks on all rails, a group sends and
/// receives on the PCIe ports of all its GPUs.
class Rails {
 public:
  /// Nothing unless there are at least two.
  static std::optional<Rails> of(const Router& router) {
    if (!router.linked()) return std::nullopt;
    Rates nvlinks = only_nvlinks(router.rates());
    const std::vector<int> lowest = islands_of(nvlinks);
    std::map<int, std::vector<int>> members;
    for (int rank = 0; rank < router.ranks(); ++rank) members[lowest[rank]].push_back(rank);
    std::size_t count = router.ranks();
    for (const auto& [first, group] : members) count = std::min(count, group.size());
    if (members.size() < 2 || count < 2) return std::nullopt;

    Rails rails(Router(std::move(nvlinks)));
    for (auto& [first, group] : members) rails.groups_.push_back(std::move(group));
    for (std::size_t position = 0; position < count; ++position) rails.add(router, position);
    return rails.size() < 2 ? std::nullopt : std::optional(std::move(rails));
  }

  std::size_t size() const { return rails_.size(); }
  /// What a group can send on all rails, in bytes per nanosecond.
  double rate() const {
    return static_cast<double>(size()) * nominal_rate({LinkKind::pix, 0, true});
  }

  /// The rail that the rank is on, or else one that its group shares out evenly.
  std::size_t rail_of(int rank) const {
    const std::vector<int>& group = groups_[group_of(rank)];
    const auto position =
        static_cast<std::size_t>(std::find(group.begin(), group.end(), rank) - group.begin());
    const auto own = std::find_if(rails_.begin(), rails_.end(),
                                  [&](const Rail& rail) { return rail.position == position; });
    return own != rails_.end() ? own - rails_.begin() : position % size();
  }

  /// A tree that reaches every rank. `route` is given a Router whose ranks are the groups, and the
  /// root's group, and returns the tree along the rail.
  template <class Route>
  Tree tree(int root, std::size_t rail, Route route) const {
    const auto on_rail = [&](int group) { return groups_[group][rails_[rail].position]; };
    Tree whole;
    const auto spread = [&](int from, int group) {
      const Tree within = nvlinks_.shortest(from, groups_[group]);
      whole.insert(whole.end(), within.begin(), within.end());
    };
    const int first = group_of(root);
    spread(root, first);
    const Tree along = route(rails_[rail].router, first);
    for (const Hop& hop : along) whole.push_back({on_rail(hop.from), on_rail(hop.to), hop.staged});
    for (const Hop& hop : along) spread(on_rail(hop.to), hop.to);
    return whole;
  }

 private:
  struct Rail {
    std::size_t position;  ///< Of its rank in each group.
    Router router;
  };

  explicit Rails(Router nvlinks) : nvlinks_(std::move(nvlinks)) {}

  int groups() const { return static_cast<int>(groups_.size()); }

  static int count_islands(const Rates& rates) {
    const std::vector<int> lowest = islands_of(rates);
    int count = 0;
    for (int node = 0; node < static_cast<int>(lowest.size()); ++node)
      count += lowest[node] == node ? 1 : 0;
    return count;
  }

  /// Leaves out a rail that lacks a link, and would need the host where the groups do not.
  void add(const Router& router, std::size_t position) {
    Rates rates = no_links(groups_.size());
    for (int a = 0; a < groups(); ++a) {
      for (int b = 0; b < groups(); ++b)
        rates[a][b] = router.rates()[groups_[a][position]][groups_[b][position]];
    }
    if (count_islands(rates) == count_islands(router.rates()))
      rails_.push_back({position, Router(std::move(rates))});
  }

  int group_of(int rank) const {
    const auto has_rank = [rank](const std::vector<int>& group) {
      return std::binary_search(group.begin(), group.end(), rank);
    };
    return static_cast<int>(std::find_if(groups_.begin(), groups_.end(), has_rank) -
                            groups_.begin());
  }

  Router nvlinks_;
  std::vector<std::vector<int>> groups_;
  std::vector<Rail> rails_;
};

}  // namespace dp::detail
