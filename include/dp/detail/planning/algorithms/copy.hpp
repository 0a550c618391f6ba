#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "dp/detail/planning/rails.hpp"
#include "dp/detail/planning/tree_broadcast.hpp"

namespace dp::detail {

/// Plans copies as peer copies and copies through the host. It cuts each transfer into chunks and
/// sends them down a broadcast tree one behind the other, so that all hops work at the same time.
class CopyAlgorithm {
 public:
  CopyAlgorithm(PlanBuilder& builder, const Router& router)
      : builder_(builder), router_(router), transfers_(builder.collective().transfers) {}

  void plan() {
    if (transfers_.empty()) return;
    const Limits& limits = builder_.settings().limits;
    // An all-to-all has a transfer for each pair, and all of them at once would leave chunks tiny.
    const std::size_t width =
        wave_size(std::min<std::size_t>(transfers_.size(), router_.ranks()), limits);
    // Two blocks for each transfer, one filling and one draining, and at least four, so that
    // one slow copy does not stall the rest.
    const std::uint64_t blocks = std::max<std::uint64_t>(4, 2 * width);
    const std::uint64_t ceiling =
        std::min({limits.bucket, 4 * limits.bucket / blocks, limits.staging / blocks});
    std::vector<std::vector<Chunk>> lists;
    std::uint64_t largest = 0;
    for (const Transfer& transfer : transfers_) {
      trees_.push_back(trees_for(transfer));
      std::vector<Tree>& trees = trees_.back();
      for (Tree& tree : trees) {
        if (transfer.bytes() <= small_transfer) continue;
        if (transfers_.size() == 1) tree = from_node_to_node(tree);
        tree = crossing_once(tree, builder_.settings());
      }
      const int stages = stages_of(trees.front(), router_.ranks());
      lists.push_back(cut(transfer.sections, 0, [&](const Chunk& section) {
        const bool direct =
            transfer.sources[0].direct_address(section) && all_direct(transfer.targets, section);
        if (direct && stages == 1) return largest_copy;
        const std::uint64_t limit =
            align_chunk(std::min(std::min(ceiling, largest_on(trees.front())),
                                 pipeline_chunk(transfer.bytes(), std::max(stages, 2))));
        largest = std::max(largest, std::min(limit, round_up(section.bytes, chunk_alignment)));
        return limit;
      }));
    }
    builder_.graph().set_capacity(blocks * largest, std::min(limits.staging, blocks * largest));
    emit(interleave(lists), width);
  }

 private:
  /// Hosts differ on whether copies to and from the host overlap
  /// best at 1 MiB or at 16, and 2 MiB is close on all; many copies to GPUs need more, to pay for
  /// their launches.
  static std::uint64_t largest_on(const Tree& tree) {
    const std::uint64_t staged = staged_hops(tree);
    return staged == 0 ? largest_copy
                       : std::min(largest_copy, std::max<std::uint64_t>(2, staged / 2) << 20);
  }

  /// Three NUMA nodes or more that all read a chunk from the sender's would fill its link to them.
  /// So each then reads from the rank that was reached just before it.
  Tree from_node_to_node(const Tree& tree) const {
    const std::vector<int>& node = builder_.settings().staging_rings;
    if (node.empty() || tree.front().from == host_rank) return tree;
    Tree chained = tree;
    std::map<int, int> senders;  // By the node that they send to.
    for (std::size_t i = 0; i < tree.size(); ++i) {
      const Hop& hop = tree[i];
      if (!hop.staged || hop.to == host_rank || node[hop.from] == node[hop.to]) continue;
      const int sender = senders.empty() ? hop.from : tree[i - 1].to;
      chained[i].from = senders.try_emplace(node[hop.to], sender).first->second;
    }
    return senders.size() < 3 ? tree : chained;
  }

  /// The trees that the transfer's chunks alternate between.
  std::vector<Tree> trees_for(const Transfer& transfer) const {
    const int root = transfer.sources[0].rank;
    std::vector<int> targets;
    for (const FlatLayout& target : transfer.targets) targets.push_back(target.rank);
    const bool all_send = transfers_.size() > 1;
    if (targets.size() == 1 || transfer.bytes() <= small_transfer ||
        (all_send && router_.uniform())) {
      return {router_.shortest(root, targets)};
    }
    const std::optional<Rails> rails = root == host_rank ? std::nullopt : Rails::of(router_);
    if (!rails) return {router_.chain(root, true)};
    std::vector<Tree> trees;
    for (std::size_t rail = 0; rail < rails->size(); ++rail) {
      trees.push_back(rails->tree(
          root, rail, [](const Router& along, int first) { return along.chain(first, true); }));
    }
    return trees;
  }

  /// Takes a chunk from each of `width` transfers, and lets those advance in step.
  void emit(const std::vector<Chunk>& chunks, std::size_t width) {
    std::vector<std::size_t> sent(transfers_.size());
    for (std::size_t next = 0; next < chunks.size();) {
      std::vector<TreeBroadcast> wave;
      for (; next < chunks.size() && wave.size() < width; ++next) {
        const Chunk& chunk = chunks[next];
        const std::vector<Tree>& trees = trees_[chunk.transfer];
        wave.push_back(begin_copy(builder_, trees[sent[chunk.transfer]++ % trees.size()], chunk));
      }
      while (!wave.empty()) {
        for (TreeBroadcast& broadcast : wave) broadcast.advance();
        wave.erase(std::remove_if(wave.begin(), wave.end(),
                                  [](const TreeBroadcast& broadcast) { return broadcast.done(); }),
                   wave.end());
      }
      builder_.end_bucket();
    }
  }

  PlanBuilder& builder_;
  const Router& router_;
  const std::vector<Transfer>& transfers_;
  std::vector<std::vector<Tree>> trees_;  // By transfer.
};

}  // namespace dp::detail
