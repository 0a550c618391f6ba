#pragma once

#include "dp/detail/protocol/copy_steps.hpp"
#include "dp/detail/protocol/task.hpp"

namespace dp::detail::protocol {

/// The kernel of one of the CopySteps. It touches only its own GPU's memory, apart from the first
/// channel's barrier, so the other blocks end at once and leave the GPU to other work.
///
/// Each channel takes a part of every piece, and checks that part before it uses it. The host is
/// the last resort, so a wrong checksum is final.
///
/// A pieces kernel follows the last step. If some rank queued no copies, as in a graph, the steps
/// do nothing and that kernel carries the call.
template <class Block>
class CopyRoute {
 public:
  DP_DETAIL_HOST_DEVICE CopyRoute(Channel<Block>& channel, const Task<Block>& task,
                                  const Arguments& call)
      : channel_(channel),
        block_(channel.block()),
        task_(task),
        call_(call),
        steps_(call.context.layout, call),
        me_(channel.rank()) {}

  /// Whether every rank has queued the copies. The first step finds that out, for later kernels.
  DP_DETAIL_HOST_DEVICE static bool carries(Block& block, const Arguments& call) {
    return call.copy_piece != 0 && block.read(&call.context.states->all_launched) != 0;
  }

  DP_DETAIL_HOST_DEVICE bool run() {
    const unsigned step = call_.copy_step;
    if (step != 0 && !carries(block_, call_)) return true;
    // The first step writes no output, since the ranks' calls may yet differ.
    if (step == 1 && has(task_.receivers & ~steps_.receivers(), me_)) task_.copy_locally(block_);
    if (steps_.contributes(me_, step)) contribute(step);
    if (steps_.exists(steps_.owned(step)) && !own(steps_.owned(step))) return false;
    if (has(steps_.receivers(), me_) && steps_.exists(steps_.received(step)) &&
        !receive(steps_.received(step))) {
      return false;
    }
    // The next call's checksums must differ from what this one leaves in the outboxes.
    if (step + 1 == steps_.count()) channel_.next_step();
    if (channel_.number() != 0) return true;
    RankSet launchers = 0;
    const Wait wait = step == 0 ? channel_.arrival() : channel_.between_kernels();
    if (!channel_.meet(call_.hash, true, wait, launchers, [] {})) return false;
    if (channel_.leads()) channel_.shared().state.all_launched = launchers == channel_.members();
    return true;
  }

 private:
  /// This channel's vectors of one owner's piece.
  struct Part {
    std::uint64_t first;  ///< Of the piece, in the tensors.
    unsigned begin;
    unsigned end;
  };

  DP_DETAIL_HOST_DEVICE Part part_of(unsigned chunk, unsigned owner) const {
    const unsigned length = steps_.length_of(chunk, owner);
    const unsigned each = (length + 8 * call_.blocks - 1) / (8 * call_.blocks) * 8;
    const unsigned begin = std::min(channel_.number() * each, length);
    return {steps_.first_of(chunk, owner), begin, std::min(begin + each, length)};
  }
  template <class Use>
  DP_DETAIL_HOST_DEVICE void in_batches_of(const Part& part, Use use) const {
    in_batches(part.begin + block_.thread(), part.end, block_.threads(), use);
  }

  // These take an area's place in the bucket.
  DP_DETAIL_HOST_DEVICE Vector* piece_in(unsigned area) const {
    return call_.context.bucket + area + CopySteps::header_vectors(call_.context.layout);
  }
  DP_DETAIL_HOST_DEVICE std::uint64_t* checksum_in(unsigned area) const {
    return &call_.context.bucket[area + channel_.number()].low;
  }

  /// It also depends on the call, the chunk and both ends, so that no stale copy passes.
  DP_DETAIL_HOST_DEVICE std::uint64_t checksum(std::uint64_t own_sum, unsigned chunk, unsigned from,
                                               unsigned to) const {
    const std::uint64_t place = (std::uint64_t{chunk} * most_ranks + from) * most_ranks + to;
    return channel_.total_of(own_sum) + hash64(channel_.steps(), place);
  }

