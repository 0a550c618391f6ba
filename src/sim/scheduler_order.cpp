#include <algorithm>

#include "gauge.hpp"
#include "scheduler.hpp"

namespace dp::detail::simulation {

Scheduler::Scheduler(const sim::Description& description, const sim::Model& model,
                     sim::Statistics& statistics)
    : model_(model),
      statistics_(statistics),
      timed_(description.schedule == sim::Schedule::timed),
      random_(description.seed ^ 0x5c4ed01eU),
      active_(description.topology.gpus.size()),
      busy_(active_.size()) {}

Lane& Scheduler::open_lane(int gpu, bool callers, bool blocking) {
  if (spare_.empty()) spare_.push_back(&lanes_.emplace_back());
  Lane& lane = *spare_.back();
  spare_.pop_back();
  lane.gpu = gpu;
  lane.callers = callers;
  lane.blocking = blocking;
  lane.capturing = lane.retired = false;
  lane.priority = random_.next();
  return lane;
}

void Scheduler::retire(Lane& lane) {
  if (lane.nccl_launches > 0) return;  // NCCL will still write to it, so it is never reused.
  lane.retired = true;
  if (lane.tasks.empty()) spare_.push_back(&lane);
}

void Scheduler::count_busy(GpuSet gpus, int change) {
  for (int gpu = 0; gpus != 0; ++gpu, gpus >>= 1) {
    if ((gpus & 1) == 0) continue;
    if (busy_[gpu] == 0) take(statistics_.busy_gpus);
    busy_[gpu] += change;
    if (busy_[gpu] == 0) give_back(statistics_.busy_gpus);
  }
}

void Scheduler::push(Lane& lane, Task task) {
  count_busy(task.busy, 1);
  lane.tasks.push_back(std::move(task));
  ++lane.queued;
  ++tasks_;
  if (lane.tasks.size() > 1) return;
  if (lane.gpu >= 0) active_[lane.gpu].push_back(&lane);
  stirred_.push_back(&lane);
  settle();
}

void Scheduler::push_wait(Lane& lane, Mark mark) {
  if (mark.lane != &lane && !mark.reached()) push(lane, {nullptr, mark});
}

void Scheduler::pop(Lane& lane) {
  count_busy(lane.tasks.front().busy, -1);
  lane.tasks.pop_front();
  ++lane.finished;
  --tasks_;
  ++progress_;
  const auto wake = [this](Lane* waiter) {
    const bool free = waiter->tasks.front().after.reached();
    if (free) stirred_.push_back(waiter);
    return free;
  };
  lane.waiters.erase(std::remove_if(lane.waiters.begin(), lane.waiters.end(), wake),
                     lane.waiters.end());

  if (!lane.tasks.empty()) {
    stirred_.push_back(&lane);
    return;
  }
  if (lane.gpu >= 0) {
    std::vector<Lane*>& active = active_[lane.gpu];
    active.erase(std::find(active.begin(), active.end(), &lane));
  }
  if (lane.retired) spare_.push_back(&lane);
}

void Scheduler::examine(Lane& lane) {
  Task& task = lane.tasks.front();
  if (!task.job) {
    if (task.after.reached()) return pop(lane);
    task.after.lane->waiters.push_back(&lane);
    return;
  }
  if (task.job->instant) {
    task.job->effect();
    return pop(lane);
  }
  if (task.job->cancelled) {
    auto rest = std::make_shared<Job>();
    rest->effect = [whole = task.job, part = task.part] { whole->remains(part); };
    task.job = std::move(rest);
  }
  task.job->arrived.push_back(&lane);
  arrive(task.job);
}

void Scheduler::settle() {
  while (!stirred_.empty()) {
    Lane* lane = stirred_.back();
    stirred_.pop_back();
    examine(*lane);
  }
}

void Scheduler::arrive(const JobPtr& job) {
  if (--job->blockers == 0) start(job);
}

void Scheduler::unblock(const JobPtr& job) {
  ++progress_;
  arrive(job);
}

void Scheduler::cancel(const JobPtr& job) {
  if (job->started || job->cancelled) return;
  job->cancelled = true;
  ready_.erase(std::remove(ready_.begin(), ready_.end(), job), ready_.end());
  for (auto timer = timers_.begin(); timer != timers_.end();) {
    timer = timer->second == job ? timers_.erase(timer) : std::next(timer);
  }
  stirred_.insert(stirred_.end(), job->arrived.begin(), job->arrived.end());
  settle();
}

void Scheduler::complete(const JobPtr& job) {
  job->started = true;
  for (const Lane* lane : job->arrived) {
    if (((only(lane->gpu) | lane->tasks.front().busy) & halted_) != 0) return;
  }
  if (job->effect) job->effect();
  for (Lane* lane : job->arrived) pop(*lane);
  settle();
}

}  // namespace dp::detail::simulation
