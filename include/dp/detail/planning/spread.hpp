#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "dp/detail/planning/plan_builder.hpp"
#include "dp/detail/planning/routes.hpp"

namespace dp::detail {

/// Below this a transfer is bound by latency, and takes the fewest hops in one piece.
inline constexpr std::uint64_t small_transfer = std::uint64_t{256} << 10;

/// Copies a piece from one rank to others through one block of the staging ring.
inline void stage(PlanBuilder& builder, Piece& from, const std::vector<Piece*>& targets,
                  std::uint64_t payload) {
  StepGraph& graph = builder.graph();
  Piece slot = graph.acquire(host_rank, from.bytes);
  add_copy(graph, from, slot, from.bytes);
  for (Piece* to : targets) add_copy(graph, slot, *to, from.bytes);
  graph.release(slot);
  for (Piece* to : targets) builder.carried(from, *to, Transport::staged, payload);
}

/// Takes a piece over one hop.
inline void send(PlanBuilder& builder, Piece& from, Piece& to, bool staged, std::uint64_t payload) {
  if (staged && from.place.rank != host_rank && to.place.rank != host_rank) {
    return stage(builder, from, {&to}, payload);
  }
  add_copy(builder.graph(), from, to, from.bytes);
  builder.carried(from, to, staged ? Transport::staged : Transport::p2p, payload);
}

/// The way of one chunk down a tree, a hop at a time, so that a planner can let several chunks take
/// turns: lanes run in order, and a chunk issued whole would hold up all that follow.
class Spread {
 public:
  /// Takes over `origin`. If the root is among the targets, that came from its landing().
  Spread(PlanBuilder& builder, const Tree& tree, const std::vector<Endpoint>& targets,
         const Stretch& chunk, std::uint64_t payload, const Piece& origin)
      : builder_(&builder),
        tree_(&tree),
        chunk_(chunk),
        payload_(payload),
        nodes_(builder.settings().ranks + 1) {
    for (const Endpoint& target : targets) node(target.rank).target = &target;
    for (const Hop& hop : tree) ++node(hop.from).sends_left;
    const auto keeps = [this](const Hop& hop) {
      return node(hop.to).target != nullptr && direct_address(*node(hop.to).target, chunk_);
    };
    batched_ = builder.verifier() != nullptr && !tree.empty() && !origin.place.in_scratch &&
               std::all_of(tree.begin(), tree.end(), keeps);
    node(origin.place.rank).piece = origin;
    settle(origin.place.rank);
  }

  bool done() const { return next_ == tree_->size(); }

  /// Emits the next hop. The first staged hop brings the others with it, to share its copy down.
  void advance() {
    const Hop& first = (*tree_)[next_];
    Piece& from = node(first.from).piece;
    from.batched = batched_;
    std::vector<int> receivers;
    for (std::size_t i = next_; i < (first.staged ? tree_->size() : next_ + 1); ++i) {
      if ((*tree_)[i].staged == first.staged) receivers.push_back((*tree_)[i].to);
    }
    std::vector<Piece*> pieces;
    for (const int rank : receivers) {
      Node& receiver = node(rank);
      receiver.piece = receiver.target != nullptr ? builder_->landing(*receiver.target, chunk_)
                                                  : builder_->graph().acquire(rank, chunk_.bytes);
      pieces.push_back(&receiver.piece);
    }
    if (pieces.size() > 1 && first.from != host_rank) {
      stage(*builder_, from, pieces, payload_);
    } else {
      for (Piece* to : pieces) send(*builder_, from, *to, first.staged, payload_);
    }
    node(first.from).sends_left -= static_cast<int>(receivers.size());
    settle(first.from);
    for (const int rank : receivers) settle(rank);

    staged_ = staged_ || first.staged;
    do {
      ++next_;
    } while (!done() && staged_ && (*tree_)[next_].staged);
  }

 private:
  struct Node {
    Piece piece;
    const Endpoint* target = nullptr;
    int sends_left = 0;
  };

  Node& node(int rank) { return nodes_[rank + 1]; }

  /// Lets go of a rank's piece once it has been sent on.
  void settle(int rank) {
    const Node& holder = node(rank);
    if (holder.sends_left > 0) return;
    if (batched_) builder_->verifier()->batch(*tree_, chunk_.offset, holder.piece);
    if (holder.target != nullptr) {
      builder_->deliver({{holder.target, chunk_, holder.piece}});
    } else {
      builder_->graph().release(holder.piece);
    }
  }

  PlanBuilder* builder_;
  const Tree* tree_;  // Its staged hops all have the same sender.
  Stretch chunk_;
  std::uint64_t payload_;
  std::vector<Node> nodes_;
  std::size_t next_ = 0;
  bool staged_ = false;
  bool batched_ = false;
};

}  // namespace dp::detail
