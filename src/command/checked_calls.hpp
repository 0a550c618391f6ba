#pragma once

#include <vector>

#include "command/command.hpp"
#include "dp/communicator.hpp"
#include "dp/detail/driver/handles.hpp"

namespace dp::command {

/// What CheckedOperation is to a Replicator: one prepared, out-of-place call for each of this
/// process's ranks of a Communicator, with its own tensors and stream. The root is rank 0.
class CheckedCalls : public TestTensors {
 public:
  /// Works on tensors like the model's, of which a reduction takes the floating ones. Without a
  /// model it takes `bytes` of float32, rounded down to equal shares of at least one element. All
  /// processes give the same `salt`, which no earlier call has had.
  CheckedCalls(std::vector<Communicator> ranks, const Options& options, CollectiveKind kind,
               std::uint64_t bytes, TensorList model, std::uint64_t salt);

  /// Queues the calls `times` over from this thread, and only then waits for them. Returns how long
  /// the host took to queue them.
  std::chrono::duration<double> run(int times) const;
  /// The size of the largest array on one rank.
  std::uint64_t bytes() const { return bytes_; }

 private:
  std::vector<Communicator> ranks_;
  std::vector<OwnedStream> streams_;
  std::uint64_t bytes_ = 0;
  std::vector<PreparedCall> calls_;
};

}  // namespace dp::command
