#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "dp/detail/execution/stream_tracker.hpp"
#include "dp/detail/values/host_move.hpp"

namespace dp::detail {

/// What an execution left behind. After a recoverable failure nothing is in flight.
struct Outcome {
  std::optional<Failure> failure;
  /// The latest gate whose commits were issued, and whether some of them were not.
  const GateStep* committed = nullptr;
  bool torn = false;
  double deviation = 0;  ///< The worst among the projections that were compared.
};

/// One run of an executable, on the calling thread. It issues the steps in order, each behind the
/// events that it needs, and waits for them all. A step for the CPU is put off until something
/// needs it, so that the GPUs stay ahead.
class Execution {
 public:
  Execution(const Workspace& workspace, NcclSession& nccl, KernelSession& kernels,
            Executable& executable, const Options& options, Outcome& outcome)
      : workspace_(workspace),
        executable_(executable),
        steps_(executable.plan().steps),
        most_busy_(options.max_busy_gpus),
        tracker_(workspace, nccl, kernels, executable, options.transfer_timeout),
        results_(executable.results()),
        outcome_(outcome) {}

  /// Keeps the outcome up to date, so that it tells what was committed even if this throws.
  void issue_and_wait() && {
    try {
      for (int step = 0; step < static_cast<int>(steps_.size()); ++step) issue(step);
      for (int stream = 0; stream < tracker_.streams(); ++stream) {
        if (on_host(stream)) do_host_steps(executable_.sequences()[stream].steps.back());
      }
      for (int stream = 0; stream < tracker_.streams(); ++stream) tracker_.await_all(stream);
      tracker_.check_calls();
    } catch (const StreamTracker::Failed& failed) {
      clean_up(failed.failure);
    } catch (const std::bad_alloc&) {
      if (clean_up({Failure::Kind::local, {}, 0, "the host ran out of memory"}).kind ==
              Failure::Kind::local &&
          commits_left_ == 0)
        throw;
    }
    outcome_.torn = commits_left_ > 0;
  }

 private:
  bool on_host(int stream) const { return executable_.sequences()[stream].stream == nullptr; }

  void issue(int index) {
    const Step& step = steps_[index];
    if (on_host(step.stream)) return;
    const PlanStream& stream = executable_.plan().streams[step.stream];
    const Queue queue = tracker_.queue(step.stream);
    const GateStep* gate = wait_on_host(index);

    tracker_.begin_step(step.stream, step.bytes);
    if (stream.runs_kernels() && executable_.position(index) == 0) {
      tracker_.expect(executable_.upload_table(workspace_.driver(), stream.rank, queue),
                      step.stream, false);
    }
    for (const int earlier : step.after) {
      const int other = steps_[earlier].stream;
      if (on_host(other) || tracker_.finished(other, executable_.position(earlier))) continue;
      const Event event =
          executable_.sequences()[other].stream->event(executable_.position(earlier));
      tracker_.expect(workspace_.driver().wait(queue, event), step.stream, false);
    }

    if (const auto* nccl = std::get_if<NcclStep>(&step.action)) {
      return add_to_nccl_group(*nccl, stream.rank, step.stream);
    }
    tracker_.expect(executable_.enqueue(workspace_, index, queue), step.stream, true);
    if (gate != nullptr) {
      if (std::exchange(outcome_.committed, gate) != gate) commits_left_ = gate->commits;
      --commits_left_;
      last_commit_ = index;
    }
    tracker_.end_step(step.stream);
  }

  void add_to_nccl_group(const NcclStep& step, int rank, int stream) {
    for (const NcclStep::Entry& entry : step.entries) {
      group_.push_back({rank, tracker_.queue(stream).stream, entry.call,
                        entry.from ? workspace_.address(*entry.from) : nullptr,
                        entry.to ? workspace_.address(*entry.to) : nullptr});
    }
    group_streams_.push_back(stream);
    if (!step.closes_group) return;
    executable_.plan().by_kernels ? tracker_.launch_kernels(group_, group_streams_)
                                  : tracker_.launch_nccl(group_);
    for (const int each : group_streams_) tracker_.end_step(each);
    group_.clear();
    group_streams_.clear();
  }

  /// Does the waiting that the host must do before a step. Returns the gate that it is behind.
  const GateStep* wait_on_host(int index) {
    const Step& step = steps_[index];
    // A copy with pageable memory blocks, with no deadline, until all before it is done.
    const bool blocks = !workspace_.staging_pinned() && uses_staging(step);
    const GateStep* gate = nullptr;
    for (const int earlier : step.after) {
      if (on_host(steps_[earlier].stream)) {
        do_host_steps(earlier);
        gate = std::get_if<GateStep>(&steps_[earlier].action);
      } else if (blocks) {
        await(earlier);
      }
    }
    tracker_.await(step.stream, executable_.position(index) - (blocks ? 1 : stream_window));
    if (most_busy_ > 0) limit_busy_gpus(tracker_.devices_of(step.stream));
    return gate;
  }

