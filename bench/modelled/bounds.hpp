#pragma once

#include <cstdint>
#include <vector>

#include "dp/sim/model.hpp"

namespace dp::bench {

// What a machine allows, from its model alone and with nothing of dp's planner. All links may work
// at once, whatever the peer slots, and the memory of any socket may relay. Rates are in bytes of
// the tensor per second, and there are at least two GPUs.

/// The min-cut: the least of the maximum flows from one GPU to another. No broadcast from the worst
/// root is faster.
double broadcast_bound(const sim::Model& model, int gpus);

/// Each element crosses every cut both ways, and arrives at a GPU at least 2 (gpus - 1) times. So
/// this is the min-cut, or if it is less, what all GPUs can take in over that number. No algorithm
/// may be able to reach it.
double all_reduce_bound(const sim::Model& model, int gpus);

/// The seconds until copies between the root and each other GPU are done, if all start at once.
double star_seconds(const sim::Model& model, int gpus, int root, bool outward, std::uint64_t bytes);

}  // namespace dp::bench
