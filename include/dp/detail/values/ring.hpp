#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "dp/topology.hpp"

namespace dp::detail {

/// Gigabytes per second between nodes, symmetric; 0 where there is no link.
using Rates = std::vector<std::vector<double>>;

inline Rates no_links(std::size_t nodes) { return {nodes, std::vector<double>(nodes)}; }

/// A guess that only has to put links in the right order. Measured rates would make routes, and
/// with them the order of a reduction, differ from run to run.
inline double nominal_rate(const Link& link) {
  switch (link.kind) {
    case LinkKind::self:
      return 500;
    case LinkKind::nvswitch:
    case LinkKind::nvlink:
      return 25.0 * std::max(link.nvlinks, 1);
    case LinkKind::pix:
      return 12;
    case LinkKind::pxb:
      return 11;
    case LinkKind::phb:
    case LinkKind::unknown:
      return 10;
    case LinkKind::node:
      return 9;
    case LinkKind::sys:
      break;
  }
  return 8;
}

/// Whether a link of this nominal rate shares no PCIe bus: NVLinks, or the memory of one GPU.
inline bool is_nvlink_rate(double rate) {
  return rate >= nominal_rate({LinkKind::nvlink, 1, true});
}

inline Rates only_nvlinks(Rates rates) {
  for (std::vector<double>& row : rates) {
    for (double& rate : row) rate = is_nvlink_rate(rate) ? rate : 0;
  }
  return rates;
}

/// An island is a set of nodes that links connect. This gives each node's, by its lowest node.
inline std::vector<int> islands_of(const Rates& rates) {
  const auto count = static_cast<int>(rates.size());
  std::vector<int> island(count, -1);
  for (int first = 0; first < count; ++first) {
    if (island[first] >= 0) continue;
    island[first] = first;
    for (std::vector<int> open{first}; !open.empty();) {
      const int node = open.back();
      open.pop_back();
      for (int other = 0; other < count; ++other) {
        if (rates[node][other] == 0 || island[other] >= 0) continue;
        island[other] = first;
        open.push_back(other);
      }
    }
  }
  return island;
}

/// Convex, because the slowest hop sets a pipeline's pace. A gap costs more than any detour.
inline double hop_cost(const Rates& rates, int a, int b) {
  return rates[a][b] == 0 ? 1 : 1 / (rates[a][b] * rates[a][b]);
}

inline constexpr double cost_tolerance = 1e-12;

/// The 2-opt heuristic: reverses parts of the ring while that makes it cheaper. Returns its cost.
inline double improve_ring(const Rates& rates, std::vector<int>& ring) {
  const auto count = static_cast<int>(ring.size());
  const auto cost = [&](int i, int j) { return hop_cost(rates, ring[i], ring[j % count]); };
  for (bool improved = true; std::exchange(improved, false);) {
    for (int i = 0; i + 2 < count; ++i) {
      for (int j = i + 2; j < count - (i == 0 ? 1 : 0); ++j) {
        if (cost(i, j) + cost(i + 1, j + 1) < cost(i, i + 1) + cost(j, j + 1) - cost_tolerance) {
          std::reverse(ring.begin() + i + 1, ring.begin() + j + 1);
          improved = true;
        }
      }
    }
  }
  double total = 0;
  for (int i = 0; i < count; ++i) total += cost(i, i + 1);
  return total;
}

/// A round trip over fast links with few gaps. On a PCIe tree such a trip passes each shared uplink
/// once in each direction. It tries the nodes' own order, and a greedy trip from each node.
inline std::vector<int> find_ring(const Rates& rates) {
  std::vector<int> nodes(rates.size());
  std::iota(nodes.begin(), nodes.end(), 0);
  std::vector<int> best = nodes;
  double least = improve_ring(rates, best);
  for (const int start : nodes) {
    std::vector<int> ring = nodes;
    std::rotate(ring.begin(), ring.begin() + start, ring.end());
    for (auto next = ring.begin() + 1; next != ring.end(); ++next) {
      const auto nearest = std::min_element(next, ring.end(), [&](int a, int b) {
        return hop_cost(rates, *(next - 1), a) < hop_cost(rates, *(next - 1), b);
      });
      std::rotate(next, nearest, nearest + 1);
    }
    if (const double cost = improve_ring(rates, ring); cost < least - cost_tolerance) {
      least = cost;
      best = std::move(ring);
    }
  }
  return best;
}

}  // namespace dp::detail
