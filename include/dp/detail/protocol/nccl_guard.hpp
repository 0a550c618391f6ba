#pragma once

#include "dp/detail/protocol/task.hpp"
#include "dp/detail/values/deviation.hpp"

namespace dp::detail::protocol {

/// The two kernels around an NCCL call. The first packs the input into the bucket, where NCCL works
/// in place. The second checks the result, has all ranks vote, and only then commits it to the
/// output. So NCCL never touches the caller's memory, and however it fails or is stopped, the input
/// is still there for dp's own route.
///
/// A copy is checked by its source's checksum. A sum is checked by projections, as in the blocking
/// calls, and all ranks must have the same bytes.
template <class Block>
class NcclGuard {
 public:
  DP_DETAIL_HOST_DEVICE NcclGuard(Channel<Block>& channel, const Task<Block>& task,
                                  const Arguments& call)
      : channel_(channel),
        block_(channel.block()),
        context_(channel.context()),
        task_(task),
        call_(call),
        me_(channel.rank()) {}

  DP_DETAIL_HOST_DEVICE bool pack() {
    RankSet launchers = 0;
    if (!channel_.meet(call_.hash, true, channel_.arrival(), launchers, [] {})) return false;
    const bool all_launched = launchers == channel_.members();
    std::uint64_t sum = 0;
    if (all_launched && has(task_.sources(), me_) && !nccl_has_failed()) {
      const unsigned shares = has_input_shares(task_.kind) ? channel_.ranks() : 1;
      for (unsigned share = 0; share < shares; ++share) sum += pack_share(share);
    }
    sum = channel_.total_of(sum);
    if (!channel_.leads()) return true;
    block_.release();  // The guard's first vote announces the projections.
    channel_.shared().state.input_sum = sum;
    channel_.shared().state.all_launched = all_launched ? 1 : 0;
    if (channel_.number() != 0) return true;
    if (all_launched) {
      block_.store(&context_.status->in_nccl, channel_.headers() << 1 | 1);
    } else {
      block_.write(context_.nccl_unmatched, std::uint64_t{1});
      block_.store(&context_.status->nccl_unmatched, std::uint64_t{1});
    }
    return true;
  }

  /// Sets `committed` if NCCL's result is in the output on every rank. Otherwise it is on none.
  DP_DETAIL_HOST_DEVICE bool guard(bool& committed) {
    Shared& shared = channel_.shared();
    committed = false;
    if (shared.state.all_launched == 0) return true;
    if (channel_.leads() && channel_.number() == 0)
      block_.store(&context_.status->in_nccl, std::uint64_t{0});
    // Until every rank has left NCCL, one of them could still write to this bucket.
    bool passed = false;
    if (!vote(!nccl_has_failed(), shared.state.input_sum, passed)) return false;
    if (passed && call_.checks_nccl != 0) {
      std::uint64_t sum = 0;
      const bool intact = check(sum);
      if (!vote(intact, sum, passed)) return false;
      for (unsigned rank = 0; task_.kind == CollectiveKind::all_reduce && rank < channel_.ranks();
           ++rank) {
        if (shared.received[rank].high == sum) continue;
        passed = false;
        blame_nccl();
      }
      block_.sync();
    }
    committed = passed;
    if (committed && has(task_.targets(), me_)) commit();
    return true;
  }

  /// Call it once dp's own route has replaced a result that was not committed. If dp's own sums
  /// fail the check too, the data is the cause, as in an overflow.
  DP_DETAIL_HOST_DEVICE void judge() {
    if (!block_.any(deviation_ > 1)) return;
    const bool beyond = block_.any(deviation_ > beyond_rounding);
    std::uint64_t sum = 0;
    const double own =
        deviation([&](auto& batch) { task_.tensors.read(batch, 0, 0, &Segment::output); }, sum);
    if (block_.any(own > 1)) return;
    if (beyond) return blame_nccl();
    if (channel_.leads()) block_.store(&channel_.status().nccl_doubts, channel_.headers() << 1 | 1);
  }

