#pragma once

#include "dp/detail/protocol/task.hpp"

// The route for small collectives, which takes one trip. Each rank sends its whole input as
// packets, along with its header, and every rank that has an output reduces for itself. Packets
// prove themselves and travel two ways, so there is nothing to vote on.

namespace dp::detail::protocol {

/// The most vectors that one channel takes in this way, over all of an input's shares. Packets lie
/// in the slots of pieces, and are twice the size of their data.
DP_DETAIL_HOST_DEVICE inline unsigned most_packets(const Layout& layout) {
  return std::min(layout.piece / 2, 256U);
}

template <class Block>
class PacketRoute {
 public:
  /// It starts to read the input, so make it before the channel is opened.
  DP_DETAIL_HOST_DEVICE PacketRoute(Channel<Block>& channel, const Task<Block>& task)
      : channel_(channel),
        block_(channel.block()),
        task_(task),
        me_(channel.rank()),
        count_(static_cast<unsigned>(task.end - task.begin)),
        senders_(task.sources() & channel.others()),
        inputs_(!has(task.sources(), me_)
                    ? 0
                    : count_ * (has_input_shares(task.kind) ? channel.ranks() : 1)),
        next_input_(input(block_.thread())),
        ranks_{0, 1, channel.ranks()} {}

  DP_DETAIL_HOST_DEVICE bool run(std::uint64_t hash) {
    RankSet launchers = 0;
    const bool receives = has(task_.targets(), me_);
    const bool met = channel_.meet(hash, false, channel_.arrival(), launchers, [&] {
      send();
      // No output may be written yet, but the first packets can be in hand when the headers are.
      // Through the host, looking too soon would only crowd out the stores.
      arrived_ = receives && block_.thread() < count_ && (senders_ & ~channel_.links()) == 0 &&
                 channel_.look(ranks_, senders_, place_of(wanted(block_.thread())));
    });
    if (met) block_.near_end();
    if (!met || !receives) return met;
    const std::uint64_t bytes = channel_.leads() ? task_.tensors.bytes_in(task_.begin, count_) : 0;
    bool fine = true;
    task_.visit_reducer([&](auto reducer) {
      DP_DETAIL_ROLLED
      for (unsigned i = block_.thread(); fine && i < count_; i += block_.threads())
        fine = receive(i, reducer);
    });
    if (!channel_.agree(fine)) return false;
    if (!channel_.leads()) return true;
    Totals& totals = channel_.shared().state.totals;
    totals.link_bytes += block_.ones(senders_ & channel_.links()) * bytes;
    totals.host_bytes += block_.ones(senders_ & ~channel_.links()) * bytes;
    return true;
  }

 private:
  /// The input's vectors are numbered through all its shares.
  DP_DETAIL_HOST_DEVICE unsigned share_of(unsigned number) const {
    return has_input_shares(task_.kind) ? number / count_ : 0;
  }
  DP_DETAIL_HOST_DEVICE Vector input(unsigned number) const {
    if (number >= inputs_) return {};
    const unsigned share = share_of(number);
    return task_.tensors.read(task_.begin + (number - share * count_), share);
  }
  DP_DETAIL_HOST_DEVICE unsigned place_of(unsigned number) const {
    return channel_.context().layout.piece_at(channel_.headers()) + number;
  }

  DP_DETAIL_HOST_DEVICE void send() {
    DP_DETAIL_ROLLED
    for (unsigned number = block_.thread(); number < inputs_; number += block_.threads()) {
      const RankSet to = channel_.others() &
                         (has_input_shares(task_.kind) ? only(share_of(number)) : task_.targets());
      if (to != 0) {
        channel_.put(to, channel_.outbox(me_, me_), place_of(number), channel_.headers(),
                     next_input_);
      }
      next_input_ = input(number + block_.threads());
    }
  }

  /// The number, among the inputs, of what goes into vector `i` of this rank's output.
  DP_DETAIL_HOST_DEVICE unsigned wanted(unsigned i) const {
    return task_.input_share(me_) * count_ + i;
  }

  /// Writes vector `i` of the output, or of each of its shares.
  template <class Reducer>
  DP_DETAIL_HOST_DEVICE bool receive(unsigned i, Reducer reducer) {
    const unsigned at = place_of(wanted(i));
    const bool gathers = std::is_same_v<Reducer, VectorCopy> && has_output_shares(task_.kind);
    const Vector own = input(wanted(i));
    bool fine = true;
    DP_DETAIL_ROLLED
    for (; fine && ranks_.first < ranks_.end; ranks_.first += batch_size) {
      if (DP_DETAIL_RARELY(!arrived_ && !channel_.look(ranks_, senders_, at))) {
        ranks_.in_turn([&](unsigned from, Vector& vector) {
          fine = fine && (!has(senders_, from) ||
                          channel_.await(from, channel_.outbox(from, from), at, channel_.headers(),
                                         channel_.transfer(), vector));
        });
      }
      arrived_ = false;
      const auto use = [&](unsigned from, Vector vector) {
        if (!fine || !has(task_.sources(), from)) return;
        if (from == me_) vector = own;
        gathers ? task_.tensors.write(task_.begin + i, from, vector) : reducer.add(vector);
      };
      if constexpr (Reducer::batch > 1) {
        ranks_.each([&](unsigned k) { use(ranks_.number(k), ranks_.vectors[k]); });
      } else {
        ranks_.in_turn(use);
      }
    }
    ranks_.first = 0;
    if (fine && !gathers) task_.tensors.write(task_.begin + i, 0, reducer.result());
    return fine;
  }

  Channel<Block>& channel_;
  Block& block_;
  const Task<Block>& task_;
  unsigned me_;
  unsigned count_;  // The channel's vectors of one share.
  RankSet senders_;
  unsigned inputs_;  // This rank's vectors of all shares.
  Vector next_input_;
  Batch<batch_size> ranks_;  // A vector from each of a few.
  bool arrived_ = false;     // It holds the thread's first ones already.
};

}  // namespace dp::detail::protocol
