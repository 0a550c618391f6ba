#pragma once

#include "dp/detail/protocol/task.hpp"

namespace dp::detail::protocol {

/// The route for data of any size. A channel cuts its part into pieces, and moves them in steps.
/// In each step, every member:
///
/// 1. writes its pieces, to the receiver's inbox where they have a link and to its own outbox where
///    they have none, and then signals their checksums;
/// 2. collects the votes on its previous step, and sends again through the host what was refused;
/// 3. reads the pieces that it was sent, and checks the very bytes that it uses;
/// 4. votes on them. If it refused any, it serves the others first, and then reads them again.
///
/// So a vote travels while the next piece does, a bad link costs only its two ends anything, and no
/// timeout decides on a route. Every member signals every other in each step, with or without data.
/// That keeps them within one step of each other, which is what makes two slots enough.
///
/// A piece's source stays intact until its votes are in, since outputs are written only in 3, and a
/// reduction's result only once it has passed its check.
template <class Block>
class PieceRoute {
 public:
  DP_DETAIL_HOST_DEVICE PieceRoute(Channel<Block>& channel, const Task<Block>& task)
      : channel_(channel),
        block_(channel.block()),
        shared_(channel.shared()),
        task_(task),
        me_(channel.rank()),
        receivers_(task.lacking(task.kind)),
        shares_pieces_(task.contributors != 0 && task.receivers != 0) {}

  /// Call it once the members have met.
  DP_DETAIL_HOST_DEVICE DP_DETAIL_INLINED bool run() {
    if (has(task_.receivers & ~receivers_, me_)) task_.copy_locally(block_);
    const unsigned parts = shares_pieces_ ? channel_.ranks() : 1;
    for (std::uint64_t first = task_.begin; first < task_.end;) {
      const unsigned length = length_at(first, parts);
      DP_DETAIL_ROLLED
      for (unsigned move = task_.contributors != 0 ? 0 : 1; move < (task_.receivers != 0 ? 2U : 1U);
           ++move) {
        if (!take({channel_.next_step(), first, length, move == 0})) return false;
      }
      if (task_.receivers == 0) commit({0, first, length, true});
      first += std::uint64_t{length} * parts;
    }
    return settle();
  }

 private:
  struct Step {
    std::uint64_t sequence;
    std::uint64_t first;
    unsigned length;
    bool to_owners;  ///< From the contributors. Otherwise it is from the owners to the receivers.
  };

  /// The length of the pieces that start at `first`, and take `parts` times as many vectors.
  DP_DETAIL_HOST_DEVICE unsigned length_at(std::uint64_t first, unsigned parts) const {
    const unsigned piece = channel_.context().layout.piece;
    const unsigned most = task_.through_host ? std::min(piece, 4096U) : piece;
    const auto rest =
        static_cast<unsigned>(std::min<std::uint64_t>(task_.end - first, most * parts));
    // Whole lines of the cache keep every piece aligned.
    const unsigned length = std::min((rest + 8 * parts - 1) / (8 * parts) * 8, most);
    if (!task_.through_host || first != task_.begin || length < 2048 || channel_.ranks() < 3)
      return length;
    // Channels that keep in step all write to the host and then all read, so PCIe's two directions
    // would take turns. First pieces of different lengths put them out of step.
    return length / 8 * (channel_.number() + 1) / channel_.context().layout.channels * 8;
  }

