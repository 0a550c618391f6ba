#pragma once

#include <cstdint>

#include "dp/detail/driver/driver.hpp"

namespace dp::detail::gpu {

/// The meaning of a TableEntry's words.
struct TiledLaunch {
  std::uint64_t records_at = 0;  ///< In bytes from the table's start.
  std::uint64_t tile_records_at = 0;
  std::uint64_t tiles = 0;
  std::uint64_t strided = 0;  ///< Whether any move is.
  std::uint64_t index_shift = 0;

  static TiledLaunch of(const TableEntry& entry) {
    return {entry.words[0], entry.words[1], entry.words[2], entry.words[3], entry.words[4]};
  }
  TableEntry entry() const { return {{records_at, tile_records_at, tiles, strided, index_shift}}; }
};

/// Loads every kernel on the current device, creating its context if need be.
Status load_kernels();

}  // namespace dp::detail::gpu
