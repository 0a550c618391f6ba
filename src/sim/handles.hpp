#pragma once

#include <map>
#include <thread>
#include <unordered_map>
#include <vector>

#include "dp/detail/driver/driver.hpp"
#include "scheduler.hpp"

namespace dp::detail::simulation {

struct EventState {
  int gpu = 0;
  Mark mark;
};

/// Stream and event handles, and the ordering that the legacy default stream imposes. A handle is
/// never given out twice, so a stale one is always recognised.
class Handles {
 public:
  Handles(Scheduler& scheduler, std::size_t gpus) : scheduler_(scheduler), defaults_(gpus) {}

  Stream create_stream(int gpu, bool callers, bool blocking);
  /// False unless it is a live stream that this side created.
  bool destroy_stream(Stream stream, bool callers);
  /// Null for an unknown handle. `gpu` matters to the default streams only.
  Lane* lane(int gpu, Stream stream);

  Event create_event(int gpu);
  bool destroy_event(Event event) { return events_.erase(event) != 0; }
  EventState* event(Event event);

  /// Adds the waits that must precede anything new on this lane.
  void join_legacy(Lane& lane);
  /// Whether the lane is empty, and for a default stream the blocking streams too.
  bool drained(const Lane& lane) const;
  /// A helper lane that waits for all work now queued on some GPUs. The caller retires it.
  Lane& behind(GpuSet gpus);

 private:
  template <class Handle>
  Handle next_handle();

  Scheduler& scheduler_;
  std::uintptr_t handles_ = 0;
  std::vector<Lane*> defaults_;
  std::map<std::pair<std::thread::id, int>, Lane*> per_thread_;
  std::unordered_map<Stream, Lane*> streams_;
  std::unordered_map<Event, EventState> events_;
};

}  // namespace dp::detail::simulation
