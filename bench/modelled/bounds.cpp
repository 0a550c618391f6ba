#include "modelled/bounds.hpp"

#include <algorithm>
#include <chrono>
#include <limits>

namespace dp::bench {
namespace {

constexpr double endless = std::numeric_limits<double>::infinity();
constexpr double rounding = 1 + 1e-9;

/// Tries every ring that starts with `hops`. A further hop never speeds up the slowest one, and no
/// ring beats `ceiling`, which cuts the search short.
void search_rings(const sim::Model& model, int gpus, double ceiling, std::vector<sim::Hop>& hops,
                  double& best) {
  const auto length = static_cast<int>(hops.size());
  if (length > 0) {
    const std::vector<double> rates = model.rates(hops);
    const double slowest = *std::min_element(rates.begin(), rates.end());
    if (slowest <= best * rounding) return;
    if (length == gpus) best = slowest;
  }
  const Device last = hops.empty() ? 0 : hops.back().to;
  for (int next = 0; next < gpus && best * rounding < ceiling; ++next) {
    const bool entered =
        std::any_of(hops.begin(), hops.end(), [&](const sim::Hop& hop) { return hop.to == next; });
    if (entered || (next == 0) != (length == gpus - 1)) continue;
    hops.push_back({last, next});
    search_rings(model, gpus, ceiling, hops, best);
    hops.pop_back();
  }
}

}  // namespace

double unavoidable_rate(const sim::Model& model, int gpus) {
  std::vector<double> reach(gpus);  // The fastest hop from the tree; negative once in it.
  reach[0] = endless;
  double slowest = endless;
  for (int joined = 0; joined < gpus; ++joined) {
    const auto next =
        static_cast<int>(std::max_element(reach.begin(), reach.end()) - reach.begin());
    slowest = std::min(slowest, reach[next]);
    reach[next] = -1;
    for (int other = 0; other < gpus; ++other) {
      if (reach[other] >= 0) reach[other] = std::max(reach[other], model.rate({next, other}));
    }
  }
  return slowest;
}

double best_ring_rate(const sim::Model& model, int gpus) {
  std::vector<sim::Hop> hops;
  double best = 0;
  search_rings(model, gpus, unavoidable_rate(model, gpus), hops, best);
  return best;
}

double star_seconds(const sim::Model& model, int gpus, int root, bool outward,
                    std::uint64_t bytes) {
  std::vector<sim::Hop> hops;
  for (int gpu = 0; gpu < gpus; ++gpu) {
    if (gpu != root) hops.push_back(outward ? sim::Hop{root, gpu} : sim::Hop{gpu, root});
  }
  std::vector<double> left(hops.size(), static_cast<double>(bytes));
  double seconds = std::chrono::duration<double>(model.path(hops.front()).latency).count();
  while (!hops.empty()) {
    const std::vector<double> rates = model.rates(hops);
    std::size_t first = 0;
    for (std::size_t i = 0; i < hops.size(); ++i) {
      if (left[i] / rates[i] < left[first] / rates[first]) first = i;
    }
    const double step = left[first] / rates[first];
    seconds += step;
    for (std::size_t i = 0; i < hops.size(); ++i) left[i] -= step * rates[i];
    hops.erase(hops.begin() + static_cast<std::ptrdiff_t>(first));
    left.erase(left.begin() + static_cast<std::ptrdiff_t>(first));
  }
  return seconds;
}

}  // namespace dp::bench
