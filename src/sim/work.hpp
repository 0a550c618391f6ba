#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "dp/sim/model.hpp"
#include "faults.hpp"

namespace dp::detail::simulation {

struct SimStream;

/// A point in a stream's work, which is what an event holds.
struct Mark {
  SimStream* stream = nullptr;
  std::uint64_t position = 0;

  bool reached() const;
};

/// How long a running kernel takes to see what another has stored.
inline constexpr Duration kernel_step = std::chrono::microseconds(1);

/// Bytes that cross one path.
struct Flow {
  std::shared_ptr<const sim::Model::Path> path;
  double bytes = 0;
};

/// Work that runs once every stream that carries it has reached it. It takes its latency, then its
/// flows side by side, and has its effect at the end.
struct Job {
  std::function<void()> effect;
  /// What each stream does instead if the job is cancelled; it is given that stream's Task::part.
  std::function<void(int)> on_cancel;
  Duration latency{};
  std::vector<Flow> flows;
  /// Streams that have yet to arrive, plus one while it is held, or for ever if it hangs.
  int blockers = 1;
  bool instant = false;  ///< Host work, done the moment that its one stream reaches it.
  bool sleeps = false;   ///< Other work runs during its latency, even in the random schedule.

  bool cancelled = false;
  bool started = false;
  std::vector<SimStream*> arrived;

  void add_flow(std::shared_ptr<const sim::Model::Path> path, std::uint64_t bytes) {
    latency = std::max(latency, path->latency);
    flows.push_back({std::move(path), static_cast<double>(bytes)});
  }
};

using JobPtr = std::shared_ptr<Job>;

/// A job, or without one a wait for a mark.
struct Task {
  JobPtr job;
  Mark after;
  GpuSet busy = 0;  ///< The GPUs that it occupies on dp's behalf.
  int part = 0;
};

/// What a graph holds: each element queues one piece of work on the stream that it is given.
using Captured = std::vector<std::function<void(SimStream&)>>;

/// The queue behind a stream. Streams are reused and their counters never go back, so a mark stays
/// valid for ever.
struct SimStream {
  int gpu = -1;  ///< -1 for a helper thread's.
  bool blocking = false;
  bool callers = false;  ///< It belongs to the caller, and not to dp.
  bool capturing = false;
  std::optional<Captured> captured;  ///< While it is capturing a graph that can be launched.
  bool retired = false;
  int nccl_launches = 0;  ///< Groups that NCCL has yet to enqueue on it.
  std::uint64_t priority = 0;

  std::deque<Task> tasks;
  std::uint64_t queued = 0;
  std::uint64_t finished = 0;
  std::vector<SimStream*> waiters;  ///< Streams whose first task waits for a mark in this one.

  Mark tail() { return {this, queued}; }
};

/// Has `work` queue itself on the stream, or keeps it for a graph.
inline void queue_or_capture(SimStream& stream, Captured::value_type work) {
  if (!stream.captured) return work(stream);
  stream.captured->push_back(std::move(work));
}

inline bool Mark::reached() const { return stream == nullptr || stream->finished >= position; }

}  // namespace dp::detail::simulation
