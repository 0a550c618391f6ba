#pragma once

#include <cstdint>
#include <vector>

#include "dp/sim/model.hpp"

namespace dp::bench {

// What a machine allows, from its model alone and with nothing of dp's planner. A hop between two
// GPUs is a peer copy where they can be peers, whatever the slots, and a trip through the host
// where they cannot. Rates are in bytes per second, and there are at least two GPUs.

/// The slowest hop of the best tree that spans the GPUs, each hop having the machine to itself.
double unavoidable_rate(const sim::Model& model, int gpus);

/// The slowest hop of the best ring, with all its hops running at once.
double best_ring_rate(const sim::Model& model, int gpus);

/// The seconds until copies between the root and each other GPU are done, if all start at once.
double star_seconds(const sim::Model& model, int gpus, int root, bool outward, std::uint64_t bytes);

}  // namespace dp::bench
