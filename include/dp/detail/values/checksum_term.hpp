#pragma once

#include <cstdint>

#include "dp/detail/values/host_device.hpp"

namespace dp::detail {

/// What the 8-byte word at position `index` adds to a checksum. Each step is a bijection, so one
/// wrong word always changes the sum; the position is mixed in so that misplaced data does too.
DP_DETAIL_HOST_DEVICE inline std::uint64_t checksum_term(std::uint64_t word, std::uint64_t index) {
  std::uint64_t x = word ^ ((index + 1) * 0x9e3779b97f4a7c15U);
  x ^= x >> 32;
  x *= 0xd6e8feb86659fd93U;
  return x ^ (x >> 32);
}

}  // namespace dp::detail