 private:
  /// A call that others never made can end by itself, as on a broadcast's root. NCCL then pairs up
  /// the later calls wrongly, and the watchdog may not have stopped it yet.
  DP_DETAIL_HOST_DEVICE bool nccl_has_failed() const {
    return block_.any(channel_.leads() && (block_.load(&channel_.control().nccl_failed) |
                                           block_.read(context_.nccl_unmatched)) != 0);
  }
  DP_DETAIL_HOST_DEVICE void blame_nccl() const {
    if (channel_.leads()) block_.store(&channel_.status().nccl_corrupt, std::uint64_t{1});
  }
  DP_DETAIL_HOST_DEVICE bool projects() const {
    return call_.checks_nccl != 0 && is_reduction(task_.kind);
  }

  DP_DETAIL_HOST_DEVICE Vector* bucket(unsigned share) const {
    return context_.bucket + (has_shares(task_.kind) ? share * call_.vectors : 0);
  }
  DP_DETAIL_HOST_DEVICE Vector* projection_of(unsigned rank, unsigned share,
                                              std::uint64_t first) const {
    return channel_.shared().boxes[rank].projections +
           share * groups_of(projected_vectors, call_.vectors) + first / projected_vectors;
  }

  /// Sets `passed` if every rank is `in_favour`, and leaves their sums in Shared::received.
  DP_DETAIL_HOST_DEVICE bool vote(bool in_favour, std::uint64_t sum, bool& passed) {
    if (!channel_.swap_headers({in_favour ? 1U : 0U, sum}, channel_.between_kernels(), [] {})) {
      return false;
    }
    passed = true;
    for (unsigned rank = 0; rank < channel_.ranks(); ++rank) {
      passed = passed && channel_.shared().received[rank].low != 0;
    }
    block_.sync();
    return true;
  }

  /// Gives each warp whole runs of blocks. It calls `fill(batch)` for a block's batches, and then
  /// on all its threads `end_block(first vector, projection)`.
  template <class Fill, class EndBlock>
  DP_DETAIL_HOST_DEVICE void for_each_block(Fill fill, EndBlock end_block) const {
    const unsigned width = block_.warp_threads();
    const std::uint64_t run = groups_of(std::uint64_t{projected_run} * (block_.threads() / width),
                                        task_.end - task_.begin) *
                              projected_run;
    const std::uint64_t begin = task_.begin + block_.thread() / width * run;
    DP_DETAIL_ROLLED
    for (std::uint64_t first = begin; first < std::min(begin + run, task_.end);
         first += projected_vectors) {
      Projection projection;
      in_batches(first + block_.thread() % width, std::min(first + projected_vectors, task_.end),
                 width, [&](auto& batch) {
                   fill(batch);
                   if (projects()) project(batch, task_.dtype, projection);
                 });
      if (projects()) {
        end_block(first,
                  Projection{block_.warp_sum(projection.sum), block_.warp_sum(projection.squares)});
      }
    }
  }

  /// Returns the thread's part of the checksum.
  DP_DETAIL_HOST_DEVICE std::uint64_t pack_share(unsigned share) const {
    Vector* to = bucket(has_input_shares(task_.kind) ? share : me_);
    std::uint64_t sum = 0;
    for_each_block(
        [&](auto& batch) {
          task_.tensors.read(batch, 0, share);
          batch.write(block_, to);
          if (!is_reduction(task_.kind)) sum += batch.checksum();
        },
        [&](std::uint64_t first, Projection projection) {
          if (block_.thread() % block_.warp_threads() != 0) return;
          block_.store(projection_of(me_, share, first), recast<Vector>(projection));
        });
    return sum;
  }

