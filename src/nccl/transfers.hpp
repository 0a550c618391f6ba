#pragma once

#include <vector>

#include "dp/detail/replicator/rank_call.hpp"
#include "nccl/abi.hpp"

namespace dp::detail::nccl {

/// Checks one rank's call, and appends what it comes to. Gather, scatter and all-to-all become
/// sends and receives, as in NCCL. What NCCL ignores is left out, and so is a call without data.
void append_calls(const Transfer& transfer, int rank, int ranks, std::vector<RankCall>& calls);

}  // namespace dp::detail::nccl
