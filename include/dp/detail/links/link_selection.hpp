#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "dp/detail/values/ring.hpp"

namespace dp::detail {

/// What opening a link would take.
enum class LinkCost : std::uint8_t {
  excluded,
  slot,  ///< One at each end.
  free,  ///< It is open already, or runs through an NVSwitch.
};

/// Where a full mesh does not fit, the slots that dp takes; the rest are NCCL's and the caller's.
inline constexpr int sparse_peer_cap = 4;

/// Picks the links to open among a topology's GPUs, best first, keeping each island connected.
class LinkSelection {
 public:
  using Pair = std::pair<int, int>;

  /// `taken` has the slots that each GPU is known to have lost already.
  LinkSelection(const Topology& topology, std::vector<std::vector<LinkCost>> costs,
                std::vector<int> taken, int cap)
      : topology_(topology),
        costs_(std::move(costs)),
        taken_(std::move(taken)),
        cap_(cap),
        offered_(no_links(taken_.size())),
        chosen_(offered_) {
    for (int a = 0; a < count(); ++a) {
      for (int b = a + 1; b < count(); ++b) {
        if (costs_[a][b] == LinkCost::excluded) continue;
        offered_[a][b] = offered_[b][a] = nominal_rate(topology.links[a][b]);
        best_first_.emplace_back(a, b);
      }
    }
    std::stable_sort(best_first_.begin(), best_first_.end(), [this](Pair x, Pair y) {
      return std::pair(-offered_[x.first][x.second], x.second - x.first) <
             std::pair(-offered_[y.first][y.second], y.second - y.first);
    });
  }

  /// In the order in which to open them, lower position first.
  std::vector<Pair> choose() && {
    const std::vector<int> limits = mesh_limits();
    for (const auto& [a, b] : best_first_) {
      if (costs_[a][b] == LinkCost::free) take(a, b, cap_);
    }
    // A ring first: it is what pipelines run on, and costs each GPU two slots.
    if (std::any_of(limits.begin(), limits.end(), [this](int limit) { return limit < cap_; }) ||
        cap_ <= sparse_peer_cap) {
      const std::vector<int> ring = find_ring(offered_);
      for (int i = 0; i < count(); ++i) take(ring[i], ring[(i + 1) % count()], limits[ring[i]]);
      for (const bool any_slot : {false, true}) join_islands(limits, any_slot);
    }
    for (const auto& [a, b] : best_first_) take(a, b, limits[a]);
    return std::move(order_);
  }

 private:
  int count() const { return static_cast<int>(taken_.size()); }

  /// The cap for GPUs whose whole island fits a full mesh, and the sparse one for the rest.
  std::vector<int> mesh_limits() const {
    std::vector<int> wanted = taken_;
    for (int a = 0; a < count(); ++a) {
      for (int b = a + 1; b < count(); ++b) {
        // Slots are never given back, so a link that is excluded for now keeps its claim to one.
        const Link& link = topology_.links[a][b];
        if (costs_[a][b] == LinkCost::free || !link.capable) continue;
        if (costs_[a][b] == LinkCost::excluded && link.kind == LinkKind::nvswitch) continue;
        ++wanted[a];
        ++wanted[b];
      }
    }
    const std::vector<int> island = islands_of(offered_);
    std::vector<int> limits(count(), cap_);
    for (int gpu = 0; gpu < count(); ++gpu) {
      if (wanted[gpu] > cap_) limits[island[gpu]] = std::min(cap_, sparse_peer_cap);
    }
    for (int gpu = 0; gpu < count(); ++gpu) limits[gpu] = limits[island[gpu]];
    return limits;
  }

  void join_islands(const std::vector<int>& limits, bool any_slot) {
    std::vector<int> island = islands_of(chosen_);
    for (const auto& [a, b] : best_first_) {
      if (island[a] != island[b] && take(a, b, any_slot ? cap_ : limits[a])) {
        island = islands_of(chosen_);
      }
    }
  }

  bool take(int a, int b, int limit) {
    if (a > b) std::swap(a, b);
    if (offered_[a][b] == 0 || chosen_[a][b] != 0) return false;
    if (costs_[a][b] == LinkCost::slot) {
      if (taken_[a] >= limit || taken_[b] >= limit) return false;
      ++taken_[a];
      ++taken_[b];
    }
    chosen_[a][b] = chosen_[b][a] = offered_[a][b];
    order_.emplace_back(a, b);
    return true;
  }

  const Topology& topology_;
  std::vector<std::vector<LinkCost>> costs_;
  std::vector<int> taken_;
  int cap_;
  Rates offered_;
  Rates chosen_;
  std::vector<Pair> best_first_;
  std::vector<Pair> order_;
};

}  // namespace dp::detail
