#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "dp/detail/planning/plan_builder.hpp"
#include "dp/detail/planning/router.hpp"

namespace dp::detail {

/// Copies a buffer from one rank to others through one block of the sender's staging ring.
inline void stage(PlanBuilder& builder, const void* key, const Buffer& from,
                  const std::vector<Buffer*>& targets, std::uint64_t payload) {
  StepGraph& graph = builder.graph();
  Buffer slot = graph.acquire_near(from.place.rank, from.bytes);
  add_copy(graph, from, slot, from.bytes);
  for (Buffer* to : targets) add_copy(graph, slot, *to, from.bytes);
  graph.release(slot);
  for (Buffer* to : targets)
    builder.carried(key, from.place.rank, to->place.rank, Transport::staged, payload);
}

/// Changes a broadcast tree so that its bytes cross once to a NUMA node where three ranks or more
/// would fetch them. A rank that has them copies them to that node's memory for the rest. For only
/// one other rank, that copy would cost more than the crossing that it saves.
inline Tree crossing_once(Tree tree, const PlanSettings& settings) {
  const std::vector<int>& node = settings.staging_rings;
  if (node.empty()) return tree;
  const auto crosses = [&](const Hop& hop) {
    return hop.staged && hop.from != host_rank && hop.to != host_rank &&
           node[hop.from] != node[hop.to];
  };
  std::map<int, int> crossings;
  for (const Hop& hop : tree) {
    if (crosses(hop)) ++crossings[node[hop.to]];
  }
  std::map<int, int> latest;  // By node, the rank that was reached last, which sends least.
  std::map<int, int> relays;
  for (Hop& hop : tree) {
    if (hop.to == host_rank) continue;
    const int there = node[hop.to];
    if (crosses(hop) && crossings[there] >= 3 && latest.count(there) != 0)
      hop.from = relays.try_emplace(there, latest[there]).first->second;
    latest[there] = hop.to;
  }
  return tree;
}

/// Takes a buffer over one hop. `key` is for PlanBuilder::carried.
inline void send(PlanBuilder& builder, const void* key, const Buffer& from, Buffer& to, bool staged,
                 std::uint64_t payload) {
  if (staged && from.place.rank != host_rank && to.place.rank != host_rank) {
    return stage(builder, key, from, {&to}, payload);
  }
  add_copy(builder.graph(), from, to, from.bytes);
  builder.carried(key, from.place.rank, to.place.rank, staged ? Transport::staged : Transport::p2p,
                  payload);
}

/// Sends one chunk down a tree. It adds a hop at a time, so that an algorithm can interleave
/// several chunks: streams run in order, and a chunk that was added whole would hold up all that
/// follow.
class TreeBroadcast {
 public:
  /// Takes over `origin`, whose sum has the tree for its key. If the root is among the targets,
  /// that came from its destination().
  TreeBroadcast(PlanBuilder& builder, const Tree& tree, const std::vector<FlatLayout>& targets,
                const Chunk& chunk, std::uint64_t payload, const Buffer& origin)
      : builder_(&builder),
        tree_(&tree),
        chunk_(chunk),
        payload_(payload),
        nodes_(builder.settings().ranks + 1) {
    for (const FlatLayout& target : targets) node(target.rank).target = &target;
    for (const Hop& hop : tree) ++node(hop.from).sends_left;
    node(origin.place.rank).buffer = origin;
    release_if_sent(origin.place.rank);
  }

  bool done() const { return next_ == tree_->size(); }

  /// Emits the next hop. A staged hop brings its sender's others with it, to share its copy to the
  /// host.
  void advance() {
    const Hop& first = (*tree_)[next_];
    Buffer& from = node(first.from).buffer;
    std::vector<int> receivers;
    for (std::size_t i = next_; i < (first.staged ? tree_->size() : next_ + 1); ++i) {
      const Hop& hop = (*tree_)[i];
      if (hop.staged == first.staged && hop.from == first.from) receivers.push_back(hop.to);
    }
    std::vector<Buffer*> buffers;
    for (const int rank : receivers) {
      Node& receiver = node(rank);
      receiver.reached = true;
      receiver.buffer = receiver.target != nullptr ? builder_->destination(*receiver.target, chunk_)
                                                   : builder_->graph().acquire(rank, chunk_.bytes);
      receiver.buffer.sum = builder_->sum_at({tree_, rank}, chunk_);
      buffers.push_back(&receiver.buffer);
    }
    if (buffers.size() > 1 && first.from != host_rank) {
      stage(*builder_, tree_, from, buffers, payload_);
    } else {
      for (Buffer* to : buffers) send(*builder_, tree_, from, *to, first.staged, payload_);
    }
    node(first.from).sends_left -= static_cast<int>(receivers.size());
    release_if_sent(first.from);
    for (const int rank : receivers) release_if_sent(rank);

    while (!done() && node((*tree_)[next_].to).reached) ++next_;
  }

 private:
  struct Node {
    Buffer buffer;
    const FlatLayout* target = nullptr;
    int sends_left = 0;
    bool reached = false;
  };

  Node& node(int rank) { return nodes_[rank + 1]; }

  /// Lets go of a rank's buffer once it has been sent on.
  void release_if_sent(int rank) {
    Node& holder = node(rank);
    if (holder.sends_left > 0) return;
    if (holder.target != nullptr) {
      builder_->deliver({{holder.target, chunk_, holder.buffer}});
    } else {
      builder_->release(holder.buffer);
    }
  }

  PlanBuilder* builder_;
  const Tree* tree_;
  Chunk chunk_;
  std::uint64_t payload_;
  std::vector<Node> nodes_;
  std::size_t next_ = 0;
};

/// Reads a chunk of a copy from its source, and starts it down the tree.
inline TreeBroadcast begin_copy(PlanBuilder& builder, const Tree& tree, const Chunk& chunk) {
  const Transfer& transfer = builder.collective().transfers[chunk.transfer];
  const FlatLayout& source = transfer.sources[0];
  return {builder,
          tree,
          transfer.targets,
          chunk,
          source.payload(chunk),
          builder.read(source, chunk, builder.sum_at({&tree, source.rank}, chunk))};
}

}  // namespace dp::detail
