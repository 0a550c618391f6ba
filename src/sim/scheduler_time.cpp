#include <algorithm>
#include <cmath>

#include "scheduler.hpp"

namespace dp::detail::simulation {
namespace {

/// In the random schedule, a shorter job moves the clock to its own end. A longer one waits on a
/// timer instead, so that it can miss a deadline and other work can run meanwhile.
constexpr Duration longest_clock_step = std::chrono::milliseconds(100);

Duration from_seconds(double seconds) {
  return Duration(static_cast<Duration::rep>(std::ceil(std::min(seconds, 1e8) * 1e9)));
}

Duration time_alone(const Job& job) {
  double seconds = 0;
  for (const Flow& flow : job.flows) seconds = std::max(seconds, flow.bytes / flow.path->limit);
  return later(job.latency, from_seconds(seconds));
}

}  // namespace

Duration Scheduler::wait_for_slices(const Job& job) {
  constexpr Duration slice = std::chrono::milliseconds(2);
  GpuSet gpus = 0;
  for (const SimStream* stream : job.arrived) gpus |= stream->tasks.front().busy;
  Duration begin = now();
  for (int gpu = 0; gpus != 0; ++gpu, gpus >>= 1) {
    if ((gpus & 1) == 0 || !is_shared_(gpu)) continue;
    Slices& own = slices_[gpu];
    if (own.end <= now()) {
      const Duration wait(random_.below(slice.count()));
      own.waited += wait;
      own.end = now() + wait + slice;
    }
    begin = std::max(begin, own.end - slice);
  }
  return begin - now();
}

void Scheduler::start(const JobPtr& job) {
  if (timed_) job->latency = later(job->latency, wait_for_slices(*job));
  if (!timed_) {
    job->latency = time_alone(*job);
    job->flows.clear();
  }
  if (timed_ || job->sleeps || job->latency > longest_clock_step) {
    timers_.emplace(later(now(), job->latency), job);
    job->latency = {};
  } else {
    ready_.push_back(job);
  }
}

JobPtr Scheduler::pick() {
  // Priorities mostly decide, and starve some streams for a long time. A uniform choice would keep
  // streams nearly in step, and so hide most missing waits. The caller's streams starve most often.
  const auto rank = [](const JobPtr& job) {
    const SimStream& stream = *job->arrived.front();
    return stream.callers ? stream.priority / 4 : stream.priority;
  };
  auto chosen = ready_.begin();
  if (!timed_ && random_.one_in(16)) {
    chosen += static_cast<std::ptrdiff_t>(random_.below(ready_.size()));
  } else if (!timed_) {
    chosen = std::max_element(ready_.begin(), ready_.end(),
                              [&](const JobPtr& a, const JobPtr& b) { return rank(a) < rank(b); });
  }
  std::iter_swap(chosen, ready_.end() - 1);
  JobPtr job = std::move(ready_.back());
  ready_.pop_back();
  if (random_.one_in(8)) job->arrived.front()->priority = random_.next();
  return job;
}

void Scheduler::expire_timers() {
  while (!timers_.empty() && timers_.begin()->first <= now()) {
    JobPtr job = std::move(timers_.begin()->second);
    timers_.erase(timers_.begin());
    if (job->flows.empty()) {
      ready_.push_back(std::move(job));
    } else {
      job->started = true;
      transferring_.push_back(std::move(job));
      rates_.clear();
    }
  }
}

Duration Scheduler::next_deadline(bool with_host) const {
  Duration first = never;
  for (const Sleepers* each : sleepers_) first = std::min(first, each->next_deadline(with_host));
  return first;
}

bool Scheduler::run_one() {
  for (Sleepers* each : sleepers_) each->wake(ready_.empty());
  expire_timers();
  if (ready_.empty()) return false;
  const JobPtr job = pick();
  statistics_.time = later(now(), job->latency);
  complete(job);
  return true;
}

Duration Scheduler::next_flow_end() {
  if (transferring_.empty()) return never;
  if (rates_.empty()) {
    std::vector<const sim::Model::Path*> paths;
    for (const JobPtr& job : transferring_) {
      for (const Flow& flow : job->flows) paths.push_back(flow.path.get());
    }
    rates_ = model_.share(paths);
  }
  double seconds = HUGE_VAL;
  auto rate = rates_.begin();
  for (const JobPtr& job : transferring_) {
    for (const Flow& flow : job->flows) seconds = std::min(seconds, flow.bytes / *rate++);
  }
  return later(now(), from_seconds(seconds));
}

void Scheduler::advance_flows(Duration span) {
  const double seconds = std::chrono::duration<double>(span).count();
  const auto spent = [](const Flow& flow) { return flow.bytes < 1e-3; };
  bool changed = false;
  auto rate = rates_.begin();
  for (const JobPtr& job : transferring_) {
    for (Flow& flow : job->flows) flow.bytes -= *rate++ * seconds;
    const auto end = std::remove_if(job->flows.begin(), job->flows.end(), spent);
    changed = changed || end != job->flows.end();
    job->flows.erase(end, job->flows.end());
    if (job->flows.empty()) ready_.push_back(job);
  }
  if (!changed) return;
  const auto over = [](const JobPtr& job) { return job->flows.empty(); };
  transferring_.erase(std::remove_if(transferring_.begin(), transferring_.end(), over),
                      transferring_.end());
  rates_.clear();
}

void Scheduler::pass(Duration limit) { advance_clock(std::min(limit, next_deadline(true))); }

void Scheduler::spend(Duration host_time) {
  if (!timed_) return;
  for (const Duration end = later(now(), host_time); now() < end;) advance_clock(end);
}

void Scheduler::advance_clock(Duration limit) {
  Duration until = std::min(limit, next_flow_end());
  if (!timers_.empty()) until = std::min(until, timers_.begin()->first);
  until = std::max(until, now());
  advance_flows(until - now());
  statistics_.time = until;
  expire_timers();
  // All that ends at one moment ends together, before the host can look.
  while (timed_ && run_one()) {
  }
}

}  // namespace dp::detail::simulation
