#pragma once

#include <map>
#include <utility>
#include <vector>

#include "dp/detail/planning/routes.hpp"
#include "dp/detail/planning/step_graph.hpp"

namespace dp::detail {

/// Adds the steps that checksum pieces and bring the sums to the host.
class Verifier {
 public:
  explicit Verifier(StepGraph& graph) : graph_(graph) {}

  /// The number of one checksum over pieces of one rank.
  int sum(const std::vector<const Piece*>& pieces) {
    const int rank = pieces.front()->place.rank;
    ChecksumStep action;
    action.sum = graph_.plan().sums++;
    std::uint64_t bytes = 0;
    for (const Piece* piece : pieces) {
      action.ranges.push_back({piece->place.address, piece->place.in_scratch, piece->bytes});
      bytes += piece->bytes;
    }
    const int number = action.sum;
    Tray* tray = rank == host_rank ? nullptr : &tray_with_room(rank);
    if (tray != nullptr) {
      action.result = tray->block.place;
      action.result.address += tray->sums.size() * sizeof(std::uint64_t);
      tray->sums.push_back(number);
    }
    const int step = graph_.add(work_lane(rank), bytes, std::move(action));
    for (const Piece* piece : pieces) graph_.reads(step, *piece);
    if (tray != nullptr) graph_.writes(step, tray->block);
    return number;
  }

  /// A piece is read once, however many hops it takes part in.
  int sum(Piece& piece) {
    if (piece.sum < 0) piece.sum = sum(std::vector<const Piece*>{&piece});
    return piece.sum;
  }

  void expect(const Check& check) { checks_.push_back(check); }

  /// For a chunk that every rank of a tree keeps in the caller's memory. It can be read at any
  /// time, so one kernel per rank checks all such chunks of the tree at the end.
  void batch(const Tree& tree, std::uint64_t offset, const Piece& piece) {
    const auto [entry, fresh] = batch_of_.try_emplace(&tree, batches_.size());
    if (fresh) batches_.push_back({tree, {}});
    batches_[entry->second].pieces[piece.place.rank].emplace(offset, piece);
  }

  /// Fetches the sums so far, and hands their checks to the gate that comes next.
  std::vector<Check> flush() {
    for (const Batch& batch : std::exchange(batches_, {})) check(batch);
    batch_of_.clear();
    for (auto& [rank, tray] : trays_) fetch(tray);
    trays_.clear();
    return std::exchange(checks_, {});
  }

 private:
  /// A block of scratch memory that gathers a rank's sums, so that one copy fetches many.
  struct Tray {
    Piece block;
    std::vector<int> sums;
  };

  struct Batch {
    Tree tree;
    std::map<int, std::map<std::uint64_t, Piece>> pieces;  ///< By rank, then by wire offset.
  };

  void check(const Batch& batch) {
    std::map<int, int> sums;
    for (const auto& [rank, pieces] : batch.pieces) {
      std::vector<const Piece*> in_order;
      for (const auto& [offset, piece] : pieces) in_order.push_back(&piece);
      sums[rank] = sum(in_order);
    }
    for (const Hop& hop : batch.tree) {
      expect({sums.at(hop.from), sums.at(hop.to), hop.from, hop.to,
              hop.staged ? Transport::staged : Transport::p2p});
    }
  }

  Tray& tray_with_room(int rank) {
    Tray& tray = trays_[rank];
    if (tray.sums.size() == grain / sizeof(std::uint64_t)) fetch(tray);
    if (tray.sums.empty()) tray.block = graph_.acquire(rank, grain);
    return tray;
  }

  void fetch(Tray& tray) {
    const std::uint64_t bytes = tray.sums.size() * sizeof(std::uint64_t);
    Piece landed = graph_.acquire(host_rank, bytes);
    add_copy(graph_, tray.block, landed, bytes);
    const int step = graph_.add(work_lane(host_rank), bytes,
                                CollectStep{landed.place, std::exchange(tray.sums, {})});
    graph_.reads(step, landed);
    graph_.release(landed);
    graph_.release(tray.block);
  }

  StepGraph& graph_;
  std::map<int, Tray> trays_;
  std::vector<Batch> batches_;
  std::map<const Tree*, std::size_t> batch_of_;
  std::vector<Check> checks_;
};

}  // namespace dp::detail