  DP_DETAIL_HOST_DEVICE std::uint64_t first_of(const Step& step, unsigned owner) const {
    return std::min(step.first + (shares_pieces_ ? std::uint64_t{owner} * step.length : 0),
                    task_.end);
  }
  DP_DETAIL_HOST_DEVICE unsigned length_of(const Step& step, unsigned owner) const {
    return static_cast<unsigned>(
        std::min<std::uint64_t>(step.length, task_.end - first_of(step, owner)));
  }
  DP_DETAIL_HOST_DEVICE RankSet senders_in(const Step& step) const {
    return step.to_owners ? task_.contributors : task_.owners;
  }
  DP_DETAIL_HOST_DEVICE RankSet takers_in(const Step& step) const {
    return step.to_owners ? task_.owners : receivers_;
  }
  DP_DETAIL_HOST_DEVICE Vector* result() const {
    return channel_.context().results +
           std::uint64_t{channel_.number()} * channel_.context().layout.piece;
  }
  DP_DETAIL_HOST_DEVICE unsigned slot(const Step& step) const {
    return channel_.context().layout.piece_at(step.sequence);
  }
  /// An owner's piece is the same for all receivers, so it goes to the host only once.
  DP_DETAIL_HOST_DEVICE bool is_for_all(const Step& step) const {
    return !step.to_owners && task_.kind != CollectiveKind::send;
  }
  /// A piece's checksum depends on its sender, so that a receiver can add them all up.
  template <unsigned Size>
  DP_DETAIL_HOST_DEVICE std::uint64_t checksum(const Batch<Size>& batch, unsigned from) const {
    return batch.checksum(from * channel_.context().layout.piece);
  }

  DP_DETAIL_HOST_DEVICE bool take(const Step& step) {
    const RankSet to = has(senders_in(step), me_) ? takers_in(step) : 0;
    // The signal tells the receiver where a piece lies, so the sender alone may choose.
    const RankSet linked = channel_.links() & ~task_.bypassed;
    write(step, step.to_owners ? to & channel_.others() : to, linked, is_for_all(step));
    channel_.signal(Signal::sent, step.sequence, channel_.others(), [&](unsigned peer) {
      block_.release();  // The pieces must be there before their checksums are.
      return Vector{shared_.sums[step.to_owners ? peer : me_], has(linked, peer) ? 1U : 0U};
    });
    if (!settle()) return false;

    RankSet refused = 0;
    DP_DETAIL_ROLLED
    for (bool again = false;; again = true) {
      const RankSet awaited = again ? refused : channel_.others();
      const bool announced =
          channel_.await_all(again ? Signal::resent : Signal::sent, step.sequence, awaited,
                             channel_.transfer(), [&](unsigned from, Vector data) {
                               shared_.received[from] = data;
                               block_.acquire();  // The piece must not be read ahead of its signal.
                             });
      if (!announced) return false;
      if (!read(step, again, refused)) return false;
      if (again) return true;
      channel_.signal(Signal::vote, step.sequence, channel_.others(), [&](unsigned from) {
        return Vector{has(refused, from) ? 0U : 1U,
                      has(refused & ~channel_.links(), from) ? 1U : 0U};
      });
      previous_ = step;
      unsettled_ = true;
      if (!DP_DETAIL_RARELY(refused != 0)) return true;
      // Two ranks that each waited for the other's piece before sending their own would deadlock.
      if (!settle()) return false;
    }
  }

  /// Collects the votes on the latest step, if that is still to do, and sends what they ask for.
  DP_DETAIL_HOST_DEVICE bool settle() {
    if (!unsettled_) return true;
    unsettled_ = false;
    const bool voted = channel_.await_all(Signal::vote, previous_.sequence, channel_.others(),
                                          channel_.transfer(), [&](unsigned from, Vector vote) {
                                            if (vote.low == 0)
                                              block_.merge(shared_.asking, only(from));
                                            if (vote.high != 0) channel_.retire_link(from);
                                          });
    if (!voted) return false;
    const RankSet asking = shared_.asking;
    if (!DP_DETAIL_RARELY(asking != 0)) return true;
    write(previous_, asking, 0, false);
    channel_.signal(Signal::resent, previous_.sequence, asking, [&](unsigned peer) {
      block_.release();  // As for the first attempt.
      return Vector{shared_.sums[previous_.to_owners ? peer : me_], 0};
    });
    return true;
  }

