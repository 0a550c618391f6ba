#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "dp/detail/planning/flat_layout.hpp"
#include "dp/detail/values/collective_kind.hpp"
#include "dp/error.hpp"
#include "dp/reduction.hpp"

namespace dp::detail {

/// Tensors that travel together. A copy has one source, and its targets are on other ranks. A
/// reduction has a source on every rank, and one target or one on every rank.
struct Transfer {
  std::vector<Chunk> sections;
  std::vector<FlatLayout> sources;
  std::vector<FlatLayout> targets;
  /// In an all-gather, the target on the source's own rank, which a local copy fills.
  FlatLayout own = {};

  std::uint64_t bytes() const { return sections.back().end(); }
};

/// One checked call: which bytes go where. It says nothing of routes, so it survives a fallback.
struct Collective {
  CollectiveKind kind = CollectiveKind::broadcast;
  const char* call = "";  ///< For errors: "dp::Replicator::broadcast".
  const char* name =
      call + (std::string_view(call).rfind(':') + 1);  ///< For the report: "broadcast".
  Reduction reduction = Reduction::sum;
  /// Some target of a reduction is a source, so results wait in scratch memory for their commit.
  bool in_place = false;
  /// As in ReduceLaunch. The shim turns it off, since its callers expect NCCL's results.
  bool exact = true;
  /// One in a broadcast, reduce or all-reduce, and otherwise one for each rank's part. None is
  /// empty.
  std::vector<Transfer> transfers = {};
  std::vector<std::vector<Move>> local = {};  ///< By rank, or empty: copies that stay within it.
  std::vector<Unrecoverable::Buffer> written = {};

  std::uint64_t bytes() const {
    std::uint64_t total = 0;
    for (const Transfer& transfer : transfers) total += transfer.bytes();
    return total;
  }

  /// Empty if its kind has none, or nothing travels.
  std::optional<int> root() const {
    if (!has_root(kind) || transfers.empty()) return std::nullopt;
    return (is_from_root(kind) ? transfers[0].sources : transfers[0].targets).front().rank;
  }

  /// The first `sources` layouts are the sources, and the rest the targets.
  void add_transfer(std::vector<FlatLayout> layouts, int sources, std::uint64_t large) {
    std::vector<Chunk> sections = lay_out(layouts, large, is_reduction(kind));
    if (sections.empty()) return;
    for (Chunk& section : sections) section.transfer = transfers.size();
    Transfer& added = transfers.emplace_back(Transfer{std::move(sections), {}, {}});
    for (FlatLayout& layout : layouts) {
      if (static_cast<int>(added.sources.size()) < sources) {
        added.sources.push_back(std::move(layout));
      } else if (kind == CollectiveKind::all_gather && layout.rank == added.sources[0].rank) {
        added.own = std::move(layout);
      } else {
        added.targets.push_back(std::move(layout));
      }
    }
  }
};

}  // namespace dp::detail