  /// The worst deviation of this thread's warp. It adds the thread's part of a checksum to `sum`.
  template <class Fill>
  DP_DETAIL_HOST_DEVICE double deviation(Fill fill, std::uint64_t& sum) const {
    Deviation found(task_.dtype, task_.reduction, static_cast<int>(channel_.ranks()),
                    projected_vectors * sizeof(Vector) / call_.element_bytes);
    // A trip to the host takes longer than a block does, so each of the warp's threads fetches the
    // inputs' projection for one of the next blocks.
    const unsigned lane = block_.thread() % block_.warp_threads();
    unsigned holder = 0;
    Projection held;
    for_each_block(
        [&](auto& batch) {
          fill(batch);
          sum += batch.checksum();
        },
        [&](std::uint64_t first, Projection result) {
          if (holder == 0) held = inputs_at(first + std::uint64_t{lane} * projected_vectors);
          const Projection own = lane == holder ? held : Projection{};
          found.add_input({block_.warp_sum(own.sum), block_.warp_sum(own.squares)});
          found.end_block(result);
          holder = (holder + 1) % block_.warp_threads();
        });
    return found.worst();
  }

  /// The sum of all ranks' projections of the block that starts here.
  DP_DETAIL_HOST_DEVICE Projection inputs_at(std::uint64_t first) const {
    Projection inputs;
    if (first >= task_.end) return inputs;
    in_batches(0, channel_.ranks(), 1, [&](auto& batch) {
      batch.each([&](unsigned k) {
        batch.vectors[k] =
            block_.load(projection_of(batch.number(k), task_.input_share(me_), first));
      });
      batch.each([&](unsigned k) {
        inputs.sum += recast<double>(batch.vectors[k].low);
        inputs.squares += recast<double>(batch.vectors[k].high);
      });
    });
    return inputs;
  }

  /// Whether this rank's result is right. For a sum it also gives the result's checksum.
  DP_DETAIL_HOST_DEVICE bool check(std::uint64_t& result_sum) {
    if (!has(task_.targets(), me_)) return true;
    if (is_reduction(task_.kind)) {
      block_.acquire();  // The projections must not be read ahead of that vote.
      std::uint64_t sum = 0;
      deviation_ = deviation([&](auto& batch) { batch.read(block_, bucket(me_)); }, sum);
      result_sum = channel_.total_of(sum);
      return !block_.any(deviation_ > 1);
    }
    bool intact = true;
    for (RankSet rest = task_.sources(); rest != 0; rest &= rest - 1) {
      const unsigned from = block_.lowest(rest);
      const std::uint64_t expected = channel_.shared().received[from].high;
      std::uint64_t sum = 0;
      in_batches(task_.begin + block_.thread(), task_.end, block_.threads(), [&](auto& batch) {
        batch.read(block_, bucket(from));
        sum += batch.checksum();
      });
      intact = channel_.total_of(sum) == expected && intact;
    }
    if (!intact) blame_nccl();
    return intact;
  }

  DP_DETAIL_HOST_DEVICE void commit() const {
    const bool gathers = has_output_shares(task_.kind);
    for (unsigned share = 0; share < (gathers ? channel_.ranks() : 1); ++share) {
      const Vector* from = bucket(gathers ? share : me_);
      in_batches(task_.begin + block_.thread(), task_.end, block_.threads(), [&](auto& batch) {
        batch.read(block_, from);
        task_.tensors.write(batch, 0, share);
      });
    }
    if (!channel_.leads()) return;
    // As in the blocking calls, an all-reduce counts as a reduction on one rank and a broadcast.
    const bool from_all = task_.kind == CollectiveKind::all_reduce
                              ? me_ == 0
                              : task_.kind != CollectiveKind::broadcast;
    const unsigned foreign_shares =
        from_all ? channel_.ranks() - 1 : (task_.sources() == only(me_) ? 0 : 1);
    channel_.shared().state.totals.nccl_bytes +=
        foreign_shares * task_.tensors.bytes_in(task_.begin, task_.end - task_.begin);
  }

  Channel<Block>& channel_;
  Block& block_;
  const Context& context_;
  const Task<Block>& task_;
  const Arguments& call_;
  unsigned me_;
  double deviation_ = 0;
};

}  // namespace dp::detail::protocol