  /// Writes the step's pieces for `to`, and leaves their checksums in Shared::sums, by owner.
  DP_DETAIL_HOST_DEVICE void write(const Step& step, RankSet to, RankSet linked,
                                   bool once_to_host) {
    block_.sync();
    for (unsigned rank = block_.thread(); rank < channel_.ranks(); rank += block_.threads()) {
      shared_.sums[rank] = 0;
    }
    if (channel_.leads()) shared_.asking = 0;
    block_.sync();
    const unsigned ranks = channel_.ranks();
    DP_DETAIL_ROLLED
    for (unsigned k = 0; k < (step.to_owners ? ranks : 1) && to != 0; ++k) {
      // Each rank starts with another peer, so that they do not all write to one at once.
      const unsigned owner = me_ + k < ranks ? me_ + k : me_ + k - ranks;
      const RankSet takers = step.to_owners ? to & only(owner) : to;
      if (takers == 0) continue;
      const RankSet peers = takers & channel_.others();
      // The outbox's area for this rank itself is the one for all.
      const RankSet areas =
          once_to_host && (peers & ~linked) != 0 ? (peers & linked) | only(me_) : peers;
      const std::uint64_t first = first_of(step, owner);
      const bool reduced = !step.to_owners && task_.contributors != 0;
      std::uint64_t sum = 0;
      in_batches(block_.thread(), length_of(step, owner), block_.threads(), [&](auto& batch) {
        reduced ? batch.read(block_, result())
                : task_.tensors.read(batch, first, task_.input_share(owner));
        DP_DETAIL_ROLLED
        for (RankSet rest = areas; rest != 0; rest &= rest - 1) {
          const unsigned peer = block_.lowest(rest);
          Vector* area = has(linked, peer) ? channel_.inbox(me_, peer) : channel_.outbox(me_, peer);
          batch.store(block_, area + slot(step));
        }
        if (has(takers, me_)) task_.tensors.write(batch, first, task_.output_share(me_));
        sum += checksum(batch, me_);
      });
      block_.add(shared_.sums[owner], sum);
    }
    block_.sync();
  }

  /// Where a piece that was announced lies.
  DP_DETAIL_HOST_DEVICE const Vector* piece_from(const Step& step, unsigned from,
                                                 bool resent) const {
    if (shared_.received[from].high != 0) return channel_.inbox(from, me_) + slot(step);
    return channel_.outbox(from, is_for_all(step) && !resent ? from : me_) + slot(step);
  }

  /// Uses the pieces that were announced, and sets `refused` to the senders of those that must come
  /// again. After one refusal all come through the host, so a second is final.
  DP_DETAIL_HOST_DEVICE bool read(const Step& step, bool resent, RankSet& refused) {
    refused = 0;
    if (!has(takers_in(step), me_)) return true;
    const RankSet senders = senders_in(step) & channel_.others();
    RankSet over_links = 0;
    std::uint64_t expected = 0;
    DP_DETAIL_ROLLED
    for (RankSet rest = senders; rest != 0; rest &= rest - 1) {
      const unsigned from = block_.lowest(rest);
      expected += shared_.received[from].low;
      if (shared_.received[from].high != 0) over_links |= only(from);
    }
    // A retired link may still deliver old stores, so its inbox is never read again.
    refused = over_links & ~channel_.links();
    if (refused == 0) {
      const std::uint64_t sum =
          step.to_owners ? reduce(step, resent) : copy_out(step, senders, resent);
      if (!DP_DETAIL_RARELY(channel_.total_of(sum) != expected)) {
        if (block_.thread() < block_.warp_threads()) count(step, senders, over_links);
        return true;
      }
    }
    refused |= damaged(step, senders & ~refused, resent);
    // If the damage has gone by now, any link may have done it.
    if (refused == 0) refused = over_links;
    const RankSet by_host = refused != 0 ? refused & ~over_links : senders;
    if (by_host != 0)
      return channel_.agree(channel_.fail(Cause::host_corrupt, block_.lowest(by_host)));
    for (RankSet rest = refused; rest != 0; rest &= rest - 1)
      channel_.retire_link(block_.lowest(rest));
    // A sender whose piece is accepted may overwrite it, so those that passed come again too.
    refused = senders;
    return channel_.agree(true);
  }

