#pragma once

#include <map>
#include <vector>

#include "dp/detail/execution/stream_engine.hpp"
#include "dp/detail/group/rank_call.hpp"
#include "dp/detail/planning/local_plan.hpp"

namespace dp::detail::shim {

/// By a sum's position among its rank's calls, what its input is multiplied by.
using Factors = std::map<std::size_t, Operand>;

/// How much memory plan_calls needs for each rank. All ranks get the same answer.
std::uint64_t scratch_bytes(const StreamEngine& engine);

/// Plans the calls that one rank has made in one group. The collectives come first and in order,
/// and neighbours that are alike are coalesced. So all ranks must group their collectives in the
/// same way, as in NCCL. The sends and receives follow, and run at once.
std::vector<LaunchPlan> plan_calls(const StreamEngine& engine, int rank,
                                   const std::vector<RankCall>& calls, const Factors& factors,
                                   std::byte* scratch);

}  // namespace dp::detail::shim
