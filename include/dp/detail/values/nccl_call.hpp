#pragma once

#include <cstdint>

#include "dp/reduction.hpp"

namespace dp::detail {

/// What one rank asks of NCCL, apart from the buffers.
struct NcclCall {
  enum class Kind : std::uint8_t { broadcast, reduce, all_reduce, send, receive };

  Kind kind = Kind::broadcast;
  int peer = 0;  ///< The root, or the other end of a send or receive.
  std::uint64_t elements = 0;
  DType dtype = DType::uint8;  ///< Always a reducible one; copies travel as uint8.
  Reduction reduction = Reduction::sum;
};

}  // namespace dp::detail