  /// For one whole warp: adds the pieces' bytes to the totals.
  DP_DETAIL_HOST_DEVICE void count(const Step& step, RankSet senders, RankSet over_links) const {
    std::uint64_t link_bytes = 0;
    std::uint64_t host_bytes = 0;
    DP_DETAIL_ROLLED
    for (unsigned from = block_.thread(); from < channel_.ranks(); from += block_.warp_threads()) {
      if (!has(senders, from)) continue;
      const unsigned owner = step.to_owners ? me_ : from;
      const std::uint64_t bytes =
          task_.tensors.bytes_in(first_of(step, owner), length_of(step, owner));
      link_bytes += has(over_links, from) ? bytes : 0;
      host_bytes += has(over_links, from) ? 0 : bytes;
    }
    if (over_links != 0) block_.add(shared_.state.totals.link_bytes, link_bytes);
    if (over_links != senders) block_.add(shared_.state.totals.host_bytes, host_bytes);
  }

  /// Reduces this rank's part into result(), in rank order. This and the next return the thread's
  /// part of the pieces' checksums.
  DP_DETAIL_HOST_DEVICE std::uint64_t reduce(const Step& step, bool resent) const {
    const std::uint64_t first = first_of(step, me_);
    std::uint64_t sum = 0;
    task_.reduce(block_, 0, length_of(step, me_), result(), [&](auto& batch, unsigned from) {
      if (from == me_) return task_.tensors.read(batch, first, task_.input_share(me_));
      batch.load(block_, piece_from(step, from, resent));
      sum += checksum(batch, from);
    });
    return sum;
  }

  /// A piece that fails its check has spoilt only the output, which its second copy overwrites.
  DP_DETAIL_HOST_DEVICE std::uint64_t copy_out(const Step& step, RankSet senders,
                                               bool resent) const {
    std::uint64_t sum = 0;
    DP_DETAIL_ROLLED
    for (RankSet rest = senders; rest != 0; rest &= rest - 1) {
      const unsigned from = block_.lowest(rest);
      const Vector* piece = piece_from(step, from, resent);
      const std::uint64_t first = first_of(step, from);
      in_batches(block_.thread(), length_of(step, from), block_.threads(), [&](auto& batch) {
        batch.load(block_, piece);
        task_.tensors.write(batch, first, task_.output_share(from));
        sum += checksum(batch, from);
      });
    }
    return sum;
  }

  /// The senders whose pieces do not match their checksums.
  DP_DETAIL_HOST_DEVICE RankSet damaged(const Step& step, RankSet senders, bool resent) const {
    RankSet found = 0;
    for (RankSet rest = senders; rest != 0; rest &= rest - 1) {
      const unsigned from = block_.lowest(rest);
      const Vector* piece = piece_from(step, from, resent);
      std::uint64_t sum = 0;
      const unsigned length = length_of(step, step.to_owners ? me_ : from);
      in_batches<1>(block_.thread(), length, block_.threads(), [&](auto& batch) {
        batch.load(block_, piece);
        sum += checksum(batch, from);
      });
      if (channel_.total_of(sum) != shared_.received[from].low) found |= only(from);
    }
    return found;
  }

  /// Where owners keep their results, moves this one to the output.
  DP_DETAIL_HOST_DEVICE void commit(const Step& step) const {
    in_batches(block_.thread(), length_of(step, me_), block_.threads(), [&](auto& batch) {
      batch.read(block_, result());
      task_.tensors.write(batch, step.first, 0);
    });
  }

  Channel<Block>& channel_;
  Block& block_;
  Shared& shared_;
  const Task<Block>& task_;
  unsigned me_;
  RankSet receivers_;
  bool shares_pieces_;  // Owners take turns along one tensor, and have no share of their own.
  Step previous_{};
  bool unsettled_ = false;  // The votes on previous_ are still to be collected.
};

}  // namespace dp::detail::protocol
