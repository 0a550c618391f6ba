#pragma once

#include <c10/core/Stream.h>

#include <vector>

#include "dp/detail/modules/replica_group.hpp"
#include "tensors.hpp"

namespace dp::detail::libtorch {

using StreamList = std::vector<c10::Stream>;

/// Makes the later work on `stream` wait for the work now on `earlier`.
void order_after(c10::Stream stream, c10::Stream earlier);

/// A ReplicaGroup that takes LibTorch's tensors, knows nothing of autograd, and waits for the
/// current streams.
///
/// Every call blocks until its bytes have arrived, or its result holds its tensors until then. So
/// the allocator need not hear of dp's streams: a block's earlier users are on the current stream.
class TensorGroup : public ReplicaGroup {
 public:
  TensorGroup(Group& parent, const DeviceList& devices, Device other)
      : ReplicaGroup("dp::TorchDevices", devices, other, parent) {}

  Device device(std::size_t rank) const { return ranks()[rank]; }

  /// One for each different GPU among the ranks.
  StreamList current_streams() const;
  /// One for each rank.
  Streams native_streams() const;

  void broadcast(const TensorVector& sources, const TensorTable& targets) const;
  // The last replicas may have no part.
  void scatter(const at::Tensor& source, const TensorVector& parts, std::int64_t dim) const;
  void gather(const TensorVector& parts, const at::Tensor& output, std::int64_t dim) const;
  /// An undefined input counts as zeros.
  void reduce(const TensorTable& inputs, const TensorVector& outputs) const;

  /// A reduction that may still be running.
  struct Sum {
    TensorVector outputs;
    TensorVector sums;  ///< The outputs, or wider tensors that stand for them.
    TensorVector inputs;
    Work work;  ///< Last, so that its end waits before the tensors go.

    /// The outputs are complete once this has returned.
    void finish();
  };
  Sum start_reduce(const TensorTable& inputs, const TensorVector& outputs) const;

 private:
  Sum sum(const TensorTable& inputs, const TensorVector& outputs, bool in_background) const;
  TensorList padded(const TensorVector& parts, const TensorView& whole, std::int64_t dim) const;
};

}  // namespace dp::detail::libtorch
