#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "dp/detail/driver/driver.hpp"
#include "dp/detail/replicator/rank_call.hpp"
#include "nccl/host.hpp"

namespace dp::detail::nccl {

/// A call to the real NCCL that is put off.
struct RealCall {
  Comm comm = nullptr;
  std::function<Result()> make;
  std::optional<Queue> queue = std::nullopt;
  std::optional<Transfer> transfer = std::nullopt;  ///< If it moves data.
  std::vector<RankCall> buffers = {};               ///< What that comes to; empty if unknown.
};

/// All of one but `make`. Leaves out what the real NCCL will not say, or is going to refuse.
RealCall describe_real(Host& host, Comm comm, Stream stream, const Transfer* transfer);

}  // namespace dp::detail::nccl
