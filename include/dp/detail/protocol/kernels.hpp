#pragma once

#include "dp/detail/protocol/copy_route.hpp"
#include "dp/detail/protocol/local_steps.hpp"
#include "dp/detail/protocol/nccl_guard.hpp"
#include "dp/detail/protocol/network_steps.hpp"
#include "dp/detail/protocol/packet_route.hpp"
#include "dp/detail/protocol/piece_route.hpp"

// The protocol's kernels, as each thread of a block runs them. nvcc and the simulator both compile
// this source, each with its own Block, which has:
//
//   index(), thread(), threads()    The block's number, and the thread's among the block's.
//   sync(), any(condition)          Barriers. The second says whether any thread's condition holds.
//   warp_threads(), warp_sum(x)     The sum over a warp, on each of its threads.
//   add(sum, x)                     Adds to shared memory. Whole warps call it.
//   merge(bits, x), raise(most, x)  The atomic "or" and maximum of shared memory.
//   lowest(bits), ones(bits)        The number of the lowest bit that is set, and how many are.
//   read(p), write(p, x)            Memory that only this rank's kernels touch.
//   read_once(p), write_once(p, x)  The same for the caller's vectors, which should not push the
//                                   inboxes out of the cache.
//   try_lock(p)                     Sets such a word, and says whether it was clear.
//   fetch_add(p, x)                 Adds to such a word atomically, and gives its old value.
//   load(p), store(p, x)            Memory that other GPUs or the host touch. Stores may arrive
//                                   late, in any order and in halves.
//   release()                       Puts the stores before it, and the block's before the latest
//                                   barrier, ahead of the thread's later ones.
//   acquire()                       Puts the thread's loads before it ahead of its later ones, and
//                                   of the block's after the next barrier.
//   now(), pause(until, on_host)    Nanoseconds, and a hint that the thread waits for what it has
//                                   loaded to change, or for that time.
//   quick_tries                     The looks at an inbox for each one at the host.
//   near_end()                      A hint that the stream's next kernel may be set up. That takes
//                                   multiprocessors, so every rank must have come by then.
//   trap()                          Ends the process's use of CUDA.

