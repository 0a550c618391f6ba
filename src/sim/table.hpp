#pragma once

#include <gsl/span>
#include <vector>

#include "dp/detail/driver/driver.hpp"

namespace dp::detail::simulation {

/// The simulator's reading of a TableEntry.
struct Listing {
  enum class Of : std::uint8_t { moves = 1, ranges };

  explicit Listing(const TableEntry& entry)
      : of(static_cast<Of>(entry.words[0])),
        offset(entry.words[1]),
        length(entry.words[2]),
        count(entry.words[3]),
        payload(entry.words[4]),
        digest(entry.words[5]) {}

  /// Whether these `length` bytes are the ones that were encoded.
  bool matches(const std::byte* bytes) const;

  Of of;
  std::uint64_t offset;
  std::uint64_t length;
  std::uint64_t count;
  std::uint64_t payload;  ///< The bytes that the moves or ranges cover.
  std::uint64_t digest;
};

TableEntry write_moves(gsl::span<const Move> moves, std::vector<std::byte>& table);
TableEntry write_ranges(gsl::span<const Range> ranges, std::vector<std::byte>& table);
std::vector<Move> read_moves(const std::byte* bytes, std::uint64_t count);
std::vector<Range> read_ranges(const std::byte* bytes, std::uint64_t count);

}  // namespace dp::detail::simulation
