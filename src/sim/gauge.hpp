#pragma once

#include <algorithm>

#include "dp/sim/statistics.hpp"

namespace dp::detail::simulation {

inline void take(sim::Gauge& gauge, std::uint64_t amount = 1) {
  gauge.live += amount;
  gauge.peak = std::max(gauge.peak, gauge.live);
}

inline void give_back(sim::Gauge& gauge, std::uint64_t amount = 1) { gauge.live -= amount; }

}  // namespace dp::detail::simulation
