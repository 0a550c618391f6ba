#pragma once

#include <cstdint>

#include "dp/detail/protocol/accumulator.hpp"
#include "dp/detail/protocol/channel.hpp"
#include "dp/detail/protocol/tensors.hpp"

namespace dp::detail::protocol {

/// One channel's part of a call. Every kind of call is at most two moves: *contributors* give each
/// *owner* its part, which the owner reduces, and owners give what they have to the *receivers*.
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
template <class Block>
struct Task {
  Tensors<Block> tensors;
  CollectiveKind kind;
  DType dtype;
  Reduction reduction;
  RankSet contributors;
  RankSet owners;
  RankSet receivers;
  // The vectors that fall to this channel.
  std::uint64_t begin;
  std::uint64_t end;
  std::uint16_t divisor = 0;  ///< Arguments::divisor.
  bool through_host = false;  ///< Arguments::through_host.

  DP_DETAIL_HOST_DEVICE static Task of(Block& block, const Arguments& call,
                                       const Segment* segments) {
    const RankSet all = first_ranks(call.context.layout.ranks);
    const RankSet root = only(call.root);
    const CollectiveKind kind = call.kind;
    const bool from_root = kind == CollectiveKind::broadcast || kind == CollectiveKind::scatter;
    const bool to_root = kind == CollectiveKind::reduce || kind == CollectiveKind::gather;
    const std::uint64_t begin = block.index() * call.per_channel;
    return {{block, segments, call.segment_count},
            kind,
            call.dtype,
            call.reduction,
            has_output_shares(kind) ? 0 : (from_root ? root : all),
            all,
            has_input_shares(kind) ? 0 : (to_root ? root : all),
            begin,
            std::min(begin + call.per_channel, call.vectors),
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
