#pragma once

#include <array>
#include <cstdint>

#include "dp/reduction.hpp"

namespace dp::detail {

// In the order of ncclDataType_t and of ncclRedOp_t.
inline constexpr std::array<DType, 12> nccl_dtypes{
    DType::int8,    DType::uint8,    DType::int32,       DType::uint32,
    DType::int64,   DType::uint64,   DType::float16,     DType::float32,
    DType::float64, DType::bfloat16, DType::float8_e4m3, DType::float8_e5m2};
inline constexpr std::array<Reduction, 5> nccl_reductions{
    Reduction::sum, Reduction::product, Reduction::max, Reduction::min, Reduction::mean};

/// Whether this version of NCCL reduces 8-bit floats on such a GPU.
constexpr bool nccl_reduces_float8(int version, int compute_capability) {
  return version >= 22400 && compute_capability >= 90;
}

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
