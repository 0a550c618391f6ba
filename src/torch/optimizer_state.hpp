#pragma once

#include <torch/optim/optimizer.h>

#include <optional>

#include "hooked_replica.hpp"

// The state of a torch::optim optimizer over a HookedReplica's parameters or shards.

namespace dp::detail::libtorch {

using torch::optim::Optimizer;

/// As TorchReplica::save and load.
void save_state(HookedReplica& hooked, Optimizer& optimizer,
                torch::serialize::OutputArchive& archive, std::optional<int> root);
void load_state(const HookedReplica& hooked, Optimizer& optimizer,
                torch::serialize::InputArchive& archive);

/// Gives every rank the state of `root`'s optimizer. Without sharding.
void broadcast_state(HookedReplica& hooked, Optimizer& optimizer, int root);

}  // namespace dp::detail::libtorch
