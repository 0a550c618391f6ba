#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "dp/detail/driver/communicators.hpp"
#include "dp/detail/execution/failure.hpp"
#include "dp/detail/execution/protocol_memory.hpp"
#include "dp/detail/planning/router.hpp"

namespace dp::detail {

/// A Communicator's kernels as the blocking calls use them: they take the place of NCCL's in a
/// plan. They check their own bytes and go round a bad link by themselves. Any other failure ends
/// them at once, and leaves the retry to the host's copies. One thread at a time calls it.
class KernelSession {
 public:
  KernelSession(const DeviceList& ranks, const Options& options);

  /// What its memory may take of Options::staging_bytes, and of each rank's scratch memory. It is 0
  /// if the options rule the kernels out.
  std::uint64_t budget() const { return budget_; }
  std::uint64_t device_bytes() const { return memory_ ? memory_->device_bytes() : 0; }
  std::uint64_t pinned_bytes() const { return memory_ ? memory_->pinned_bytes() : 0; }
  bool in_use() const { return in_use_; }
  /// Whether a plan that was made after reserve() can still run.
  bool is_ready() const { return in_use_ && memory_; }

  // No kernel may be in flight during these three.

  /// Loads the kernels, which a first launch would do behind all of the GPU's other work, and
  /// forgets any failure.
  void open();
  void close();
  /// Gives it memory for the router's links. Without room for that it closes, and returns false.
  bool reserve(const Router& router);

  /// Whether initialise() must end on every rank before the next launch. It says so once.
  bool take_first_use() { return std::exchange(first_use_, false); }
  Status initialise(int rank, Stream stream) const { return memory_->initialise(rank, stream); }
  /// The group has the same calls for every rank, rank after rank. Sets `rank` if a launch fails.
  Status launch(const std::vector<NcclOperation>& group, int& rank) const;
  /// Ends the kernels that wait for others. The ranks are then out of step, so it goes out of use.
  void stop();

  /// Why some kernel has given up, if one has. It never waits.
  std::optional<Failure> failure() const;
  /// The links that the kernels have gone round.
  std::vector<Failure> bad_links() const;

 private:
  Driver& driver_;
  const DeviceList& ranks_;
  Options options_;  // With the budget for staging_bytes.
  std::uint64_t budget_ = 0;
  LaunchLimits limits_;
  std::unique_ptr<ProtocolMemory> memory_;
  bool in_use_ = false;
  bool first_use_ = false;
};

}  // namespace dp::detail
