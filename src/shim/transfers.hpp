#pragma once

#include <vector>

#include "dp/detail/group/rank_call.hpp"
#include "shim/abi.hpp"

namespace dp::detail::shim {

/// Checks one rank's call, and appends what it comes to. Gather, scatter and all-to-all become
/// sends and receives, as in NCCL. What NCCL ignores is left out, and so is a call without data,
/// unless it is a send or a receive and `empty_messages` is set.
void append_calls(const DataCall& transfer, int rank, int ranks, std::vector<RankCall>& calls,
                  bool empty_messages = false);

/// Throws unless it is one of NCCL's.
DType dtype_of(int type);
/// Whether the program has made that reduction itself.
bool is_programs_own(int reduction);

}  // namespace dp::detail::shim
