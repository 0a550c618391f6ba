#pragma once

#include <gsl/util>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "dp/detail/execution/executor.hpp"
#include "dp/detail/execution/protocol_memory.hpp"

namespace dp::detail {

/// NCCL as a Communicator uses it: each rank launches alone, ahead of a kernel that checks the
/// result. Any thread may call it. It has the session's communicators for as long as it
/// lives, so that nothing else can abort them, which would wait for kernels that are spinning.
class GuardedNccl {
 public:
  GuardedNccl(Executor& executor, const ProtocolMemory& memory)
      : executor_(executor),
        driver_(executor.driver()),
        memory_(memory),
        communicators_(executor.nccl().lend()) {}
  GuardedNccl(const GuardedNccl&) = delete;
  GuardedNccl& operator=(const GuardedNccl&) = delete;
  ~GuardedNccl() { executor_.nccl().take_back(std::move(communicators_)); }

  /// Makes NCCL connect each of its algorithms now, under a deadline. It does so on first use, and
  /// a rank that launches alone would then wait for the others' calls. `queues` has one for each of
  /// this process's ranks.
  static std::optional<Failure> connect(NcclSession& session, const ProtocolMemory& memory,
                                        const std::vector<Queue>& queues,
                                        std::uint64_t bucket_vectors, std::uint64_t least_bytes) {
    const std::uint64_t floats = bucket_vectors * sizeof(protocol::Vector) / sizeof(float);
    const std::uint64_t share = floats / memory.ranks() / 4 * 4;
    // It has no say in which algorithm a size gets, so it tries the least and the most that it
    // sends. A product takes the ring or the tree even where a sum would not.
    std::vector<NcclCall> calls{
        {CollectiveKind::broadcast, 0, floats, DType::float32, Reduction::sum},
        {CollectiveKind::all_reduce, 0, 4, DType::float32, Reduction::product}};
    const std::uint64_t most_divisor =
        std::max<std::uint64_t>(floats * sizeof(float) / least_bytes, 2);
    for (const std::uint64_t divisor : {std::uint64_t{1}, most_divisor}) {
      calls.push_back(
          {CollectiveKind::all_reduce, 0, floats / divisor, DType::float32, Reduction::sum});
      calls.push_back(
          {CollectiveKind::all_gather, 0, share / divisor, DType::float32, Reduction::sum});
      calls.push_back(
          {CollectiveKind::reduce_scatter, 0, share / divisor, DType::float32, Reduction::sum});
    }
    for (const NcclCall& call : calls) {
      std::vector<NcclOperation> group;
      for (const int rank : memory.own_ranks()) {
        group.push_back(operation_for(memory, rank, call, queues[group.size()].stream));
      }
      if (std::optional<Failure> failure = session.run(group, queues)) return failure;
    }
    return std::nullopt;
  }

  /// If NCCL is still in use, calls `pack`, queues the call behind it, and returns true. The guard
  /// must follow then, even if NCCL has refused the call.
  template <class Pack>
  bool launch(int rank, const NcclCall& call, Stream stream, Pack pack) {
    {
      const std::lock_guard lock(mutex_);
      if (!in_use_ || failed_launch_) return false;
    }
    // It waits if CUDA's queue is full, perhaps behind an NCCL kernel that only stop() can end.
    pack();
    const NcclOperation operation = operation_for(memory_, rank, call, stream);
    issue([&] { return communicators_->launch_rank(operation); }, executor_.nccl().limit(),
          [&] { return communicators_->poll_rank(operation.rank); });
    return true;
  }

  /// Queues a group of this process's one rank, unless NCCL is out of use. The kernel that looks at
  /// Control::nccl_failed must follow.
  void launch_group(const std::vector<NcclOperation>& group, Duration limit) {
    issue([&] { return communicators_->launch(group); }, limit,
          [&] {
            // The launch may wait behind a kernel that only stop() can end, which waits for it.
            const std::lock_guard lock(mutex_);
            return in_use_ ? communicators_->poll()
                           : Status::nccl(nccl_code::invalid_usage, "ncclGroupEnd");
          });
  }

