#pragma once

#include <algorithm>
#include <cstring>

#include "dp/detail/values/layout.hpp"

namespace dp::detail {

/// Carries out a Move with the CPU.
inline void move_on_host(const Move& move, void* scratch) {
  // The address of byte `index` of a side; shortens `run` to what is contiguous from there.
  const auto find = [scratch](const Region& side, std::uint64_t index, std::uint64_t& run) {
    std::byte* base = resolve(side.address, side.in_scratch, scratch);
    if (!side.layout) return base + index;
    const std::uint64_t inner = side.layout->front().size;
    run = std::min(run, inner - (side.skip + index) % inner);
    return base + offset_of(*side.layout, side.skip + index);
  };
  for (std::uint64_t done = 0; done < move.bytes;) {
    std::uint64_t run = move.bytes - done;
    const std::byte* from = find(move.from, done, run);
    std::byte* to = find(move.to, done, run);
    std::memcpy(to, from, run);
    done += run;
  }
}

}  // namespace dp::detail
