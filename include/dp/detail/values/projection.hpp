#pragma once

#include <cstdint>
#include <cstring>

#include "dp/detail/values/hash.hpp"
#include "dp/detail/values/reduce_types.hpp"
#include "dp/reduction.hpp"

// NCCL's sums are rounded in an order of its own, so no exact checksum can predict them. But a
// weighted sum of the results must equal that of all the inputs, up to rounding. Such a sum over a
// small block of elements is a *projection*.

namespace dp::detail {

/// Blocks are a power of two from the least to the most bytes.
inline constexpr std::uint64_t least_projected_bytes = 64;
inline constexpr std::uint64_t most_projected_bytes = 8192;

/// Whether projections can check it. A byte holds too few bits for that, and in a sum that wraps,
/// errors in the high bits would cancel.
constexpr bool is_projectable(DType dtype, Reduction reduction) {
  return size_of(dtype) > 1 && !is_integer(dtype) &&
         (reduction == Reduction::sum || reduction == Reduction::mean);
}

/// For the element with this flat number: 0.5 to 1, with either sign, so that rounding errors
/// mostly cancel.
DP_DETAIL_HOST_DEVICE inline double float_weight(std::uint64_t element) {
  const std::uint32_t x = hash32(static_cast<std::uint32_t>(element));
  const std::uint64_t bits = std::uint64_t{(x & 0x80000000U) | 0x3fe00000U | (x >> 11 & 0xfffffU)}
                             << 32;
  double weight = 0;
  std::memcpy(&weight, &bits, sizeof weight);
  return weight;
}

/// A block's two result words.
struct Projection {
  double sum = 0;
  double squares = 0;  ///< Of the elements. It bounds the rounding.

  DP_DETAIL_HOST_DEVICE DP_DETAIL_INLINED void add(double value, std::uint64_t element) {
    sum += float_weight(element) * value;
    squares += value * value;
  }
};

}  // namespace dp::detail
