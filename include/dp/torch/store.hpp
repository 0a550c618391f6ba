#pragma once

#include <optional>

#include "dp/communicator.hpp"

namespace c10d {
class Store;
}

namespace dp {

/// Communicator::from_all_gather through a c10d Store, on one machine or several. The store is used
/// only during this call, under keys that start with "dp/". It may serve several calls in turn.
Communicator from_store(c10d::Store& store, int rank, int size,
                        std::optional<Device> device = std::nullopt, const Options& options = {});

/// The same for the processes of one run of torchrun, through its store at MASTER_ADDR and
/// MASTER_PORT. Where torchrun serves none there, rank 0 does so during this call.
Communicator from_torchrun(std::optional<Device> device = std::nullopt,
                           const Options& options = {});

}  // namespace dp
