#pragma once

#include "dp/detail/protocol/accumulator.hpp"
#include "dp/detail/protocol/tensors.hpp"

namespace dp::detail::protocol {

/// Multiplies every segment but the last by the number in that one, or in a mean divides them by
/// Arguments::divisor. It involves no other rank, and waits for nothing.
template <class Block>
DP_DETAIL_HOST_DEVICE void run_scale(Block& block, const Arguments& call, const Segment* segments) {
  const unsigned count = call.segment_count - 1;
  const Segment& factor = segments[count];
  std::uint64_t bits =
      factor.input != 0 ? Tensors<Block>(block, &factor, 1).read(0, 0).low : factor.stride_or_call;
  for (unsigned bytes = call.element_bytes; bytes < sizeof bits; bytes *= 2)
    bits |= bits << 8 * bytes;

  const Tensors<Block> tensors(block, segments, count);
  DP_DETAIL_ROLLED
  for (std::uint64_t i = block.index() * block.threads() + block.thread(); i < call.vectors;
       i += std::uint64_t{call.blocks} * block.threads()) {
    VectorReduction<> reducer(call.dtype, call.reduction, call.divisor);
    reducer.add(tensors.read(i, 0));
    if (call.reduction == Reduction::product) reducer.add({bits, bits});
    tensors.write(i, 0, reducer.result());
  }
}

}  // namespace dp::detail::protocol
