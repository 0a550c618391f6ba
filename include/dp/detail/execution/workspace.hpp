#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "dp/detail/driver/handles.hpp"
#include "dp/detail/planning/plan.hpp"

namespace dp::detail {

/// The most steps in flight on one stream. Far below what fills a CUDA queue, so no enqueue blocks,
/// and it bounds what a failure has to drain.
inline constexpr int stream_window = 32;

/// One of dp's streams, and the ring of events that marks the end of its steps.
struct WorkStream {
  OwnedStream handle;
  std::vector<OwnedEvent> events;

  Queue queue() const { return {handle.get_deleter().device, handle.get()}; }
  Event event(int position) const { return events[position % stream_window].get(); }
};

/// The streams, events, scratch memory and staging rings that an Engine's plans share. They grow to
/// the largest need so far, which make_plan bounds. Nothing may be in flight when they change.
class Workspace {
 public:
  Workspace(Driver& driver, DeviceList ranks)
      : driver_(driver), ranks_(std::move(ranks)), scratch_(ranks_.size()) {
    for (const Device gpu : ranks_) {
      const int node = driver_.numa_node(gpu);
      const auto ring = std::find(nodes_.begin(), nodes_.end(), node) - nodes_.begin();
      if (ring == static_cast<std::ptrdiff_t>(nodes_.size())) nodes_.push_back(node);
      staging_rings_.push_back(static_cast<int>(ring));
    }
    if (nodes_.size() == 1) staging_rings_.clear();
    staging_.resize(nodes_.size());
  }

  Driver& driver() const { return driver_; }
  const DeviceList& ranks() const { return ranks_; }
  Device device(int rank) const { return rank == host_rank ? Device::host() : ranks_[rank]; }
  std::byte* scratch(int rank) const {
    return (rank == host_rank ? staging_[0] : scratch_[rank]).data();
  }
  /// As in PlanSettings.
  const std::vector<int>& staging_rings() const { return staging_rings_; }
  std::byte* address(const Place& place) const {
    if (place.rank == host_rank && place.in_scratch)
      return staging_[place.address / staging_ring_span].data() + place.address % staging_ring_span;
    return resolve(place.address, place.in_scratch, scratch(place.rank));
  }

  std::uint64_t scratch_bytes() const {
    std::uint64_t most = 0;
    for (const Memory& memory : scratch_) most = std::max(most, memory.bytes());
    return most;
  }
  std::uint64_t staging_bytes() const {
    std::uint64_t total = 0;
    for (const Memory& ring : staging_) total += ring.bytes();
    return total;
  }
  /// The staging rings together stay within it, if each plan's do.
  void set_staging_limit(std::uint64_t bytes) { staging_limit_ = bytes; }
  bool staging_pinned() const { return pinned_; }
  void set_staging_pinned(bool pinned) {
    if (std::exchange(pinned_, pinned) != pinned) free_staging();
  }

  /// Makes the stream if need be, with enough events for so many steps.
  const WorkStream& stream(const PlanStream& which, std::size_t steps, std::string_view call) {
    WorkStream& found = streams_[which];
    if (!found.handle) found.handle = make_stream(driver_, ranks_[which.rank], call);
    while (found.events.size() < std::min<std::size_t>(steps, stream_window)) {
      found.events.push_back(make_event(driver_, ranks_[which.rank], call));
    }
    return found;
  }

  std::vector<Queue> nccl_queues() const {
    std::vector<Queue> queues;
    for (const auto& [which, each] : streams_) {
      if (which.kind == PlanStream::Kind::nccl && each.handle) queues.push_back(each.queue());
    }
    return queues;
  }

  /// Replaces `memory` if it is smaller than `bytes`. False if there is no room.
  bool grow(Memory& memory, int rank, std::uint64_t bytes, std::string_view call) const {
    if (memory.bytes() >= bytes) return true;
    memory = {};
    memory = rank == host_rank && !pinned_
                 ? Memory::pageable(bytes)
                 : Memory::try_allocate(driver_, device(rank), bytes, call);
    return static_cast<bool>(memory);
  }
  bool grow_scratch(int rank, std::uint64_t bytes, std::string_view call) {
    return grow(scratch_[rank], rank, bytes, call);
  }
  bool grow_staging(const std::vector<std::uint64_t>& rings, std::string_view call) {
    std::uint64_t growth = 0;
    for (std::size_t i = 0; i < rings.size(); ++i)
      growth += rings[i] - std::min(rings[i], staging_[i].bytes());
    if (growth == 0) return true;
    if (staging_bytes() + growth > staging_limit_) free_staging();
    bool grown = true;
    for (std::size_t i = 0; i < rings.size() && grown; ++i)
      driver_.on_numa_node(nodes_[i],
                           [&] { grown = grow(staging_[i], host_rank, rings[i], call); });
    // What the other rings hold may be just what a smaller plan lacks.
    if (!grown) free_staging();
    return grown;
  }
  void free_scratch() {
    free_gpu_scratch();
    free_staging();
  }
  void free_gpu_scratch() {
    for (Memory& memory : scratch_) memory = {};
  }

 private:
  void free_staging() {
    for (Memory& ring : staging_) ring = {};
  }

  Driver& driver_;
  DeviceList ranks_;
  std::map<PlanStream, WorkStream> streams_;
  std::vector<Memory> scratch_;
  std::uint64_t staging_limit_ = 0;
  std::vector<int> nodes_;  // By staging ring, its NUMA node or -1.
  std::vector<int> staging_rings_;
  std::vector<Memory> staging_;
  bool pinned_ = true;
};

}  // namespace dp::detail