  static bool uses_staging(const Step& step) {
    const auto* copy = std::get_if<CopyStep>(&step.action);
    if (copy == nullptr) return std::holds_alternative<FetchStep>(step.action);
    const Place& end = copy->from.rank == host_rank ? copy->from : copy->to;
    return end.rank == host_rank && end.in_scratch;
  }

  void await(int step) { tracker_.await(steps_[step].stream, executable_.position(step)); }

  /// Up to and including `last`.
  void do_host_steps(int last) {
    const std::vector<int>& own = executable_.sequences()[steps_[last].stream].steps;
    std::byte* staging = workspace_.scratch(host_rank);
    for (; host_position_ <= executable_.position(last); ++host_position_) {
      const Step& step = steps_[own[host_position_]];
      for (const int earlier : step.after) await(earlier);
      if (const auto* action = std::get_if<MoveStep>(&step.action)) {
        for (const Move& move : action->moves) move_on_host(move, staging, results_[0].data());
      } else if (const auto* collect = std::get_if<CollectStep>(&step.action)) {
        std::memcpy(&result(collect->first), workspace_.address(collect->from), step.bytes);
      } else {
        check(std::get<GateStep>(step.action));
      }
    }
  }

  std::uint64_t& result(ResultWord which) { return results_[which.rank + 1][which.word]; }

  void check(const GateStep& gate) {
    tracker_.check_calls();
    for (const auto& [sent, received, transport] : gate.checks) {
      if (result(sent) == result(received) || executable_.ignores_checks()) continue;
      throw StreamTracker::Failed(Failure::mismatch(workspace_.device(sent.rank),
                                                    workspace_.device(received.rank), transport));
    }
    const Plan& plan = executable_.plan();
    for (const SumCheck& sums : gate.sum_checks) {
      outcome_.deviation =
          std::max(outcome_.deviation, deviation_of(sums, results_, plan.projected_bytes));
    }
    // NCCL is not at fault until that is confirmed, so it must not be aborted.
    if (outcome_.deviation > 1 && plan.checking == Checking::on && !executable_.ignores_checks()) {
      throw StreamTracker::Failed(
          {Failure::Kind::local, {}, 0, "NCCL's result is not the sum of its inputs"});
    }
  }

  /// Lets the GPUs that have been busy longest finish, until these fit under the cap.
  void limit_busy_gpus(const std::vector<Device>& devices) {
    for (const Device device : devices) {
      busy_.erase(std::remove(busy_.begin(), busy_.end(), device), busy_.end());
      busy_.push_back(device);
    }
    while (busy_.size() > std::max<std::size_t>(most_busy_, devices.size())) {
      for (int stream = 0; stream < tracker_.streams(); ++stream) {
        if (tracker_.idle(stream)) continue;
        const std::vector<Device> used = tracker_.devices_of(stream);
        if (std::count(used.begin(), used.end(), busy_.front()) != 0) tracker_.await_all(stream);
      }
      busy_.erase(busy_.begin());
    }
  }

  /// Returns the failure, which draining may have found to be a worse one.
  const Failure& clean_up(const Failure& cause) {
    // The failure may have been an upload's, and has left the checksums apart.
    executable_.forget_uploads();
    Failure& failure = outcome_.failure.emplace(tracker_.drain(cause));
    // A bucket that has replaced some ranks' inputs cannot be computed again, so the others must
    // get it too. Its commits follow each other, and what they read has passed the gate.
    while (commits_left_ > 0 && failure.recoverable()) {
      const Step& step = steps_[++last_commit_];
      const int rank = executable_.plan().streams[step.stream].rank;
      const Queue queue = tracker_.queue(step.stream);
      tracker_.begin_step(step.stream, step.bytes);
      const bool queued = executable_.upload_table(workspace_.driver(), rank, queue).ok() &&
                          executable_.enqueue(workspace_, last_commit_, queue).ok();
      failure = tracker_.drain(failure);
      if (!queued) break;
      --commits_left_;
    }
    executable_.forget_uploads();
    return failure;
  }

  const Workspace& workspace_;
  Executable& executable_;
  const std::vector<Step>& steps_;
  int most_busy_;
  StreamTracker tracker_;
  Results& results_;
  Outcome& outcome_;
  int commits_left_ = 0;
  int last_commit_ = -1;
  int host_position_ = 0;
  std::vector<NcclOperation> group_;
  std::vector<int> group_streams_;
  std::vector<Device> busy_;  // Least recently used first.
};

}  // namespace dp::detail
