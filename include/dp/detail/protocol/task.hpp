#pragma once

#include <cstdint>

#include "dp/detail/protocol/accumulator.hpp"
#include "dp/detail/protocol/channel.hpp"
#include "dp/detail/protocol/tensors.hpp"

namespace dp::detail::protocol {

/// One channel's part of a call.
template <class Block>
struct Task : Roles {
  Tensors<Block> tensors;
  CollectiveKind kind;
  DType dtype;
  Reduction reduction;
  // The vectors that fall to this channel.
  std::uint64_t begin;
  std::uint64_t end;
  RankSet bypassed = 0;       ///< Arguments::bypassed.
  std::uint16_t divisor = 0;  ///< Arguments::divisor.
  bool through_host = false;  ///< Arguments::through_host.

  DP_DETAIL_HOST_DEVICE static Task of(Block& block, const Arguments& call,
                                       const Segment* segments) {
    const std::uint64_t begin = block.index() * call.per_channel;
    return {Roles::of(call.kind, call.root, call.context.layout.ranks),
            {block, segments, call.segment_count},
            call.kind,
            call.dtype,
            call.reduction,
            begin,
            std::min(begin + call.per_channel, call.vectors),
            call.bypassed,
            call.divisor,
            call.through_host != 0};
  }

  /// The ranks that have an input, and those that have an output.
  DP_DETAIL_HOST_DEVICE RankSet sources() const {
    return contributors != 0 ? contributors : owners;
  }
  DP_DETAIL_HOST_DEVICE RankSet targets() const { return receivers != 0 ? receivers : owners; }

  /// The share that concerns `rank`, on either side.
  DP_DETAIL_HOST_DEVICE unsigned input_share(unsigned rank) const {
    return has_input_shares(kind) ? rank : 0;
  }
  DP_DETAIL_HOST_DEVICE unsigned output_share(unsigned rank) const {
    return has_output_shares(kind) ? rank : 0;
  }

  /// Calls `visit` with what combines the contributors' vectors. Gradients' sums have their own.
  template <class Visit>
  DP_DETAIL_HOST_DEVICE void visit_reducer(Visit visit) const {
    if (!is_reduction(kind)) return visit(VectorCopy{});
    const bool sums = reduction == Reduction::sum || reduction == Reduction::mean;
    if (sums && dtype == DType::float32)
      return visit(VectorReduction<float>(dtype, reduction, divisor));
    if (sums && dtype == DType::bfloat16)
      return visit(VectorReduction<BFloat16>(dtype, reduction, divisor));
    if (sums && dtype == DType::float16)
      return visit(VectorReduction<Float16>(dtype, reduction, divisor));
    visit(VectorReduction<>(dtype, reduction, divisor));
  }

  /// Reduces the vectors from `first` up to `last` into `result`, in rank order. `fill(batch,
  /// rank)` fetches a contributor's.
  template <class Fill>
  DP_DETAIL_HOST_DEVICE DP_DETAIL_INLINED void reduce(Block& block, unsigned first, unsigned last,
                                                      Vector* result, Fill fill) const {
    visit_reducer([&](auto empty) {
      constexpr unsigned size = decltype(empty)::batch;
      in_batches<size>(first + block.thread(), last, block.threads(), [&](auto& batch) {
        std::array<decltype(empty), size> reducers;
        for (auto& reducer : reducers) reducer = empty;
        DP_DETAIL_ROLLED
        for (RankSet rest = contributors; rest != 0; rest &= rest - 1) {
          fill(batch, block.lowest(rest));
          batch.each([&](unsigned k) { reducers[k].add(batch.vectors[k]); });
        }
        batch.each([&](unsigned k) { batch.vectors[k] = reducers[k].result(); });
        batch.write(block, result);
      });
    });
  }

  /// Copies the input to the output on this rank.
  DP_DETAIL_HOST_DEVICE void copy_locally(Block& block) const {
    if (tensors.in_place()) return;
    in_batches(begin + block.thread(), end, block.threads(), [&](auto& batch) {
      tensors.read(batch, 0, 0);
      tensors.write(batch, 0, 0);
    });
  }
};

}  // namespace dp::detail::protocol
