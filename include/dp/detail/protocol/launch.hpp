#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "dp/detail/protocol/memory.hpp"
#include "dp/detail/values/collective_kind.hpp"
#include "dp/reduction.hpp"

// The arguments of the protocol's kernels. They hold all that a call needs, so a call allocates
// nothing, and a graph that captures it depends on no table.

namespace dp::detail::protocol {

DP_DETAIL_HOST_DEVICE constexpr std::uint64_t groups_of(std::uint64_t size, std::uint64_t count) {
  return (count + size - 1) / size;
}
DP_DETAIL_HOST_DEVICE constexpr std::uint64_t vectors_in(std::uint64_t bytes) {
  return groups_of(sizeof(Vector), bytes);
}

/// The part of a call that an error can spell out. A send and its receive are both a send.
struct Signature {
  CollectiveKind kind;
  DType dtype;  ///< Of the first tensor.
  Reduction reduction;
  std::uint16_t root;
  std::uint64_t elements;  ///< Of all the tensors, or of one rank's shares of them.

  /// Never 0. Beyond 2^40 elements the count wraps.
  DP_DETAIL_HOST_DEVICE std::uint64_t encoded() const {
    return elements << 24 | std::uint64_t{root} << 14 | static_cast<std::uint64_t>(dtype) << 8 |
           static_cast<std::uint64_t>(reduction) << 5 | static_cast<std::uint64_t>(kind) << 1 | 1;
  }
  static Signature decoded(std::uint64_t word) {
    return {static_cast<CollectiveKind>(word >> 1 & 15), static_cast<DType>(word >> 8 & 63),
            static_cast<Reduction>(word >> 5 & 7), static_cast<std::uint16_t>(word >> 14 & 1023),
            word >> 24};
  }
};

/// Whether the input, or the output, has a share for each rank.
DP_DETAIL_HOST_DEVICE constexpr bool has_input_shares(CollectiveKind kind) {
  return kind == CollectiveKind::scatter || kind == CollectiveKind::reduce_scatter;
}
DP_DETAIL_HOST_DEVICE constexpr bool has_output_shares(CollectiveKind kind) {
  return kind == CollectiveKind::gather || kind == CollectiveKind::all_gather;
}
DP_DETAIL_HOST_DEVICE constexpr bool has_shares(CollectiveKind kind) {
  return has_input_shares(kind) || has_output_shares(kind);
}

/// Every kind of call is at most two moves: *contributors* give each *owner* its part, which the
/// owner reduces, and owners give what they have to the *receivers*.
///
/// | Kind           | Contributors | Owners     | Receivers    |
/// |----------------|--------------|------------|--------------|
/// | all_reduce     | all          | all        | all          |
/// | reduce         | all          | all        | the root     |
/// | broadcast      | the root     | all        | all          |
/// | reduce_scatter | all          | all        |              |
/// | scatter        | the root     | all        |              |
/// | all_gather     |              | all        | all          |
/// | gather         |              | all        | the root     |
/// | send           |              | the sender | the receiver |
struct Roles {
  RankSet contributors;
  RankSet owners;
  RankSet receivers;

