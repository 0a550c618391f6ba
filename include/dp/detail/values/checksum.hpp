#pragma once

#include <cstdint>
#include <cstring>
#include <gsl/span>

#include "dp/detail/values/checksum_term.hpp"
#include "dp/detail/values/layout.hpp"

namespace dp::detail {

/// The checksum of some ranges, by the CPU: the wrapping sum of checksum_term over their words. A
/// range's last word is padded with zeros, and words are numbered on from range to range.
inline std::uint64_t checksum_on_host(gsl::span<const Range> ranges, void* scratch) {
  std::uint64_t sum = 0;
  std::uint64_t index = 0;
  for (const Range& range : ranges) {
    const std::byte* bytes = resolve(range.address, range.in_scratch, scratch);
    std::uint64_t word = 0;
    std::uint64_t at = 0;
    for (; at + sizeof word <= range.bytes; at += sizeof word) {
      std::memcpy(&word, bytes + at, sizeof word);
      sum += checksum_term(word, index++);
    }
    if (at == range.bytes) continue;
    word = 0;
    std::memcpy(&word, bytes + at, range.bytes - at);
    sum += checksum_term(word, index++);
  }
  return sum;
}

}  // namespace dp::detail
