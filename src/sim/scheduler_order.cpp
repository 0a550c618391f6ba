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
      busy_(active_.size()),
      slices_(active_.size()) {}

SimStream& Scheduler::open_stream(int gpu, bool callers, bool blocking) {
  if (spare_.empty()) spare_.push_back(&streams_.emplace_back());
  SimStream& stream = *spare_.back();
  spare_.pop_back();
  stream.gpu = gpu;
  stream.callers = callers;
  stream.blocking = blocking;
  stream.capturing = stream.retired = false;
  stream.captured.reset();
  stream.priority = random_.next();
  return stream;
}

void Scheduler::retire(SimStream& stream) {
  if (stream.nccl_launches > 0) return;  // NCCL will still write to it, so it is never reused.
  stream.retired = true;
  if (stream.tasks.empty()) spare_.push_back(&stream);
}

void Scheduler::count_busy(GpuSet gpus, int change) {
  for (int gpu = 0; gpus != 0; ++gpu, gpus >>= 1) {
    if ((gpus & 1) == 0) continue;
    if (busy_[gpu] == 0) take(statistics_.busy_gpus);
    busy_[gpu] += change;
    if (busy_[gpu] != 0) continue;
    give_back(statistics_.busy_gpus);
    if (!slices_[gpu].kept) slices_[gpu].end = {};
  }
}

void Scheduler::push(SimStream& stream, Task task) {
  count_busy(task.busy, 1);
  stream.tasks.push_back(std::move(task));
  ++stream.queued;
  ++tasks_;
  if (stream.tasks.size() > 1) return;
  if (stream.gpu >= 0) active_[stream.gpu].push_back(&stream);
  unexamined_.push_back(&stream);
  examine_all();
}

void Scheduler::push_wait(SimStream& stream, Mark mark) {
  if (mark.stream != &stream && !mark.reached()) push(stream, {nullptr, mark});
}

void Scheduler::pop(SimStream& stream) {
  count_busy(stream.tasks.front().busy, -1);
  stream.tasks.pop_front();
  ++stream.finished;
  --tasks_;
  ++progress_;
  const auto wake = [this](SimStream* waiter) {
    const bool free = waiter->tasks.front().after.reached();
    if (free) unexamined_.push_back(waiter);
    return free;
  };
  stream.waiters.erase(std::remove_if(stream.waiters.begin(), stream.waiters.end(), wake),
                       stream.waiters.end());

  if (!stream.tasks.empty()) {
    unexamined_.push_back(&stream);
    return;
  }
  if (stream.gpu >= 0) {
    std::vector<SimStream*>& active = active_[stream.gpu];
    active.erase(std::find(active.begin(), active.end(), &stream));
  }
  if (stream.retired) spare_.push_back(&stream);
}

void Scheduler::examine(SimStream& stream) {
  Task& task = stream.tasks.front();
  if (!task.job) {
    if (task.after.reached()) return pop(stream);
    task.after.stream->waiters.push_back(&stream);
    return;
  }
  if (task.job->instant) {
    task.job->effect();
    return pop(stream);
  }
  if (task.job->cancelled) {
    auto rest = std::make_shared<Job>();
    rest->effect = [whole = task.job, part = task.part] { whole->on_cancel(part); };
    task.job = std::move(rest);
  }
  task.job->arrived.push_back(&stream);
  arrive(task.job);
}

void Scheduler::examine_all() {
  while (!unexamined_.empty()) {
    SimStream* stream = unexamined_.back();
    unexamined_.pop_back();
    examine(*stream);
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
  unexamined_.insert(unexamined_.end(), job->arrived.begin(), job->arrived.end());
  examine_all();
}

void Scheduler::complete(const JobPtr& job) {
  job->started = true;
  for (const SimStream* stream : job->arrived) {
    if (((only(stream->gpu) | stream->tasks.front().busy) & halted_) != 0) return;
  }
  if (job->effect) job->effect();
  for (SimStream* stream : job->arrived) pop(*stream);
  examine_all();
}

}  // namespace dp::detail::simulation
