#pragma once

#include "dp/detail/protocol/task.hpp"

namespace dp::detail::protocol {

/// What a rank's GPU does around NCCL's messages between machines. No step waits for anything.
///
/// NCCL only moves bytes there. A header goes ahead of each message and says which call it belongs
/// to and what its checksums are, so that nothing wrong is used.
template <class Block>
class NetworkSteps {
 public:
  DP_DETAIL_HOST_DEVICE NetworkSteps(Channel<Block>& channel, const Arguments& call,
                                     const Segment* segments)
      : channel_(channel),
        block_(channel.block()),
        call_(call),
        network_(call.network),
        segments_(segments),
        is_first_(channel.leads() && channel.number() == 0) {}

  /// Without `fine`, an earlier kernel has failed.
  DP_DETAIL_HOST_DEVICE bool run(bool fine) {
    if (network_.step == NetworkStep::write_headers) {
      write_headers(fine);
    } else if (fine && network_.step == NetworkStep::check_headers) {
      return check_headers();
    } else if (fine) {
      network_.step == NetworkStep::reduce ? reduce() : copy();
    }
    return fine;
  }

 private:
  template <unsigned Size, class Load, class Use>
  DP_DETAIL_HOST_DEVICE void for_each_vector(std::uint64_t count, Load load, Use use) const {
    // Each block starts where a warp's loads are aligned.
    const std::uint64_t length = groups_of(std::uint64_t{32} * call_.blocks, count) * 32;
    const std::uint64_t first = block_.index() * length;
    in_batches<Size>(first + block_.thread(), std::min(first + length, count), block_.threads(),
                     [&](auto& batch) {
                       batch.each([&](unsigned k) { batch.vectors[k] = load(batch.number(k)); });
                       batch.in_turn(use);
                     });
  }

  /// Between the caller's tensors and the ranks' parts of the bucket.
  DP_DETAIL_HOST_DEVICE void copy() const {
    const Tensors<Block> tensors(block_, segments_, call_.segment_count);
    const bool packs = network_.step == NetworkStep::pack;
    const bool by_share = packs ? has_input_shares(call_.kind) : has_output_shares(call_.kind);
    const std::uint32_t part = network_.part_vectors;
    const auto part_of = [&](std::uint64_t i) { return static_cast<std::uint32_t>(i) / part; };
    const auto in_bucket = [&](std::uint64_t i) {
      const std::uint64_t place = block_.read(network_.places + network_.first_part + part_of(i));
      return call_.context.bucket + ((place - part_of(i)) * part + i);
    };
    const auto share_of = [&](std::uint64_t i) { return by_share ? part_of(i) : 0; };
    for_each_vector<batch_size>(
        call_.vectors,
        [&](std::uint64_t i) {
          return packs ? tensors.read(i - std::uint64_t{share_of(i)} * part, share_of(i))
                       : block_.read(in_bucket(i));
        },
        [&](std::uint64_t i, Vector vector) {
          packs ? block_.write(in_bucket(i), vector)
                : tensors.write(i - std::uint64_t{share_of(i)} * part, share_of(i), vector);
        });
  }

  /// Each segment's input is one machine's result, and the first one's output gets them all.
  DP_DETAIL_HOST_DEVICE void reduce() const {
    for_each_vector<1>(
        call_.vectors,
        [&](std::uint64_t i) {
          VectorReduction<> reducer(call_.dtype, call_.reduction, call_.divisor);
          DP_DETAIL_ROLLED
          for (unsigned machine = 0; machine < call_.segment_count; ++machine)
            reducer.add(Tensors<Block>(block_, segments_ + machine, 1).read(i, 0));
          return reducer.result(network_.multiplier);
        },
        [&](std::uint64_t i, Vector vector) {
          Tensors<Block>(block_, segments_, 1).write(i, 0, vector);
        });
  }

