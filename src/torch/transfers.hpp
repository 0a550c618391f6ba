#pragma once

#include <cstdint>
#include <vector>

#include "dp/torch/comm.hpp"
#include "tensor_group.hpp"

// Transfers that allocate their results and take part in autograd. The backward of each is another
// of them, so they can be differentiated any number of times. Their arguments have been checked.

namespace dp::detail::libtorch {

/// Whether autograd records what is computed from these.
bool tracked(const TensorVector& inputs);

/// An undefined source gives undefined copies.
TensorTable broadcast_tracked(const TensorGroup& group, const TensorVector& sources);

/// Makes the gradients of `copies` flow to those `sources` that need one, summed `bucket_bytes` at
/// a time, or with 0 all at once. The link lasts through any number of backward passes, and holds
/// the streams that are current now.
///
/// A bucket starts once all ranks have its gradients, except in the first backward pass. In that
/// one autograd's other threads allocate and load kernels, which can wait for a half-launched NCCL
/// group that in turn waits for them.
void link_copies(const TensorGroup& group, const TensorVector& sources, const TensorTable& copies,
                 std::uint64_t bucket_bytes);

/// Undefined inputs count as zeros, but a row of nothing else gives an undefined sum.
TensorVector reduce_tracked(const TensorGroup& group, const TensorTable& inputs,
                            const std::vector<TensorSpec>& specs, Device destination);

/// The last replicas may go without a size, or a part.
TensorVector scatter_tracked(const TensorGroup& group, const at::Tensor& source,
                             const std::vector<std::int64_t>& sizes, std::int64_t dim);
at::Tensor gather_tracked(const TensorGroup& group, const TensorVector& parts, std::int64_t dim,
                          Device destination);

/// At least one size, and at most `parts`.
std::vector<std::int64_t> chunk_sizes(std::int64_t extent, std::size_t parts, Chunking chunking);

}  // namespace dp::detail::libtorch