namespace dp::detail::protocol {

/// For one thread of each block of a collective's launch. The last of them counts the call, unless
/// a block has ever failed.
template <class Block>
DP_DETAIL_HOST_DEVICE void count_block(Block& block, const Shared& shared, const Arguments& call,
                                       bool succeeded) {
  std::uint64_t* const progress = call.context.progress;
  // Only the first launch that fails adds failures, so they cannot overflow.
  const bool first_failure = !succeeded && !has_failures(block.fetch_add(progress, 0));
  const std::uint64_t amount = first_failure ? one_failure + 1 : 1;
  // A lone block saves the trip.
  const bool alone = succeeded && call.blocks == 1;
  const std::uint64_t now = (alone ? shared.progress : block.fetch_add(progress, amount)) + amount;
  if (now % one_failure != call.blocks) return;
  const bool counts = call.ends_call != 0 && !has_failures(now);
  block.fetch_add(progress, (counts ? one_call : 0) - (alone ? 0 : call.blocks));
  if (counts) block.store(&call.context.status->collectives, now / one_call + 1);
}

/// Meets the others, who may have NCCL or copies queued. Those meet again behind them.
template <class Block>
DP_DETAIL_HOST_DEVICE bool meet_for_pieces(Channel<Block>& channel, std::uint64_t hash, Wait wait) {
  DP_DETAIL_ROLLED
  for (RankSet launchers = 1; launchers != 0; wait = channel.between_kernels()) {
    if (!channel.meet(hash, false, wait, launchers, [] {})) return false;
  }
  return true;
}

template <Kernel Which, class Block>
DP_DETAIL_HOST_DEVICE DP_DETAIL_INLINED void run_collective(Block& block, Shared& shared,
                                                            const Arguments& call,
                                                            const Segment* segments) {
  Channel<Block> channel(block, shared, call.context, block.index(),
                         first_ranks(call.context.layout.ranks), 0);
  const auto task = Task<Block>::of(block, call, segments);
  bool fine = Which == Kernel::packets || channel.open(call.call, true);
  if constexpr (Which == Kernel::packets) {
    PacketRoute<Block> route(channel, task);
    fine = channel.open(call.call, call.fresh_links != 0) && route.run(call.hash);
  } else if constexpr (Which == Kernel::pieces) {
    if (fine && !CopyRoute<Block>::carries(block, call)) {
      fine = meet_for_pieces(channel, call.hash, channel.arrival()) &&
             PieceRoute<Block>(channel, task).run();
    }
  } else if constexpr (Which == Kernel::copies) {
    fine = fine && CopyRoute<Block>(channel, task, call).run();
  } else if constexpr (Which == Kernel::network) {
    fine = NetworkSteps<Block>(channel, call, segments).run(fine);
  } else if constexpr (Which == Kernel::pack) {
    fine = fine && NcclGuard<Block>(channel, task, call).pack();
  } else {
    NcclGuard<Block> guard(channel, task, call);
    bool committed = false;
    fine = fine && guard.guard(committed);
    if (fine && !committed) {
      fine = meet_for_pieces(channel, call.hash, channel.between_kernels()) &&
             PieceRoute<Block>(channel, task).run();
      if (fine) guard.judge();
    }
  }
  // A pack kernel's failure is also its guard's.
  if (Which != Kernel::pack && channel.leads()) count_block(block, shared, call, fine);
  channel.close(fine);
}

/// Each queue has blocks of its own, so no message waits for one to or from another peer.
template <class Block>
DP_DETAIL_HOST_DEVICE void run_exchange(Block& block, Shared& shared, const Arguments& call,
                                        const Segment* messages) {
  const Layout& layout = call.context.layout;
  const auto me = static_cast<unsigned>(call.context.rank);
  const unsigned part = block.index() % layout.message_channels;
  DP_DETAIL_ROLLED
  for (unsigned i = 0; i < call.segment_count; ++i) {
    const Segment& message = messages[i];
    const std::uint64_t vectors = vectors_in(message.bytes);
    const std::uint64_t length = per_channel(vectors, layout.message_channels, layout);
    if (message.position != block.index() / layout.message_channels ||
        (part > 0 && part * length >= vectors)) {
      continue;
    }
    const unsigned from = message.sending != 0 ? me : message.peer;
    const unsigned to = message.sending != 0 ? message.peer : me;
    const Task<Block> task{{0, only(from), only(to)},
                           {block, &message, 1},
                           CollectiveKind::send,
                           call.dtype,
                           call.reduction,
                           part * length,
                           std::min((part + 1) * length, vectors),
                           call.bypassed};
    Channel<Block> channel(block, shared, call.context,
                           layout.first_message_channel(from, to) + part, only(from) | only(to),
                           message.peer);
    const bool fine = channel.open(message.stride_or_call, true) &&
                      meet_for_pieces(channel, 0, channel.arrival()) &&
                      PieceRoute<Block>(channel, task).run();
    if (i == 0 && part == 0 && channel.leads()) ++shared.state.totals.exchanges;
    channel.close(fine);
    if (!fine) return;
    block.sync();
  }
}

template <Kernel Which, class Block>
DP_DETAIL_HOST_DEVICE DP_DETAIL_INLINED void run_kernel(Block& block, Shared& shared,
                                                        const Arguments& call,
                                                        const Segment* segments) {
  if constexpr (Which == Kernel::exchange) {
    run_exchange(block, shared, call, segments);
  } else if constexpr (Which == Kernel::local) {
    LocalSteps<Block>(block, call, segments).run();
  } else {
    run_collective<Which>(block, shared, call, segments);
  }
}

}  // namespace dp::detail::protocol
