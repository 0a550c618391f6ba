#pragma once

#include <deque>
#include <map>
#include <vector>

#include "random.hpp"
#include "work.hpp"

namespace dp::detail::simulation {

inline constexpr Duration never = Duration::max();

/// `time + span`, or never if that overflows.
inline Duration later(Duration time, Duration span) {
  return span >= never - time ? never : time + span;
}

/// Owns the lanes and the clock. Only run_one() and pass() run a job that is not instant.
class Scheduler {
 public:
  Scheduler(const sim::Description& description, const sim::Model& model,
            sim::Statistics& statistics);

  Lane& open_lane(int gpu, bool callers, bool blocking);
  /// Its queued work still runs.
  void retire(Lane& lane);
  /// The lanes of a GPU that have work.
  const std::vector<Lane*>& active_lanes(int gpu) const { return active_[gpu]; }
  bool idle() const { return tasks_ == 0; }

  void push(Lane& lane, Task task);
  void push_wait(Lane& lane, Mark mark);
  /// Removes one of a job's blockers.
  void unblock(const JobPtr& job);
  /// Lets each lane pass the job on its own, unless it has already started.
  void cancel(const JobPtr& job);
  /// Work on these GPUs never finishes.
  void halt(GpuSet gpus) { halted_ |= gpus; }

  Duration now() const { return statistics_.time; }
  /// Runs one job that needs no waiting for; false if there is none.
  bool run_one();
  /// Whether anything will happen by time alone.
  bool has_future() const { return !timers_.empty() || !streaming_.empty(); }
  /// Moves the clock to the next such moment, or to `limit` if that is sooner.
  void pass(Duration limit);
  /// Grows whenever a task finishes.
  std::uint64_t progress() const { return progress_; }

 private:
  // The order of work.
  void pop(Lane& lane);
  void examine(Lane& lane);
  void settle();
  void arrive(const JobPtr& job);
  void complete(const JobPtr& job);
  void count_busy(GpuSet gpus, int change);

  // Its timing.
  void start(const JobPtr& job);
  JobPtr pick();
  void expire_timers();
  Duration next_flow_end();
  void advance_flows(Duration span);

  const sim::Model& model_;
  sim::Statistics& statistics_;
  const bool timed_;
  Random random_;

  std::deque<Lane> lanes_;
  std::vector<Lane*> spare_;
  std::vector<std::vector<Lane*>> active_;
  std::vector<Lane*> stirred_;  // Lanes whose first task has not been examined.
  std::vector<int> busy_;
  GpuSet halted_ = 0;
  std::uint64_t tasks_ = 0;
  std::uint64_t progress_ = 0;

  std::vector<JobPtr> ready_;
  std::multimap<Duration, JobPtr> timers_;
  std::vector<JobPtr> streaming_;
  std::vector<double> rates_;  // Of the flows of streaming_, in order; empty when out of date.
};

}  // namespace dp::detail::simulation