  /// Fills the area for `to` with what `fill(batch)` gives.
  template <class Fill>
  DP_DETAIL_HOST_DEVICE void send(unsigned chunk, unsigned to, const Part& part, Fill fill) const {
    const unsigned area = steps_.outgoing(me_, to);
    std::uint64_t sum = 0;
    in_batches_of(part, [&](auto& batch) {
      fill(batch);
      batch.write(block_, piece_in(area));
      sum += batch.checksum();
    });
    sum = checksum(sum, chunk, me_, to);
    if (channel_.leads()) block_.write(checksum_in(area), sum);
  }

  /// Checks and counts the piece that `from` put in its area for `to`, and that is now in `area`.
  DP_DETAIL_HOST_DEVICE bool accept(unsigned chunk, unsigned from, unsigned to, unsigned area) {
    const Part part = part_of(chunk, to);
    std::uint64_t sum = 0;
    in_batches_of(part, [&](auto& batch) {
      batch.read(block_, piece_in(area));
      sum += batch.checksum();
    });
    if (checksum(sum, chunk, from, to) != block_.read(checksum_in(area)))
      return channel_.fail(Cause::host_corrupt, from);
    if (channel_.leads()) {
      channel_.shared().state.totals.host_bytes +=
          task_.tensors.bytes_in(part.first + part.begin, part.end - part.begin);
    }
    return true;
  }

  DP_DETAIL_HOST_DEVICE void contribute(unsigned chunk) const {
    DP_DETAIL_ROLLED
    for (RankSet rest = channel_.others(); rest != 0; rest &= rest - 1) {
      const unsigned owner = block_.lowest(rest);
      const Part part = part_of(chunk, owner);
      send(chunk, owner, part,
           [&](auto& batch) { task_.tensors.read(batch, part.first, task_.input_share(owner)); });
    }
  }

  /// Makes this rank's result. A reduced one goes to the output at once.
  DP_DETAIL_HOST_DEVICE bool own(unsigned chunk) {
    const Part part = part_of(chunk, me_);
    Vector* const result = piece_in(steps_.outgoing(me_, me_));
    const bool reduces = task_.contributors != 0;
    DP_DETAIL_ROLLED
    for (RankSet rest = task_.contributors & channel_.others(); rest != 0; rest &= rest - 1) {
      const unsigned from = block_.lowest(rest);
      if (!accept(chunk, from, me_, steps_.contribution(from))) return false;
    }
    if (reduces) {
      task_.reduce(block_, part.begin, part.end, result, [&](auto& batch, unsigned from) {
        from == me_ ? task_.tensors.read(batch, part.first, task_.input_share(me_))
                    : batch.read(block_, piece_in(steps_.contribution(from)));
      });
      block_.sync();
    }
    const bool keeps = reduces && (task_.receivers == 0 || has(steps_.receivers(), me_));
    send(chunk, me_, part, [&](auto& batch) {
      reduces ? batch.read(block_, result) : task_.tensors.read(batch, part.first, 0);
      if (keeps) task_.tensors.write(batch, part.first, 0);
    });
    return true;
  }

  DP_DETAIL_HOST_DEVICE bool receive(unsigned chunk) {
    DP_DETAIL_ROLLED
    for (RankSet rest = task_.contributors != 0 ? channel_.others() : task_.owners; rest != 0;
         rest &= rest - 1) {
      const unsigned from = block_.lowest(rest);
      if (from != me_ && !accept(chunk, from, from, steps_.result(from))) return false;
      const Part part = part_of(chunk, from);
      in_batches_of(part, [&](auto& batch) {
        from == me_ ? task_.tensors.read(batch, part.first, 0)
                    : batch.read(block_, piece_in(steps_.result(from)));
        task_.tensors.write(batch, part.first, task_.output_share(from));
      });
    }
    return true;
  }

  Channel<Block>& channel_;
  Block& block_;
  const Task<Block>& task_;
  const Arguments& call_;
  CopySteps steps_;
  unsigned me_;
};

}  // namespace dp::detail::protocol
