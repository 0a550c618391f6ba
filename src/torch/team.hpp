#pragma once

#include <c10/core/Stream.h>

#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "dp/replicator.hpp"
#include "tensors.hpp"

namespace dp::detail::libtorch {

using StreamList = std::vector<c10::Stream>;

/// Makes the later work on `stream` wait for the work now on `earlier`.
void order_after(c10::Stream stream, c10::Stream earlier);

/// A Replicator that takes LibTorch's tensors, knows nothing of autograd, and waits for the current
/// streams. Its ranks are the members and then, if data comes from or goes to a GPU that is no
/// member, that GPU.
///
/// Every call blocks until its bytes have arrived. So the allocator need not hear of dp's streams:
/// a block's earlier users are on the current stream, and none of dp's work outlasts the call.
class Team {
 public:
  Team(const DeviceList& ranks, std::size_t members, const Options& options)
      : replicator_(ranks, options), members_(members) {}

  std::size_t size() const { return members_; }
  Device device(std::size_t rank) const { return replicator_.devices()[rank]; }
  Replicator& replicator() { return replicator_; }

  /// One for each different GPU among the ranks.
  StreamList current_streams() const;
  /// One for each rank.
  Streams native_streams() const;

  void broadcast(const TensorVector& sources, const TensorTable& targets);
  // The last members may have no part.
  void scatter(const at::Tensor& source, const TensorVector& parts, std::int64_t dim);
  void gather(const TensorVector& parts, const at::Tensor& output, std::int64_t dim);
  /// An undefined input counts as zeros.
  void reduce(const TensorTable& inputs, const TensorVector& outputs);

 private:
  TensorList padded(const TensorVector& parts, const TensorView& whole, std::int64_t dim) const;

  Replicator replicator_;
  std::size_t members_;
};

using TeamPtr = std::shared_ptr<Team>;

/// The teams that were used last. Starting one takes about as long as starting NCCL.
class Teams {
 public:
  static constexpr std::size_t capacity = 8;

  explicit Teams(Options options) : options_(std::move(options)) {}

  const Options& options() const { return options_; }
  /// The team of `members` that also reaches `other`.
  TeamPtr get(const DeviceList& members, Device other = Device::host());

 private:
  Options options_;
  std::mutex mutex_;
  std::list<TeamPtr> teams_;  // The latest first.
};

}  // namespace dp::detail::libtorch
