#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "dp/detail/planning/tree_broadcast.hpp"
#include "dp/detail/planning/tree_packer.hpp"

namespace dp::detail {

/// Plans a large broadcast or all-gather over NVLinks. Each chunk goes down a tree of its own, and
/// the hops are issued in the order in which the TreePacker expects them to start.
class PackedCopyAlgorithm {
 public:
  /// Whether the collective gains by it. On a full mesh, ranks that all send fill every link
  /// anyway.
  static bool suits(const Collective& collective, const Router& router) {
    const auto large_and_to_all = [&](const Transfer& transfer) {
      return transfer.bytes() > small_transfer && transfer.sources[0].rank != host_rank &&
             static_cast<int>(transfer.targets.size()) == router.ranks() - 1;
    };
    const std::vector<Transfer>& transfers = collective.transfers;
    return router.ranks() > 2 && !transfers.empty() &&
           (transfers.size() == 1 || !router.uniform()) &&
           std::all_of(transfers.begin(), transfers.end(), large_and_to_all);
  }

  PackedCopyAlgorithm(PlanBuilder& builder, const TreePacker& packer)
      : builder_(builder), packer_(packer), transfers_(builder.collective().transfers) {}

  void plan() {
    const std::uint64_t bucket = builder_.settings().limits.bucket;
    const std::uint64_t wanted =
        std::min(largest_copy, packer_.best_chunk(builder_.collective().bytes()));
    // A chunk is under way while the root sends up to four more on each link.
    const std::uint64_t fitting = std::min(wanted, bucket / packer_.width());
    std::uint64_t largest_in_scratch = 0;
    std::vector<std::vector<Chunk>> lists;
    for (const Transfer& transfer : transfers_) {
      lists.push_back(cut(transfer.sections, 0, [&](const Chunk& section) {
        if (all_direct(transfer.sources, section) && all_direct(transfer.targets, section))
          return wanted;
        largest_in_scratch = std::max(
            largest_in_scratch, align_chunk(std::min(fitting, section.bytes + chunk_alignment)));
        return fitting;
      }));
    }
    const std::vector<Chunk> chunks = interleave(lists);
    std::vector<TreePacker::Source> sources;
    sources.reserve(chunks.size());
    for (const Chunk& chunk : chunks)
      sources.push_back({transfers_[chunk.transfer].sources[0].rank, chunk.bytes});
    const std::uint64_t window = std::min<std::uint64_t>(
        TreePacker::largest_window, 4 * bucket / std::max<std::uint64_t>(1, largest_in_scratch));
    builder_.graph().set_capacity(window * largest_in_scratch, builder_.settings().limits.staging);
    if (packer_.switched()) builder_.graph().send_in_turn();
    // The host issues the last hop shortly before it ends, too late for these to run beside it.
    if (largest_in_scratch == 0) builder_.copy_locally();
    forest_ = packer_.pack(sources, TreePacker::Order::by_start, window);
    emit(chunks);
  }

 private:
  void emit(const std::vector<Chunk>& chunks) {
    std::vector<std::optional<TreeBroadcast>> broadcasts(chunks.size());
    for (const std::size_t index : forest_.order) {
      std::optional<TreeBroadcast>& broadcast = broadcasts[index];
      if (!broadcast) broadcast = begin_copy(builder_, forest_.trees[index], chunks[index]);
      broadcast->advance();
      if (!broadcast->done()) continue;
      broadcast.reset();
      builder_.end_bucket();
    }
  }

  PlanBuilder& builder_;
  const TreePacker& packer_;
  const std::vector<Transfer>& transfers_;
  Forest forest_;
};

}  // namespace dp::detail