  /// Calls `use(number, checksum)` on the leading thread, for each of the message's ranges that
  /// falls to this block.
  template <class Use>
  DP_DETAIL_HOST_DEVICE void for_each_range(Segment message, Use use) const {
    message.input |= message.output;
    const Tensors<Block> bytes(block_, &message, 1);
    const std::uint64_t vectors = call_.checks_nccl != 0 ? vectors_in(message.bytes) : 0;
    const std::uint64_t length = checked_range(vectors);
    for (unsigned range = block_.index(); range * length < vectors; range += call_.blocks) {
      std::uint64_t sum = 0;
      const std::uint64_t start = range * length;
      in_batches(block_.thread(), std::min(length, vectors - start), block_.threads(),
                 [&](auto& batch) {
                   bytes.read(batch, start, 0);
                   sum += batch.checksum();
                 });
      sum = channel_.total_of(sum);
      if (channel_.leads()) use(range, sum);
    }
  }

  DP_DETAIL_HOST_DEVICE void put(CallId& place, CallId id) const {
    block_.store(&place.call, id.call);
    block_.store(&place.hash, id.hash);
    block_.store(&place.tag, id.tag);
  }

  /// NCCL is queued behind this even after a failure, and must then send no header that holds.
  DP_DETAIL_HOST_DEVICE void write_headers(bool fine) const {
    for (unsigned i = 0; i < call_.segment_count; ++i) {
      const Segment& message = segments_[i];
      NetworkMessage& entry = network_.messages[message.position];
      if (is_first_) {
        const CallId id = CallId::of(message.stride_or_call, call_.hash);
        block_.store(&entry.peer, std::uint64_t{message.peer});
        put(entry.own, id);
        put(entry.header.id, fine && message.sending != 0 ? id : CallId{});
      }
      if (!fine || message.sending == 0) continue;
      for_each_range(message, [&](unsigned range, std::uint64_t sum) {
        block_.store(&entry.header.sums[range], sum);
      });
    }
    if (!is_first_ || !fine || network_.message_count == 0) return;
    NetworkStatus& status = call_.context.status->network;
    block_.store(&status.messages, std::uint64_t{network_.message_count});
    block_.store(&status.waits_for_callers, std::uint64_t{network_.waits_for_callers});
    block_.release();  // The host reads the entries once it sees this.
    block_.store(&status.started, block_.load(&status.finished) + 1);
  }

  DP_DETAIL_HOST_DEVICE bool check_headers() {
    // NCCL's kernels leave no error when they are stopped.
    bool fine = !channel_.leads() || block_.load(&channel_.control().nccl_failed) == 0 ||
                channel_.fail(Cause::stopped, 0);
    if (!channel_.agree(fine)) return false;
    for (unsigned i = 0; i < call_.segment_count; ++i) {
      const Segment& message = segments_[i];
      if (message.sending != 0) continue;
      const MessageHeader& header = network_.messages[message.position].header;
      bool intact = !channel_.leads() || block_.load(&header.id.tag) ==
                                             CallId::of(message.stride_or_call, call_.hash).tag;
      for_each_range(message, [&](unsigned range, std::uint64_t sum) {
        intact = intact && block_.load(&header.sums[range]) == sum;
      });
      if (is_first_) channel_.shared().state.totals.nccl_bytes += message.bytes;
      if (intact || !fine) continue;
      block_.store(&channel_.status().witness, std::uint64_t{message.peer});
      fine = channel_.fail(Cause::network, 0);
    }
    if (!channel_.agree(fine)) return false;
    if (!is_first_ || network_.message_count == 0) return true;
    channel_.shared().state.totals.exchanges += network_.counts_exchange;
    NetworkStatus& status = call_.context.status->network;
    block_.store(&status.finished, block_.load(&status.started));
    return true;
  }

  Channel<Block>& channel_;
  Block& block_;
  const Arguments& call_;
  const NetworkArguments& network_;
  const Segment* segments_;
  bool is_first_;  // The leading thread of the launch's first block.
};

}  // namespace dp::detail::protocol
