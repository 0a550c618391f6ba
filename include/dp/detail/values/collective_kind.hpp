#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace dp::detail {

/// The operations that every layer tells apart.
enum class CollectiveKind : std::uint8_t {
  broadcast,
  scatter,
  gather,
  all_gather,
  reduce,
  all_reduce,
  reduce_scatter,
  send,
  receive,
  all_to_all,  ///< Any sends and receives that travel together.
  barrier,
};

constexpr std::string_view name_of(CollectiveKind kind) {
  constexpr std::array names{"broadcast", "scatter",    "gather",         "all_gather",
                             "reduce",    "all_reduce", "reduce_scatter", "send",
                             "receive",   "all_to_all", "barrier"};
  return names.at(static_cast<std::size_t>(kind));
}

constexpr bool is_reduction(CollectiveKind kind) {
  return kind == CollectiveKind::reduce || kind == CollectiveKind::all_reduce ||
         kind == CollectiveKind::reduce_scatter;
}

constexpr bool is_from_root(CollectiveKind kind) {
  return kind == CollectiveKind::broadcast || kind == CollectiveKind::scatter;
}

constexpr bool is_to_root(CollectiveKind kind) {
  return kind == CollectiveKind::gather || kind == CollectiveKind::reduce;
}

constexpr bool has_root(CollectiveKind kind) { return is_from_root(kind) || is_to_root(kind); }

/// Whether NCCL carries it out as sends and receives, each of which links two ranks.
constexpr bool is_point_to_point(CollectiveKind kind) {
  return kind == CollectiveKind::scatter || kind == CollectiveKind::gather ||
         kind == CollectiveKind::send || kind == CollectiveKind::receive ||
         kind == CollectiveKind::all_to_all;
}

}  // namespace dp::detail
