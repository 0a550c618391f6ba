#pragma once

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "dp/detail/planning/plan.hpp"
#include "dp/detail/planning/scratch_ring.hpp"

namespace dp::detail {

/// A contiguous chunk somewhere, in scratch memory or in the caller's.
struct Buffer {
  Place place;
  std::uint64_t bytes = 0;
  int ready = -1;           ///< The step that fills it, if one does.
  std::uint64_t inset = 0;  ///< How far into its block of scratch memory it starts.
  bool wide = false;        ///< It holds partial results, of stored_size().
  /// A checksum that is still to be taken, by the next kernel that writes or reads the buffer.
  Summary sum = {};

  Region region(std::uint64_t offset = 0) const {
    return {place.address + offset, place.in_scratch, nullptr, 0};
  }

  Buffer slice(std::uint64_t offset, std::uint64_t length) const {
    return {{place.rank, place.address + offset, place.in_scratch}, length, ready, inset + offset};
  }
};

/// Collects steps, and derives their dependencies from the buffers that they read and write.
class StepGraph {
 public:
  /// The last two are as in PlanSettings.
  explicit StepGraph(int ranks, std::vector<int> staging_rings = {},
                     std::uint64_t staging_limit = unlimited)
      : rings_(ranks), ring_near_(std::move(staging_rings)), staging_limit_(staging_limit) {
    ring_near_.resize(ranks);
    staging_.resize(*std::max_element(ring_near_.begin(), ring_near_.end()) + 1);
  }

  void set_capacity(std::uint64_t scratch, std::uint64_t staging) {
    for (ScratchRing& each : rings_) each.set_capacity(scratch);
    for (ScratchRing& each : staging_)
      each.set_capacity(std::min(staging, staging_limit_ / staging_.size()));
  }

  /// Has each rank's peer copies run one after the other. Behind a switch they would otherwise
  /// share the rank's port, and all arrive late.
  void send_in_turn() { latest_sends_.assign(rings_.size(), -1); }

  Buffer acquire(int rank, std::uint64_t bytes) {
    return {{rank, (rank == host_rank ? staging_[0] : rings_[rank]).acquire(bytes), true}, bytes};
  }
  /// Host memory on the rank's NUMA node, for copies alone.
  Buffer acquire_near(int rank, std::uint64_t bytes) {
    const int ring = ring_near_[rank];
    return {{host_rank, ring * staging_ring_span + staging_[ring].acquire(bytes), true}, bytes};
  }
  /// Releases its whole block. Does nothing to the caller's memory.
  void release(const Buffer& buffer) {
    if (buffer.place.in_scratch) ring_of(buffer).release(block_of(buffer));
  }

  template <class Action>
  int add(const PlanStream& stream, std::uint64_t bytes, Action action) {
    const auto [entry, fresh] =
        stream_index_.try_emplace(stream, static_cast<int>(plan_.streams.size()));
    if (fresh) {
      plan_.streams.push_back(stream);
      latest_.push_back(-1);
    }
    plan_.steps.push_back({entry->second, {}, bytes, std::move(action)});
    // A rank's first kernel comes with the upload of its table, which its other stream needs too.
    if (fresh && stream.runs_kernels())
      depend(last(), first_kernels_.try_emplace(stream.rank, last()).first->second);
    if (stream.kind == PlanStream::Kind::link && !latest_sends_.empty())
      depend(last(), std::exchange(latest_sends_[stream.rank], last()));
    return latest_[entry->second] = last();
  }

  void reads(int step, const Buffer& buffer) {
    depend(step, buffer.ready);
    if (buffer.place.in_scratch) users(buffer).push_back(step);
  }
  /// The caller's memory needs no such care: each byte of it is written once.
  void writes(int step, Buffer& buffer) {
    buffer.ready = step;
    if (!buffer.place.in_scratch) return;
    for (const int user : std::exchange(users(buffer), {step})) depend(step, user);
  }

  /// Keeps only the latest step of each other stream, which implies the rest.
  void depend(int step, int earlier) {
    if (earlier < 0 || at(earlier).stream == at(step).stream) return;
    for (int& known : at(step).after) {
      if (at(known).stream != at(earlier).stream) continue;
      known = std::max(known, earlier);
      return;
    }
    at(step).after.push_back(earlier);
  }
  void depend_on_stream(int step, const PlanStream& stream) {
    const auto found = stream_index_.find(stream);
    if (found != stream_index_.end()) depend(step, latest_[found->second]);
  }
  void depend_on_everything(int step) {
    for (const int latest : latest_) depend(step, latest);
  }

  int last() const { return static_cast<int>(plan_.steps.size()) - 1; }
  Step& at(int step) { return plan_.steps[step]; }
  Plan& plan() { return plan_; }

  Plan finish() && {
    for (const ScratchRing& each : staging_) plan_.staging.push_back(each.high_water());
    for (const ScratchRing& each : rings_) plan_.scratch.push_back(each.high_water());
    return std::move(plan_);
  }

 private:
  ScratchRing& ring_of(const Buffer& buffer) {
    const Place& place = buffer.place;
    return place.rank == host_rank ? staging_[place.address / staging_ring_span]
                                   : rings_[place.rank];
  }
  static std::uint64_t block_of(const Buffer& buffer) {
    return buffer.place.address % staging_ring_span - buffer.inset;
  }
  std::vector<int>& users(const Buffer& buffer) { return ring_of(buffer).users(block_of(buffer)); }

  Plan plan_;
  std::vector<ScratchRing> rings_;  // By rank.
  std::vector<ScratchRing> staging_;
  std::vector<int> ring_near_;  // By rank, a position in staging_.
  std::uint64_t staging_limit_;
  std::map<PlanStream, int> stream_index_;
  std::map<int, int> first_kernels_;  // By rank.
  std::vector<int> latest_;           // By stream.
  std::vector<int> latest_sends_;     // By rank, if they go in turn.
};

/// Where a rank's kernels run, or the CPU.
inline PlanStream work_stream(int rank) {
  return {rank == host_rank ? PlanStream::Kind::host : PlanStream::Kind::kernels, rank};
}

/// Copies the first `bytes` between two ranks, or a rank and the host. The sender's GPU pushes a
/// peer copy, since PCIe writes are faster than reads.
inline void add_copy(StepGraph& graph, const Buffer& from, Buffer& to, std::uint64_t bytes) {
  const int sender = from.place.rank;
  const int receiver = to.place.rank;
  PlanStream stream{PlanStream::Kind::link, sender, receiver};
  if (sender == host_rank) stream = {PlanStream::Kind::up, receiver};
  if (receiver == host_rank) stream = {PlanStream::Kind::down, sender};
  const int step = graph.add(stream, bytes, CopyStep{from.place, to.place});
  graph.reads(step, from);
  graph.writes(step, to);
}

}  // namespace dp::detail