  /// Of a collective.
  DP_DETAIL_HOST_DEVICE static Roles of(CollectiveKind kind, unsigned root, unsigned ranks) {
    const RankSet all = first_ranks(ranks);
    const bool from_root = is_from_root(kind);
    const bool to_root = is_to_root(kind);
    return {has_output_shares(kind) ? 0 : (from_root ? only(root) : all), all,
            has_input_shares(kind) ? 0 : (to_root ? only(root) : all)};
  }
  /// The receivers that lack the data, which the root of a broadcast does not.
  DP_DETAIL_HOST_DEVICE RankSet lacking(CollectiveKind kind) const {
    return receivers & ~(kind == CollectiveKind::broadcast ? contributors : 0);
  }
};

/// Contiguous bytes of an input, and the bytes of an output that stand for them. A collective lays
/// its segments end to end, each from the start of a vector.
struct Segment {
  std::uint64_t input;   ///< An address, or 0 if this rank has none.
  std::uint64_t output;  ///< The same.
  std::uint64_t bytes;
  /// In a collective, the bytes from one rank's share to the next. In an exchange, the message's
  /// encoded Signature. In an operand that has no address, its bits.
  std::uint64_t stride_or_call;
  /// In a collective, the number of its first vector. In an exchange, its queue: the messages of a
  /// queue go to one peer or come from one, in order.
  std::uint32_t position;
  std::uint16_t peer;
  std::uint16_t sending;
};

enum class Kernel : std::uint8_t {
  packets,   ///< A small collective, sent both over the links and through the host.
  pieces,    ///< Any collective, in checksummed pieces.
  pack,      ///< Runs before an NCCL call.
  guard,     ///< Runs behind it.
  exchange,  ///< Sends and receives.
  network,   ///< A NetworkStep.
  copies,    ///< One of the CopySteps.
  local,     ///< A LocalStep.
};

/// What a GPU does to its rank's own tensors.
enum class LocalStep : std::uint8_t {
  scale,     ///< Multiplies by the operand, a number of the dtype; or divides by the divisor.
  multiply,  ///< Multiplies floats by the operand's bits, which are a double's.
  zero,
  /// These two take one aligned segment of whole pairs of vectors, whose bytes are those of the
  /// float32 side.
  narrow,
  widen,
  squares,   ///< Adds the squares of floats to the doubles at the operand, one for each warp.
  checksum,  ///< Adds each segment's to the word that is its output.
};
inline constexpr unsigned most_local_warps = 16;  ///< In a block.

/// What a GPU does for a call across machines, apart from meeting the others of its own.
enum class NetworkStep : std::uint8_t { pack, unpack, reduce, write_headers, check_headers };

/// The terms are those of planning/network_plan.hpp.
struct NetworkArguments {
  const std::uint32_t* places;  ///< By rank, where its part lies in the bucket, counted in parts.
  NetworkMessage* messages;     ///< By Segment::position.
  std::uint32_t part_vectors;
  std::uint32_t first_part;
  std::uint16_t message_count;  ///< Of the transfer, on the last launch of each step, or else 0.
  NetworkStep step;
  std::uint8_t waits_for_callers;
  std::uint8_t counts_exchange;
  std::uint8_t multiplier;  ///< Of a mean.
};

/// How many of a message's vectors have a checksum, and a block, to themselves.
DP_DETAIL_HOST_DEVICE constexpr std::uint64_t checked_range(std::uint64_t vectors) {
  return std::max<std::uint64_t>(groups_of(MessageHeader::most_sums, vectors), 4096);
}

struct Arguments {
  Context context;
  std::uint64_t call;  ///< The encoded Signature.
  /// Of what else the ranks must agree on: each tensor's dtype, size and order, and which part of
  /// the call this launch is.
  std::uint64_t hash;
  std::uint64_t vectors;      ///< Of all segments. Where there are shares, of one.
  std::uint64_t per_channel;  ///< Channel k takes this many, from k times as many.
  std::uint32_t blocks;
  std::uint32_t segment_count;
  std::uint32_t copy_piece;  ///< The vectors of a piece that copy engines move, or 0 without them.
  std::uint32_t copy_step;
  RankSet bypassed;  ///< The peers to which pieces go through the host, though a link is in use.
  Kernel kernel;
  CollectiveKind kind;
  DType dtype;
  Reduction reduction;
  std::uint8_t root;
  std::uint8_t element_bytes;
  std::uint8_t checks_nccl;
  std::uint8_t ends_call;
  std::uint8_t fresh_links;   ///< Packets too read Control::links, as pieces always do.
  std::uint8_t through_host;  ///< As in LaunchLimits.
  std::uint16_t divisor;      ///< Of a mean, or 0 for the number of ranks.
  LocalStep local_step;
  NetworkArguments network;
};

/// What fits in the 4 KiB of arguments that every GPU takes.
inline constexpr unsigned most_segments = 96;

template <unsigned Capacity>
struct LaunchOf {
  Arguments arguments;
  std::array<Segment, Capacity> segments;
};
using Launch = LaunchOf<most_segments>;
static_assert(sizeof(Launch) <= 4096);

/// The vectors of a block whose projection is taken, and of the runs of blocks that are judged
/// together. Any 64 KiB then covers a whole window of one run.
inline constexpr unsigned projected_vectors = 256;
inline constexpr unsigned projected_run = 8 * projected_vectors;

/// How many of `vectors` each channel takes, if there are `channels`. With fewer, a channel's
/// threads would have nothing to do.
DP_DETAIL_HOST_DEVICE inline std::uint64_t per_channel(std::uint64_t vectors, unsigned channels,
                                                       const Layout& layout) {
  const std::uint64_t unit = std::min(layout.piece, 512U);
  return std::max<std::uint64_t>(groups_of(unit * channels, vectors), 1) * unit;
}

}  // namespace dp::detail::protocol
