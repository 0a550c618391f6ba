#pragma once

#include <algorithm>
#include <exception>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "dp/detail/driver/await_frees.hpp"
#include "dp/detail/execution/executable.hpp"
#include "dp/detail/execution/failure.hpp"
#include "dp/detail/execution/kernel_session.hpp"
#include "dp/detail/execution/nccl_session.hpp"

namespace dp::detail {

/// Knows what an Execution has in flight on each stream. It waits for that under deadlines, works
/// out which link or library a failure is due to, and drains the streams afterwards.
class StreamTracker {
 public:
  /// Unwinds an Execution, and never leaves it.
  struct Failed : std::exception {
    explicit Failed(Failure cause) : failure(std::move(cause)) {}

    Failure failure;
  };

  StreamTracker(const Workspace& workspace, NcclSession& nccl, KernelSession& kernels,
                const Executable& executable, Duration timeout)
      : workspace_(workspace),
        driver_(workspace.driver()),
        nccl_(nccl),
        kernels_(kernels),
        executable_(executable),
        timeout_(timeout),
        states_(executable.sequences().size()) {}

  int streams() const { return static_cast<int>(states_.size()); }
  Queue queue(int stream) const { return executable_.sequences()[stream].stream->queue(); }
  bool idle(int stream) const { return finished(stream, issued(stream) - 1); }
  bool finished(int stream, int position) const { return position < states_[stream].finished; }

  /// Comes before the first call that queues anything for a step, so that a drain covers it.
  void begin_step(int stream, std::uint64_t bytes) {
    states_[stream].touched = true;
    bytes_ += bytes;
    nccl_touched_ = nccl_touched_ || kind(stream) == PlanStream::Kind::nccl;
  }

  /// Marks the end of the step just queued.
  void end_step(int stream) {
    const int position = issued(stream);
    if (has_event(stream, position)) {
      expect(driver_.record(queue(stream), executable_.sequences()[stream].stream->event(position)),
             stream, false);
    }
    ++states_[stream].issued;
  }

  void await(int stream, int position) {
    if (finished(stream, position)) return;
    const Duration limit = time_limit();
    const Status status = poll_for(driver_, limit, [&] {
      const Status own = query(stream, position);
      if (own.pending()) check_calls();
      return own;
    });
    if (status.pending()) throw Failed(timeout_failure(stream, limit));
    expect(status, stream, true);
    for (int& done = states_[stream].finished; done <= position; ++done) {
      bytes_ -= executable_.plan().steps[executable_.sequences()[stream].steps[done]].bytes;
    }
  }
  void await_all(int stream) { await(stream, issued(stream) - 1); }

  /// Returns once the group is on its streams; before that, later work could overtake it.
  void launch_nccl(const std::vector<NcclOperation>& group) {
    Communicators& communicators = nccl_.communicators();
    const std::shared_lock issuing(driver_.process().host_mutex());
    // NCCL connects when it first uses an algorithm or a peer, which can take as long as its init.
    const Duration limit = std::max(time_limit(), nccl_.limit());
    // Another thread's free of pinned memory may have stalled since the execution began. It
    // concerns every GPU, so any one tells.
    if (!frees_end_within(driver_, workspace_.device(0), limit)) {
      throw Failed(Failure::nccl_timeout(limit));
    }
    Status status = communicators.launch(group);
    if (status.ok() || status.pending()) {
      status = poll_for(driver_, limit, [&] { return communicators.poll(); });
    }
    if (status.pending()) throw Failed(Failure::nccl_timeout(limit));
    if (!status.ok()) throw Failed(failure(Failure::Kind::nccl_error, status, {}));
  }

  /// The same for dp's kernels. `streams` has each rank's.
  void launch_kernels(const std::vector<NcclOperation>& group, const std::vector<int>& streams) {
    if (kernels_.take_first_use()) {
      for (int rank = 0; rank < static_cast<int>(streams.size()); ++rank)
        expect(kernels_.initialise(rank, queue(streams[rank]).stream), streams[rank], false);
      for (const int stream : streams) {
        const Status status = drain(stream, time_limit());
        if (status.pending()) throw Failed(hang_failure(stream, time_limit()));
        expect(status, stream, false);
      }
    }
    // A free between two ranks' launches would wait for the first, and hold up the second.
    const std::shared_lock issuing(driver_.process().host_mutex());
    if (!frees_end_within(driver_, workspace_.device(0), time_limit())) {
      throw Failed({Failure::Kind::local, {}, 0, "a free of pinned memory held up dp's kernels"});
    }
    int rank = 0;
    const Status status = kernels_.launch(group, rank);
    if (!status.ok()) expect(status, streams[rank], false);
  }

  /// NCCL reports some errors only here, while its kernels wait for ever. dp's kernels report here
  /// that one has given up, which must stop the others before they outlast the host's deadline.
  void check_calls() {
    if (executable_.plan().by_kernels) {
      if (std::optional<Failure> failure = kernels_.failure()) throw Failed(std::move(*failure));
    }
    if (!nccl_touched_) return;
    const Status status = nccl_.communicators().poll();
    if (!status.ok() && !status.pending())
      throw Failed(failure(Failure::Kind::nccl_error, status, {}));
  }

  /// With `transfer`, the call concerned the stream's own work, and so its link or NCCL is the
  /// cause.
  void expect(Status status, int stream, bool transfer) {
    if (status.ok()) return;
    Failure::Kind cause = Failure::Kind::local;
    std::vector<Device> devices = devices_of(stream);
    if (transfer && devices.size() == 2) cause = Failure::Kind::link_error;
    if (transfer && kind(stream) == PlanStream::Kind::nccl) cause = Failure::Kind::nccl_error;
    throw Failed(failure(cause, status, std::move(devices)));
  }

