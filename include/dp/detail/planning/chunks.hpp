#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "dp/detail/planning/collective.hpp"

namespace dp::detail {

/// Chunks, and the scratch blocks that hold them, come in multiples of this, so no element is cut.
inline constexpr std::uint64_t chunk_alignment = 256;
inline constexpr std::uint64_t unlimited = std::uint64_t{1} << 62;

/// Below this a transfer is bound by latency, and takes the fewest hops in one piece.
inline constexpr std::uint64_t small_transfer = std::uint64_t{256} << 10;
/// Larger copies gain no speed, and probes go no higher.
inline constexpr std::uint64_t largest_copy = std::uint64_t{16} << 20;

/// The host's time to issue a step with its events, in nanoseconds. Times a rate, that is bytes.
inline constexpr double issue_time = 5800;

/// How much memory a plan may use: the options' figures, or less where memory is short.
struct Limits {
  std::uint64_t bucket = 0;
  std::uint64_t staging = 0;
  std::uint64_t reserved = 0;  ///< What the KernelSession may take of each rank's scratch memory.
};

/// How many chunks travel at once. Chunks have a least size, so a tiny bucket means fewer.
inline std::size_t wave_size(std::size_t wanted, const Limits& limits) {
  return std::clamp<std::size_t>(2 * limits.bucket / chunk_alignment, 1, wanted);
}

inline bool all_direct(const std::vector<FlatLayout>& layouts, const Chunk& chunk) {
  return std::all_of(layouts.begin(), layouts.end(), [&](const FlatLayout& layout) {
    return layout.direct_address(chunk).has_value();
  });
}

/// The size that chunks cut to `limit` do not exceed.
constexpr std::uint64_t align_chunk(std::uint64_t limit) {
  return std::max(chunk_alignment, limit / chunk_alignment * chunk_alignment);
}

/// Cuts the sections, from flat offset `from` on, into even chunks of at most limit_of(section).
template <class LimitOf>
std::vector<Chunk> cut(const std::vector<Chunk>& sections, std::uint64_t from, LimitOf limit_of) {
  std::vector<Chunk> chunks;
  for (const Chunk& section : sections) {
    if (section.end() <= from) continue;
    const std::uint64_t begin = std::max(section.offset, from);
    const std::uint64_t bytes = section.end() - begin;
    const std::uint64_t count = divide_up(bytes, align_chunk(limit_of(section)));
    const std::uint64_t size = round_up(divide_up(bytes, count), chunk_alignment);
    for (std::uint64_t at = begin; at < section.end(); at += size) {
      chunks.push_back({at, std::min(size, section.end() - at), section.dtype, section.transfer});
    }
  }
  return chunks;
}

/// Takes a chunk from each list and then the next, so that all of them are under way at once.
inline std::vector<Chunk> interleave(const std::vector<std::vector<Chunk>>& lists) {
  std::vector<Chunk> chunks;
  for (std::size_t round = 0;; ++round) {
    const std::size_t before = chunks.size();
    for (const std::vector<Chunk>& list : lists) {
      if (round < list.size()) chunks.push_back(list[round]);
    }
    if (chunks.size() == before) return chunks;
  }
}

/// The chunk size that gets `bytes` through `stages` copies in a row over PCIe soonest. Large
/// chunks leave the pipeline long to fill, and each small one costs a launch.
inline std::uint64_t pipeline_chunk(std::uint64_t bytes, int stages) {
  constexpr double launch_bytes = 256 << 10;
  const double best = std::sqrt(static_cast<double>(bytes) * launch_bytes / (stages - 1));
  return static_cast<std::uint64_t>(std::max(launch_bytes, best));
}

}  // namespace dp::detail
