#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dp/detail/driver/communicators.hpp"
#include "world.hpp"

namespace dp::detail::simulation {

inline constexpr const char* nccl_group_call = "ncclGroupEnd";

/// One collective, or one send with its receive.
struct Exchange {
  struct Input {
    int rank;
    const void* data;
    /// What befalls a stretch of it on its way into a reduction.
    std::optional<sim::Corruption> corruption = std::nullopt;
  };
  struct Output {
    int rank;
    void* data;
    const void* from;          ///< Null for the result of the reduction.
    std::uint64_t offset = 0;  ///< Where its operands begin in each input.
    std::optional<sim::Corruption> corruption = std::nullopt;
  };
  /// Traffic between two ranks, and the outputs that a bad link there would spoil.
  struct Edge {
    int from;
    int to;
    std::uint64_t bytes;
    std::vector<std::size_t> outputs;
  };

  NcclCall call;
  std::vector<Input> inputs;
  std::vector<Output> outputs;  ///< In the order of writing: one may feed the next.
  std::vector<Edge> edges;      ///< A collective has the whole ring by rank, with idle edges.

  /// The size of each output. An all-gather has one output for each share on each rank.
  std::uint64_t bytes() const { return call.elements * size_of(call.dtype); }
  std::uint64_t input_bytes() const {
    return bytes() * (call.kind == CollectiveKind::reduce_scatter ? inputs.size() : 1);
  }
  /// The ring's edges that the first byte crosses in a row.
  int steps() const {
    const int ranks = static_cast<int>(edges.size());
    return (call.kind == CollectiveKind::all_reduce ? 2 : 1) * (ranks - 1);
  }
  /// Sends part of the next output to be added over the ring's edge that leaves `rank`.
  void carry(int rank, std::uint64_t size) {
    edges[rank].bytes += size;
    edges[rank].outputs.push_back(outputs.size());
  }
};

/// The data movement of one NCCL group. Collectives travel round a ring.
struct NcclGroup {
  /// `ring` has each rank once. The operations must have valid ranks and peers.
  NcclGroup(std::vector<int> rank_gpus, const std::vector<int>& ring,
            gsl::span<const NcclOperation> operations);

  void run(World& world) const;
  /// Spoils one rank's outputs as an aborted kernel does.
  void abandon(World& world, int rank) const;

  std::vector<int> gpus;  ///< By rank.
  std::vector<Exchange> exchanges;
  bool moves_bytes = true;
  std::string mismatch;  ///< Why the calls do not make a valid group; empty if they do.

 private:
  void add_collective(const std::vector<const NcclOperation*>& by_rank);
  void add_transfer(const NcclOperation& send, const NcclOperation& receive);

  std::vector<int> next_;  // By rank: the one after it in the ring.
};

}  // namespace dp::detail::simulation