  /// The GPUs that a stream keeps busy.
  std::vector<Device> devices_of(int stream) const {
    const PlanStream& which = executable_.plan().streams[stream];
    std::vector<Device> devices{workspace_.device(which.rank)};
    if (which.kind == PlanStream::Kind::link && workspace_.device(which.peer) != devices.front()) {
      devices.push_back(workspace_.device(which.peer));
    }
    return devices;
  }

  /// Leaves nothing in flight, since a late write could spoil a retry; or else returns a failure
  /// that says why it could not.
  Failure drain(Failure cause) {
    if (executable_.plan().by_kernels) kernels_.stop();
    if (!cause.recoverable()) return cause;
    if (cause.from_nccl() && !nccl_.stop(workspace_.nccl_queues())) return stuck_abort(cause);
    for (int stream = 0; stream < streams(); ++stream) {
      if (!states_[stream].touched) continue;
      const Duration limit = time_limit();
      Status status = drain(stream, limit);
      if (status.pending() && nccl_touched_ && nccl_.running()) {
        cause = Failure::nccl_timeout(limit);
        if (!nccl_.stop(workspace_.nccl_queues())) return stuck_abort(cause);
        status = drain(stream, limit);
      }
      if (status.pending()) return hang_failure(stream, limit);
      if (status.fatal()) return failure(Failure::Kind::fatal, status, {});
    }
    return cause.from_nccl() ? dead_gpu_or(cause) : cause;
  }

 private:
  struct StreamState {
    int issued = 0;
    int finished = 0;
    bool touched = false;
  };

  int issued(int stream) const { return states_[stream].issued; }
  PlanStream::Kind kind(int stream) const { return executable_.plan().streams[stream].kind; }

  /// Each wait has its own deadline, with time for all that may be queued ahead at 100 MiB/s.
  Duration time_limit() const {
    return timeout_ + std::chrono::milliseconds(10) * static_cast<std::int64_t>(bytes_ >> 20);
  }

  bool has_event(int stream, int position) const {
    const Executable::Sequence& sequence = executable_.sequences()[stream];
    return sequence.ends_with_event || position + 1 < static_cast<int>(sequence.steps.size());
  }

  Status query(int stream, int position) const {
    if (!has_event(stream, position)) return driver_.query_stream(queue(stream));
    return driver_.query_event(queue(stream).device,
                               executable_.sequences()[stream].stream->event(position));
  }

  /// Asks the stream, since the failure may have left a step without its event. An error that
  /// passes says nothing about whether the work is done.
  Status drain(int stream, Duration limit) const {
    return poll_for(driver_, limit, [&] {
      const Status status = driver_.query_stream(queue(stream));
      const bool settled = status.ok() || status.fatal() || status.is_cuda(cuda_code::unloading);
      return settled ? status : Status::cuda(cuda_code::not_ready, status.call);
    });
  }

  /// The stream of the earliest step that has not finished. All that it waits for is earlier, so it
  /// is the one that holds up the rest.
  int oldest_unfinished(int otherwise) const {
    int oldest = otherwise;
    auto earliest = static_cast<int>(executable_.plan().steps.size());
    for (int stream = 0; stream < streams(); ++stream) {
      int position = states_[stream].finished;
      while (position < issued(stream) && query(stream, position).ok()) ++position;
      if (position == issued(stream) || executable_.sequences()[stream].steps[position] > earliest)
        continue;
      earliest = executable_.sequences()[stream].steps[position];
      oldest = stream;
    }
    return oldest;
  }

  /// NCCL's spinning kernels can hold up any stream, so it is the likeliest cause; the drain after
  /// its abort shows whether something else hangs.
  Failure timeout_failure(int stream, Duration limit) const {
    return nccl_touched_ ? Failure::nccl_timeout(limit) : hang_failure(stream, limit);
  }

  /// Work that waits for a lost GPU stands still too, which is no fault of its own link or GPU.
  Failure hang_failure(int stream, Duration limit) const {
    for (int other = 0; other < streams(); ++other) {
      if (!states_[other].touched) continue;
      const Status status = driver_.query_stream(queue(other));
      if (status.fatal()) return failure(Failure::Kind::fatal, status, {});
    }
    return Failure::hang(devices_of(oldest_unfinished(stream)), limit);
  }

  /// NCCL reports a dead GPU as an error of its own, even one that had no part in the group.
  Failure dead_gpu_or(Failure cause) const {
    for (const Queue each : workspace_.nccl_queues()) {
      const Status status = driver_.query_stream(each);
      if (status.fatal()) return failure(Failure::Kind::fatal, status, {});
    }
    return cause;
  }

  Failure stuck_abort(const Failure& cause) const {
    return dead_gpu_or({Failure::Kind::hang,
                        {},
                        cause.code,
                        cause.what + ", and its abort failed or did not return"});
  }

  Failure failure(Failure::Kind kind, Status status, std::vector<Device> devices) const {
    return Failure::of_call(kind, status, std::move(devices), nccl_.explain(status));
  }

  const Workspace& workspace_;
  Driver& driver_;
  NcclSession& nccl_;
  KernelSession& kernels_;
  const Executable& executable_;
  Duration timeout_;
  std::vector<StreamState> states_;
  std::uint64_t bytes_ = 0;  // Queued, and not known to be done.
  bool nccl_touched_ = false;
};

}  // namespace dp::detail
