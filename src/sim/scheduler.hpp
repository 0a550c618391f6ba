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

/// Work that sleeps until memory changes, or until a deadline.
class Sleepers {
 public:
  /// Queues what can go on. Without `thoroughly` it may miss what host threads have stored.
  virtual void wake(bool thoroughly) = 0;
  /// The first deadline. That of a wait which a host thread could end counts only `with_host`.
  virtual Duration next_deadline(bool with_host) const = 0;

 protected:
  ~Sleepers() = default;
};

/// Owns the streams and the clock. Only run_one(), pass() and spend() run a job that is not
/// instant.
class Scheduler {
 public:
  Scheduler(const sim::Description& description, const sim::Model& model,
            sim::Statistics& statistics);

  SimStream& open_stream(int gpu, bool callers, bool blocking);
  /// Frees the stream for reuse once its queued work has run.
  void retire(SimStream& stream);
  /// The streams of a GPU that have work.
  const std::vector<SimStream*>& active_streams(int gpu) const { return active_[gpu]; }
  bool idle() const { return tasks_ == 0; }

  void push(SimStream& stream, Task task);
  void push_wait(SimStream& stream, Mark mark);
  /// Removes one of a job's blockers.
  void unblock(const JobPtr& job);
  /// Lets each stream pass the job on its own, unless it has already started.
  void cancel(const JobPtr& job);
  /// From now on, no work on these GPUs finishes.
  void halt(GpuSet gpus) { halted_ |= gpus; }

  /// `is_shared(gpu)` says whether dp's work has to take turns there with another program's.
  void share_gpus_if(std::function<bool(int)> is_shared) { is_shared_ = std::move(is_shared); }
  /// Whether dp keeps a time slice there when it has no work. Gives the time less dp's waits there.
  Duration keep_slices(int gpu, bool keep) {
    slices_[gpu].kept = keep;
    return now() - slices_[gpu].waited;
  }

  Duration now() const { return statistics_.time; }
  /// Runs one job that needs no waiting for; false if there is none.
  bool run_one();
  /// Whether anything will happen by time alone.
  bool has_future() const {
    return !timers_.empty() || !transferring_.empty() || next_deadline(false) != never;
  }
  /// Whether nothing will, but a kernel waits for what a host thread may yet do.
  bool awaits_host() const { return !has_future() && next_deadline(true) != never; }
  void add_sleepers(Sleepers& sleepers) { sleepers_.push_back(&sleepers); }
  /// Moves the clock to the next timer or end of a transfer, or to `limit` if that is sooner.
  void pass(Duration limit);
  /// In the timed schedule, lets work run while the host is busy for so long. A driver call does
  /// this before it looks at the machine, which may change meanwhile.
  void spend(Duration host_time);
  /// Grows whenever a task finishes.
  std::uint64_t progress() const { return progress_; }

 private:
  struct Slices {
    Duration end{};  ///< Of dp's current or next one.
    Duration waited{};
    bool kept = false;
  };

  // The order of work.
  void pop(SimStream& stream);
  void examine(SimStream& stream);
  void examine_all();
  void arrive(const JobPtr& job);
  void complete(const JobPtr& job);
  void count_busy(GpuSet gpus, int change);

  // The timing of work.
  void start(const JobPtr& job);
  Duration wait_for_slices(const Job& job);
  JobPtr pick();
  void expire_timers();
  Duration next_deadline(bool with_host) const;
  Duration next_flow_end();
  void advance_flows(Duration span);
  /// The same as pass(), but it does not stop at a sleeper's deadline.
  void advance_clock(Duration limit);

  const sim::Model& model_;
  sim::Statistics& statistics_;
  const bool timed_;
  Random random_;

  std::deque<SimStream> streams_;
  std::vector<SimStream*> spare_;
  std::vector<std::vector<SimStream*>> active_;
  std::vector<SimStream*> unexamined_;  // Streams whose first task has not been examined.
  std::vector<int> busy_;
  std::vector<Slices> slices_;  // By GPU.
  std::function<bool(int)> is_shared_;
  GpuSet halted_ = 0;
  std::uint64_t tasks_ = 0;
  std::uint64_t progress_ = 0;

  std::vector<Sleepers*> sleepers_;
  std::vector<JobPtr> ready_;
  std::multimap<Duration, JobPtr> timers_;
  std::vector<JobPtr> transferring_;
  std::vector<double> rates_;  // Of the flows of transferring_, in order; empty when out of date.
};

}  // namespace dp::detail::simulation
