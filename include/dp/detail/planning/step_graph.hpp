#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "dp/detail/planning/plan.hpp"
#include "dp/detail/planning/scratch_ring.hpp"

namespace dp::detail {

/// A contiguous chunk somewhere, in scratch memory or in the caller's.
struct Piece {
  Place place;
  std::uint64_t bytes = 0;
  int ready = -1;        ///< The step that fills it, if one does.
  int sum = -1;          ///< Its checksum's number, once one is taken.
  bool batched = false;  ///< Verifier::batch has it checked, together with others.
};

/// Collects steps, and derives their dependencies from the pieces that they read and write.
class StepGraph {
 public:
  explicit StepGraph(int ranks) : rings_(ranks + 1) {}

  void set_capacity(std::uint64_t scratch, std::uint64_t staging) {
    for (ScratchRing& each : rings_) each.set_capacity(scratch);
    ring(host_rank).set_capacity(staging);
  }

  Piece acquire(int rank, std::uint64_t bytes) {
    return {{rank, ring(rank).acquire(bytes), true}, bytes};
  }
  /// Does nothing to the caller's memory.
  void release(const Piece& piece) {
    if (piece.place.in_scratch) ring(piece.place.rank).release(piece.place.address);
  }

  template <class Action>
  int add(const Lane& lane, std::uint64_t bytes, Action action) {
    const auto [entry, fresh] = lane_index_.try_emplace(lane, static_cast<int>(plan_.lanes.size()));
    if (fresh) {
      plan_.lanes.push_back(lane);
      latest_.push_back(-1);
    }
    plan_.steps.push_back({entry->second, {}, bytes, std::move(action)});
    return latest_[entry->second] = last();
  }

  void reads(int step, const Piece& piece) {
    depend(step, piece.ready);
    if (piece.place.in_scratch) users(piece).push_back(step);
  }
  /// The caller's memory needs no such care: each byte of it is written once.
  void writes(int step, Piece& piece) {
    piece.ready = step;
    if (!piece.place.in_scratch) return;
    for (const int user : std::exchange(users(piece), {step})) depend(step, user);
  }

  /// Keeps only the latest step of each other lane, which implies the rest.
  void depend(int step, int earlier) {
    if (earlier < 0 || at(earlier).lane == at(step).lane) return;
    for (int& known : at(step).after) {
      if (at(known).lane != at(earlier).lane) continue;
      known = std::max(known, earlier);
      return;
    }
    at(step).after.push_back(earlier);
  }
  void depend_on_everything(int step) {
    for (const int latest : latest_) depend(step, latest);
  }

  int last() const { return static_cast<int>(plan_.steps.size()) - 1; }
  Step& at(int step) { return plan_.steps[step]; }
  Plan& plan() { return plan_; }

  Plan finish() && {
    plan_.staging = ring(host_rank).high_water();
    for (std::size_t i = 1; i < rings_.size(); ++i) plan_.scratch.push_back(rings_[i].high_water());
    return std::move(plan_);
  }

 private:
  ScratchRing& ring(int rank) { return rings_[rank + 1]; }
  std::vector<int>& users(const Piece& piece) {
    return ring(piece.place.rank).users(piece.place.address);
  }

  Plan plan_;
  std::vector<ScratchRing> rings_;
  std::map<Lane, int> lane_index_;
  std::vector<int> latest_;  // By lane.
};

/// Where a rank's kernels run, or the CPU.
inline Lane work_lane(int rank) {
  return {rank == host_rank ? Lane::Kind::host : Lane::Kind::kernels, rank};
}

/// Copies the first `bytes` between two ranks, or a rank and the host. The sender's GPU pushes a
/// peer copy, since PCIe writes are faster than reads.
inline void add_copy(StepGraph& graph, const Piece& from, Piece& to, std::uint64_t bytes) {
  const int sender = from.place.rank;
  const int receiver = to.place.rank;
  Lane lane{Lane::Kind::link, sender, receiver};
  if (sender == host_rank) lane = {Lane::Kind::up, receiver};
  if (receiver == host_rank) lane = {Lane::Kind::down, sender};
  const int step = graph.add(lane, bytes, CopyStep{from.place, to.place});
  graph.reads(step, from);
  graph.writes(step, to);
}

}  // namespace dp::detail
