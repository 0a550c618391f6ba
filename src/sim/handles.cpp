#include "handles.hpp"

#include <algorithm>

namespace dp::detail::simulation {
namespace {

constexpr std::uintptr_t legacy_handle = 1;
constexpr std::uintptr_t per_thread_handle = 2;

}  // namespace

template <class Handle>
Handle Handles::next_handle() {
  handles_ += 16;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a handle is never dereferenced.
  return reinterpret_cast<Handle>(handles_);
}

Stream Handles::create_stream(int gpu, bool callers, bool blocking) {
  auto* const stream = next_handle<Stream>();
  streams_[stream] = &scheduler_.open_lane(gpu, callers, blocking);
  return stream;
}

bool Handles::destroy_stream(Stream stream, bool callers) {
  const auto found = streams_.find(stream);
  if (found == streams_.end() || found->second->callers != callers) return false;
  scheduler_.retire(*found->second);
  streams_.erase(found);
  return true;
}

Lane* Handles::lane(int gpu, Stream stream) {
  const auto number = reinterpret_cast<std::uintptr_t>(stream);
  if (number > per_thread_handle) {
    const auto found = streams_.find(stream);
    return found == streams_.end() ? nullptr : found->second;
  }
  const bool legacy = number <= legacy_handle;
  Lane*& implicit = legacy ? defaults_[gpu] : per_thread_[{std::this_thread::get_id(), gpu}];
  if (implicit == nullptr) implicit = &scheduler_.open_lane(gpu, true, !legacy);
  return implicit;
}

Event Handles::create_event(int gpu) {
  auto* const handle = next_handle<Event>();
  events_[handle].gpu = gpu;
  return handle;
}

EventState* Handles::event(Event event) {
  const auto found = events_.find(event);
  return found == events_.end() ? nullptr : &found->second;
}

void Handles::join_legacy(Lane& lane) {
  Lane* legacy = defaults_[lane.gpu];
  if (lane.blocking && legacy != nullptr) scheduler_.push_wait(lane, legacy->tail());
  if (&lane != legacy) return;
  // A copy, since the first wait adds this lane to the list.
  const std::vector<Lane*> active = scheduler_.active_lanes(lane.gpu);
  for (Lane* other : active) {
    if (other->blocking) scheduler_.push_wait(lane, other->tail());
  }
}

bool Handles::drained(const Lane& lane) const {
  if (!lane.tasks.empty()) return false;
  if (&lane != defaults_[lane.gpu]) return true;
  const std::vector<Lane*>& active = scheduler_.active_lanes(lane.gpu);
  return std::none_of(active.begin(), active.end(), [](Lane* other) { return other->blocking; });
}

Lane& Handles::behind(GpuSet gpus) {
  Lane& helper = scheduler_.open_lane(-1, false, false);
  for (int gpu = 0; gpu < static_cast<int>(defaults_.size()); ++gpu) {
    if ((gpus & only(gpu)) == 0) continue;
    for (Lane* other : scheduler_.active_lanes(gpu)) scheduler_.push_wait(helper, other->tail());
  }
  return helper;
}

}  // namespace dp::detail::simulation
