#pragma once

#include <array>
#include <cstdint>

#include "dp/detail/values/hash.hpp"
#include "dp/detail/values/host_device.hpp"

// The memory through which a Communicator's kernels talk to each other and to the host. Every word
// that leaves a GPU has one writer, since many cards have no atomics beyond their own memory.
//
// Each rank has an *inbox* on its GPU, which peers write over their links, and an *outbox* in
// pinned memory, which it writes itself. So a kernel never reads across a link, and never writes
// another rank's tensors.

namespace dp::detail::protocol {

inline constexpr unsigned most_ranks = 32;

/// One bit per rank.
using RankSet = std::uint32_t;

DP_DETAIL_HOST_DEVICE constexpr RankSet only(unsigned rank) { return RankSet{1} << rank; }
DP_DETAIL_HOST_DEVICE constexpr bool has(RankSet set, unsigned rank) {
  return (set >> rank & 1) != 0;
}
DP_DETAIL_HOST_DEVICE constexpr RankSet first_ranks(unsigned count) {
  return static_cast<RankSet>((std::uint64_t{1} << count) - 1);
}

/// The unit of all data, and of all sizes and offsets here.
struct alignas(16) Vector {
  std::uint64_t low;
  std::uint64_t high;
};

/// A Vector that proves itself. Each half has 8 bytes of it, and a tag that fits only those bytes
/// at that place and sequence number. So it needs no fence, and may arrive in any pieces.
struct Packet {
  Vector first;
  Vector second;
};

/// Either half of a Packet. For any one key, each word has a tag of its own.
DP_DETAIL_HOST_DEVICE constexpr Vector tagged(std::uint64_t word, std::uint64_t key) {
  const std::uint64_t keyed = word ^ key;
  return {word, (keyed ^ (keyed >> 32)) * 0xd6e8feb86659fd93U};
}

/// The packets that steer a transfer.
enum class Signal : std::uint8_t {
  header,  ///< What a rank was called with, or how it votes.
  sent,    ///< A piece has been written: its checksum, and whether it went over the link.
  vote,    ///< Whether that piece is accepted, and if not whether its link is to blame.
  resent,  ///< It has been written again, to the outbox.
};
inline constexpr unsigned signal_kinds = 4;

/// Packets and pieces alternate between this many slots, so that one can be written while the one
/// before it is still in use.
inline constexpr unsigned slots = 2;

/// Where things lie in the boxes. A *channel* is one block's instance of the protocol, which talks
/// only to the same channel of other ranks. For each channel, an inbox has an area per sender and
/// an outbox one per receiver. An outbox's area for its own rank holds what is meant for all.
struct Layout {
  std::uint32_t ranks;
  std::uint32_t channels;          ///< For collectives.
  std::uint32_t message_channels;  ///< For sends, in each direction between two ranks.
  std::uint32_t piece;             ///< The most vectors that a channel sends one rank in a step.

  static constexpr unsigned signal_vectors = 2 * signal_kinds * slots;

  DP_DETAIL_HOST_DEVICE unsigned area(unsigned channel, unsigned rank) const {
    return (channel * ranks + rank) * (signal_vectors + slots * piece);
  }
  DP_DETAIL_HOST_DEVICE std::uint64_t box_vectors() const {
    return area(channels + 2 * message_channels, 0);
  }
  // These two count from the start of an area.
  DP_DETAIL_HOST_DEVICE static unsigned signal_at(Signal signal, std::uint64_t sequence) {
    return static_cast<unsigned>(signal) * slots + static_cast<unsigned>(sequence % slots);
  }
  DP_DETAIL_HOST_DEVICE unsigned piece_at(std::uint64_t sequence) const {
    return signal_vectors + static_cast<unsigned>(sequence % slots) * piece;
  }
  /// Where the packet that starts `at` goes on. First halves lie together, so a warp's accesses
  /// have no gaps, and a packet's two loads do not wait for each other on one line of host memory.
  DP_DETAIL_HOST_DEVICE unsigned second_half(unsigned at) const {
    return at + (at < signal_vectors ? signal_vectors : piece) / 2;
  }

  /// The channels for messages from one rank to another start here.
  DP_DETAIL_HOST_DEVICE unsigned first_message_channel(unsigned from, unsigned to) const {
    return channels + (from < to ? 0 : message_channels);
  }
  /// A message channel has a ChannelState for each peer, and any other channel has one.
  DP_DETAIL_HOST_DEVICE unsigned state_of(unsigned channel, unsigned peer) const {
    return channel < channels ? channel : channels + (channel - channels) * ranks + peer;
  }
  DP_DETAIL_HOST_DEVICE unsigned states() const {
    return state_of(channels + 2 * message_channels, 0);
  }
};

/// What a channel has delivered to its rank. Bytes count once for each rank that they reach.
struct Totals {
  std::uint64_t exchanges;
  std::uint64_t nccl_bytes;
  std::uint64_t link_bytes;
  std::uint64_t host_bytes;
};

/// What a channel keeps on its GPU between kernels, so that a graph replays with no help from the
/// host. The counters wrap.
struct ChannelState {
  std::uint64_t headers;
  std::uint64_t steps;
  std::uint64_t input_sum;  ///< The checksum of what it packed for NCCL.
  Totals totals;
  RankSet links;      ///< Control::links as last read, without those that failed here.
  RankSet bad_links;  ///< Those that failed here.
  std::uint32_t failed;
  std::uint32_t all_launched;  ///< Every rank has NCCL or copies queued behind this kernel.
};

/// Why a channel gave up. All of these are final, so a timeout cannot send ranks different ways.
enum class Cause : std::uint8_t {
  none,
  stopped,       ///< The host said so.
  absent,        ///< A rank did not make its call.
  silent,        ///< A rank fell silent in the middle of one.
  mismatch,      ///< A rank made another call.
  host_corrupt,  ///< Bytes from a rank arrived changed through the host.
  overlap,       ///< Two of this rank's kernels ran at once.
  network,       ///< A message from another machine belongs to another call, or arrived changed.
};

/// What a channel tells the host.
struct ChannelStatus {
  std::uint64_t cause;  ///< Stored last, behind a fence.
  std::uint64_t culprit;
  std::uint64_t call;  ///< The encoded Signature of the call.
  // In a mismatch: what the culprit called, and a rank that made `call` instead. With
  // Cause::network the witness is the sender, counted among all machines' ranks.
  std::uint64_t culprit_call;
  std::uint64_t witness;

