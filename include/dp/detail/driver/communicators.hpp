#pragma once

#include <gsl/span>
#include <string>

#include "dp/detail/driver/status.hpp"
#include "dp/detail/values/nccl_call.hpp"
#include "dp/stream.hpp"

namespace dp::detail {

struct NcclLibrary {
  std::string problem;  ///< Why it cannot be used; empty if it can.
  std::string path;
  int version = 0;
  bool shares_gpus = false;   ///< It takes two ranks on one GPU.
  bool p2p_disabled = false;  ///< The user has told it to use no peer link.
  /// The user has told it to launch no rank's call until all ranks of the process have made theirs.
  bool launches_together = false;
};

struct NcclOperation {
  int rank = 0;
  Stream stream = nullptr;
  NcclCall call;
  const void* from = nullptr;  ///< Null for a receive.
  void* to = nullptr;          ///< Null for a send, and for a reduce off its root.
};

/// Non-blocking NCCL communicators, one per rank, for one thread at a time. No member waits for
/// another rank or for a GPU. The destructor calls nothing: what was not aborted leaks.
class Communicators {
 public:
  virtual ~Communicators() = default;

  /// Pending until the init, or the latest group, is complete on every rank; for a group that
  /// means enqueued, and only then may its streams be used. Afterwards, any asynchronous error.
  virtual Status poll() = 0;
  /// Issues one group, which is closed again whatever fails. Ok or pending means: poll.
  virtual Status launch(gsl::span<const NcclOperation> group) = 0;
  /// NCCL's own words on its latest failure, if it has any.
  virtual std::string last_message() = 0;

  /// Issues one rank's collective, outside any group. Ok or pending means: poll_rank. Threads of
  /// different ranks may be in these two members at once, but never beside any other member. They
  /// take NCCL 2.28.7, and a group that has completed. If no group has yet used the algorithm that
  /// NCCL picks, the launch stays pending until the other ranks have issued theirs.
  virtual Status launch_rank(const NcclOperation& operation) = 0;
  /// Pending until that rank's latest launch is enqueued. Afterwards, any asynchronous error. A
  /// rank may or may not learn of another's failure, but poll() does.
  virtual Status poll_rank(int rank) = 0;

  /// Tells every rank's kernels to stop, without the frees of an abort, which wait for all work on
  /// their GPUs. If it returns true NCCL launches nothing more, and its streams will drain. That
  /// takes NCCL 2.28.7, and a successful poll since the latest launch. An abort must still follow.
  virtual bool revoke() noexcept = 0;
  /// The same after a failure, unless a launch is still pending. Where NCCL itself holds the error,
  /// it could not survive the abort as well, so that does nothing and NCCL's memory leaks.
  virtual bool revoke_failed() noexcept { return false; }
  /// Starts aborting every rank on a helper thread, which outlives this object if it must.
  /// Aborted kernels leave partial output, and their streams report success. A second call starts
  /// an abort that could not begin, and otherwise does nothing.
  virtual void begin_abort() noexcept = 0;
  /// The same for a rank whose streams have drained, but NCCL first sends what it still holds for
  /// other machines. begin_abort() then does nothing.
  virtual void begin_close() noexcept { begin_abort(); }
  /// Pending until that is done. After a failure NCCL may still launch or write.
  virtual Status poll_abort() noexcept = 0;
};

}  // namespace dp::detail
