#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "dp/detail/api/arguments.hpp"

// LibTorch's devices and tensors as dp sees them. GPUs are whatever LibTorch calls its accelerator,
// and only its device-neutral interfaces are used, so the adapter needs none of CUDA's headers.

namespace dp::detail::libtorch {

using TensorVector = std::vector<at::Tensor>;
/// [rank][row].
using TensorTable = std::vector<TensorVector>;

c10::Device torch_device(Device device);
/// Refuses what is neither the CPU nor a GPU. A GPU without an index is the current one.
Device dp_device(c10::Device device, const ArgumentName& name);
/// For a tensor that has passed check_dense.
Device location_of(const at::Tensor& tensor);

/// Refuses a tensor that is not plain strided memory on the CPU or a GPU.
void check_dense(const at::Tensor& tensor, const ArgumentName& name);
/// The index that `dim` stands for, or a refusal.
std::int64_t wrap_dim(const at::Tensor& tensor, std::int64_t dim, const ArgumentName& name);

/// The tensor, or a copy of it if its memory does not hold its values, as with a lazy conjugate.
at::Tensor resolved(const at::Tensor& tensor);
/// A dtype that dp lacks appears as an integer of its size, which is all that a copy needs.
TensorView view_of(const at::Tensor& tensor);
/// The other way round. The result keeps `owner` alive.
at::Tensor tensor_over(const TensorView& view, at::ScalarType dtype, std::shared_ptr<void> owner);

c10::Stream current_stream(Device device);

/// The lists of a table, end to end.
TensorVector flattened(const TensorTable& table);

/// A tensor without its memory.
struct TensorSpec {
  /// Without gaps, and with its dimensions in the same memory order as `like`'s.
  explicit TensorSpec(const at::Tensor& like);
  /// The same with another extent along `dim`.
  TensorSpec(const at::Tensor& like, std::int64_t dim, std::int64_t extent);

  at::Tensor allocate(Device device) const;

  Shape sizes;
  Strides strides;
  at::ScalarType dtype;
};

/// Cuts a list into runs [first, second) of at most `bytes` each, or of one tensor. 0 is no limit.
std::vector<std::pair<std::size_t, std::size_t>> buckets_of(const TensorVector& tensors,
                                                            std::uint64_t bytes);

template <class T>
std::vector<T> slice(const std::vector<T>& items, std::pair<std::size_t, std::size_t> run) {
  return {items.begin() + run.first, items.begin() + run.second};
}

}  // namespace dp::detail::libtorch
