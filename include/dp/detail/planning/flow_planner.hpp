#pragma once

#include <algorithm>
#include <vector>

#include "dp/detail/planning/spread.hpp"

namespace dp::detail {

/// Plans a request's flows as peer copies and copies through the host.
class FlowPlanner {
 public:
  FlowPlanner(PlanBuilder& builder, const Routes& routes)
      : builder_(builder), routes_(routes), flows_(builder.request().flows) {}

  void plan() {
    const Limits& limits = builder_.settings().limits;
    // An all-to-all has a flow for each pair, and all of them at once would leave chunks tiny.
    const std::size_t width =
        wave_size(std::min<std::size_t>(flows_.size(), routes_.ranks()), limits);
    // Two blocks for each flow, one filling and one draining, and never so few that a hiccup
    // stalls.
    const std::uint64_t blocks = std::max<std::uint64_t>(4, 2 * width);
    const std::uint64_t ceiling =
        std::min({limits.bucket, 4 * limits.bucket / blocks, limits.staging / blocks});
    std::vector<std::vector<Stretch>> lists;
    std::uint64_t largest = 0;
    for (const Flow& flow : flows_) {
      trees_.push_back(trees_for(flow));
      const std::vector<Tree>& trees = trees_.back();
      // Trees that take turns share the root's port, so the pipeline fills by whole rounds of them.
      const int stages =
          std::max(stages_of(trees.front(), routes_.ranks()), static_cast<int>(trees.size()));
      lists.push_back(cut(flow.sections, 0, [&](const Stretch& section) {
        const bool direct =
            direct_address(flow.source, section) && all_direct(flow.targets, section);
        if (direct && stages == 1) return unlimited;
        const std::uint64_t limit = to_grain(std::min(
            std::min(ceiling, largest_on(trees.front())),
            pipeline_chunk(bytes_of(flow.sections), std::max(stages, 2), routes_.overhead())));
        largest = std::max(largest, std::min(limit, round_up(section.bytes, grain)));
        return limit;
      }));
    }
    builder_.graph().set_capacity(blocks * largest, std::min(limits.staging, blocks * largest));
    emit(interleave(lists), width);
  }

 private:
  /// Larger peer copies gain no speed. Hosts differ on whether copies down and up overlap best at
  /// 1 MiB or at 16, and 2 MiB is close on all; many copies up need more, to pay for their
  /// launches.
  static std::uint64_t largest_on(const Tree& tree) {
    const auto staged = static_cast<std::uint64_t>(
        std::count_if(tree.begin(), tree.end(), [](const Hop& hop) { return hop.staged; }));
    return (staged == 0 ? 16 : std::max<std::uint64_t>(2, staged / 2)) << 20;
  }

  /// The trees that the flow's chunks take in turn.
  std::vector<Tree> trees_for(const Flow& flow) const {
    const int root = flow.source.rank;
    std::vector<int> targets;
    for (const Endpoint& target : flow.targets) targets.push_back(target.rank);
    const bool all_send = flows_.size() > 1;
    if (targets.size() == 1 || bytes_of(flow.sections) <= small_transfer ||
        (all_send && routes_.uniform())) {
      return {routes_.shortest(root, targets)};
    }
    if (!routes_.fast_mesh() || root == host_rank) return {routes_.chain(root, true)};
    std::vector<Tree> trees;
    for (std::size_t turn = 0; turn < targets.size(); ++turn) {
      trees.push_back(routes_.relayed(root, turn));
    }
    return trees;
  }

  /// Takes a chunk from each of `width` flows, and lets those advance in step.
  void emit(const std::vector<Chunk>& chunks, std::size_t width) {
    for (std::size_t next = 0; next < chunks.size();) {
      std::vector<Spread> wave;
      for (; next < chunks.size() && wave.size() < width; ++next) {
        const auto& [index, stretch] = chunks[next];
        const Flow& flow = flows_[index];
        wave.emplace_back(builder_, trees_[index][next % trees_[index].size()], flow.targets,
                          stretch, payload_of(flow.source, stretch),
                          builder_.read(flow.source, stretch));
      }
      while (!wave.empty()) {
        for (Spread& spread : wave) spread.advance();
        wave.erase(std::remove_if(wave.begin(), wave.end(),
                                  [](const Spread& spread) { return spread.done(); }),
                   wave.end());
      }
    }
  }

  PlanBuilder& builder_;
  const Routes& routes_;
  const std::vector<Flow>& flows_;
  std::vector<std::vector<Tree>> trees_;  // By flow.
};

}  // namespace dp::detail