  /// What has gone wrong in a launch, or with `polls` also since. It never waits.
  std::optional<Failure> failure(bool polls) {
    const std::lock_guard lock(mutex_);
    // While a rank is launching, no other NCCL call is allowed.
    if (!in_use_ || launching_ > 0) return std::nullopt;
    const Status status =
        failed_launch_ ? *failed_launch_ : (polls ? communicators_->poll() : Status{});
    if (status.ok()) return std::nullopt;
    if (status.pending()) {
      return failed_launch_ ? std::optional(Failure::nccl_timeout(executor_.nccl().limit()))
                            : std::nullopt;
    }
    const std::string words = communicators_->last_message();
    return Failure::of_call(
        Failure::Kind::nccl_error, status, {},
        explain(driver_, status) + (words.empty() ? "" : "; NCCL says: " + words));
  }

  bool has_failed_launch() {
    const std::lock_guard lock(mutex_);
    return failed_launch_.has_value();
  }

  /// Ends NCCL's kernels, running or queued, and launches no more. It never waits, and returns
  /// false if it has to be called again.
  bool stop() {
    const std::lock_guard lock(mutex_);
    if (std::exchange(in_use_, false)) fail_guards();
    if (stopped_ || launching_ > 0) return stopped_;
    // An abort frees memory, which waits for every kernel on the GPU and holds up their launches.
    // With several ranks here, one's kernel could then wait for ever for another's launch.
    const bool revoked =
        (!failed_launch_ && communicators_->poll().ok() && communicators_->revoke()) ||
        (memory_.own_ranks().size() > 1 && communicators_->revoke_failed());
    if (!revoked) communicators_->begin_abort();
    return stopped_ = true;
  }

  /// Lets NCCL send what its kernels have handed over, which an abort would drop. It never waits.
  /// No kernel may still run, and nothing else may be called afterwards.
  void close() {
    const std::lock_guard lock(mutex_);
    if (in_use_ && !failed_launch_) communicators_->begin_close();
  }

 private:
  template <class Launch, class Poll>
  void issue(Launch launch, Duration limit, Poll poll) {
    {
      const std::lock_guard lock(mutex_);
      if (!in_use_ || failed_launch_) return;
      ++launching_;
    }
    Status status;
    const auto end = gsl::finally([&] {
      const std::lock_guard lock(mutex_);
      --launching_;
      if (!status.ok() && !failed_launch_) failed_launch_ = status;
    });
    status = launch();
    if (status.ok() || status.pending()) status = poll_for(driver_, limit, poll);
    // What NCCL did not take must fail its check, however soon that runs.
    if (!status.ok()) fail_guards();
  }

  static NcclOperation operation_for(const ProtocolMemory& memory, int rank, const NcclCall& call,
                                     Stream stream) {
    auto* const bucket = reinterpret_cast<std::byte*>(memory.context(rank).bucket);
    std::byte* const share =
        bucket + (protocol::has_shares(call.kind) ? rank * call.elements * size_of(call.dtype) : 0);
    std::byte* to = call.kind == CollectiveKind::reduce_scatter ? share : bucket;
    if (call.kind == CollectiveKind::reduce && rank != call.peer) to = nullptr;
    return {rank - memory.own_ranks().front(), stream, call,
            call.kind == CollectiveKind::all_gather ? share : bucket, to};
  }

  /// A kernel that is stopped leaves a partial result and no error, so this must come first.
  void fail_guards() const {
    for (const int rank : memory_.own_ranks())
      memory_.tell(rank, &protocol::Control::nccl_failed, 1);
  }

  Executor& executor_;
  Driver& driver_;
  const ProtocolMemory& memory_;
  std::unique_ptr<Communicators> communicators_;
  std::mutex mutex_;
  int launching_ = 0;
  std::optional<Status> failed_launch_;
  bool in_use_ = true;
  bool stopped_ = false;
};

}  // namespace dp::detail