  std::uint64_t bad_links;
  std::uint64_t nccl_corrupt;  ///< NCCL delivered wrong bytes.
  std::uint64_t nccl_doubts;   ///< How many of its sums were replaced without blame.
  Totals totals;
  /// By rank, not 0 while it has been waiting for that one for a while, unless RankStatus says so.
  std::array<std::uint64_t, most_ranks> awaited;
};

/// Says which call a message between machines belongs to.
struct CallId {
  std::uint64_t call;  ///< The encoded Signature.
  std::uint64_t hash;
  std::uint64_t tag;  ///< Never 0, and fits only the other two.

  DP_DETAIL_HOST_DEVICE static CallId of(std::uint64_t call, std::uint64_t hash) {
    return {call, hash, hash64(call, hash) | 1};
  }
};

/// Travels ahead of each message between machines.
struct MessageHeader {
  static constexpr unsigned most_sums = 16;

  CallId id;
  std::array<std::uint64_t, most_sums> sums;  ///< One for each checked_range() of the message.
};

/// One message of the transfer between machines that is running. It lies in pinned memory, so that
/// the host can tell whom NCCL waits for.
struct NetworkMessage {
  std::uint64_t peer;
  CallId own;
  MessageHeader header;
};

/// What a rank's kernels tell the host about its transfers between machines.
struct NetworkStatus {
  std::uint64_t started;  ///< How many. It is stored last, behind a fence.
  std::uint64_t finished;
  // Of the latest.
  std::uint64_t messages;
  std::uint64_t waits_for_callers;  ///< Its peers may not have made their calls yet.
};

/// What a rank's first channels tell the host.
struct RankStatus {
  /// By the rank that it waits for: the Signature of a collective, a send or a receive, or 0.
  std::array<std::array<std::uint64_t, most_ranks>, 3> awaited;
  /// Not 0, and different each time, from when all ranks have reached an NCCL call until it ends.
  std::uint64_t in_nccl;
  /// It has an NCCL call queued that some rank will never make.
  std::uint64_t nccl_unmatched;
  std::uint64_t overlap;      ///< The Signature of a call that found its channel in use.
  std::uint64_t collectives;  ///< How many have succeeded on all their channels, with no gap.
  std::uint64_t held;         ///< Not 0 once a kernel has failed, and so holds its stream.
  NetworkStatus network;
};

/// What the host tells a rank's kernels. Each channel has a copy, since a GPU's loads from one line
/// of host memory take turns, at a microsecond each.
struct alignas(128) Control {
  std::uint64_t links;        ///< The ranks whose inboxes it may write, and who may write its own.
  std::uint64_t nccl_failed;  ///< Stored before NCCL is stopped, so its partial results fail.
  std::uint64_t stopped;      ///< The Communicator has failed.
  std::uint64_t released;     ///< The program knows that, so the stream may go on.
};

/// Where one rank's memory is.
struct Boxes {
  Vector* inbox;
  Vector* outbox;
  Vector* projections;  ///< Of its input to NCCL, in pinned memory.
};

/// In nanoseconds.
struct Deadlines {
  std::uint64_t link;      ///< For a packet's copy in the inbox, once the outbox has it.
  std::uint64_t transfer;  ///< For a rank that has arrived.
  std::uint64_t caller;    ///< For a rank to arrive.
  std::uint64_t nccl;   ///< For a rank's next kernel, behind an NCCL that may have to be stopped.
  std::uint64_t grace;  ///< For the program to notice a failure.

  /// The grace of a kernel that lets its stream go on after a failure.
  static constexpr std::uint64_t no_hold = UINT64_MAX;
};

// Context::progress counts a launch's finished blocks in ones, and then failures and calls.
inline constexpr std::uint64_t one_failure = 1 << 8;
inline constexpr std::uint64_t one_call = 1 << 16;
DP_DETAIL_HOST_DEVICE constexpr bool has_failures(std::uint64_t progress) {
  return progress % one_call >= one_failure;
}

/// What is the same in all of one rank's launches.
struct Context {
  Layout layout;
  Deadlines deadlines;
  std::uint64_t rank;
  const Boxes* boxes;  ///< By rank.
  ChannelState* states;
  std::uint32_t* busy;            ///< A lock for each state.
  std::uint64_t* progress;        ///< See count_block().
  Vector* results;                ///< A piece for each channel, where a result waits for its check.
  Vector* bucket;                 ///< The only memory on the GPU that NCCL or copy engines touch.
  std::uint64_t* nccl_unmatched;  ///< As in RankStatus, for the kernels.
  const Control* controls;        ///< One for each state.
  RankStatus* status;
  ChannelStatus* statuses;  ///< One for each state.
};

}  // namespace dp::detail::protocol
