#pragma once

#include <array>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "dp/detail/planning/collective.hpp"
#include "dp/detail/values/nccl_call.hpp"
#include "dp/transport.hpp"

namespace dp::detail {

/// A sequence of steps that run in order: one of a rank's CUDA streams, or the CPU.
struct PlanStream {
  enum class Kind : std::uint8_t {
    host,
    kernels,
    checks,  ///< Kernels that only read, so that they hold up no others.
    nccl,
    up,    ///< Copies from host to device.
    down,  ///< Copies from device to host.
    link,  ///< Peer copies.
  };

  Kind kind = Kind::host;
  int rank = host_rank;
  int peer = host_rank;  ///< Where a link leads.

  bool runs_kernels() const { return kind == Kind::kernels || kind == Kind::checks; }

  friend bool operator<(const PlanStream& a, const PlanStream& b) {
    return std::tie(a.kind, a.rank, a.peer) < std::tie(b.kind, b.rank, b.peer);
  }
};

/// The host's scratch memory is a staging ring for each NUMA node that has ranks. Their addresses
/// start this far apart. The CPU uses only the first.
inline constexpr std::uintptr_t staging_ring_span = std::uintptr_t{1} << 48;

/// An address on a rank.
struct Place {
  int rank = host_rank;
  std::uintptr_t address = 0;
  bool in_scratch = false;
};

/// Payload, by what carried it.
struct Traffic {
  std::array<std::uint64_t, all_transports.size()> transports{};
  std::uint64_t host = 0;
  std::uint64_t local = 0;

  std::uint64_t total() const {
    return std::accumulate(transports.begin(), transports.end(), host + local);
  }
  std::uint64_t operator[](Transport transport) const {
    return transports.at(static_cast<std::size_t>(transport));
  }
  std::uint64_t& operator[](Transport transport) {
    return transports.at(static_cast<std::size_t>(transport));
  }
};

enum class Checking : std::uint8_t {
  off,
  on,
  /// NCCL's sums looked wrong, so dp's own are projected too, to see whether they look any better.
  confirming,
};

struct CopyStep {
  Place from;
  Place to;
};

/// Pack, unpack, commit, a local copy or checksums: one kernel, or the CPU on the host's stream.
struct MoveStep {
  std::vector<Move> moves;
};

struct ReduceStep {
  struct Operand {
    Place place;
    bool wide = false;
    int sum = -1;  ///< The result word that gets its checksum, if any.
  };

  Chunk chunk;
  Reduction reduction = Reduction::sum;
  bool exact = true;
  int divisor = 1;
  Operand output;
  std::vector<Operand> inputs = {};
};

/// One rank's share of a group. The steps of a group follow each other and are issued as one.
/// With Plan::by_kernels, dp's kernels make the calls.
struct NcclStep {
  struct Entry {
    NcclCall call;
    std::optional<Place> from;
    std::optional<Place> to;
  };

  std::vector<Entry> entries;
  bool closes_group = false;
};

struct ProjectStep {
  DType dtype = DType::float32;
  std::vector<Move> ranges;
};

/// One of a rank's result words. Those of checksums are added to in every run and never cleared,
/// which saves a step: two that agreed before a run agree after it only if that run's parts do.
struct ResultWord {
  int rank = host_rank;
  int word = 0;
};

/// Copies result words from a GPU to the staging ring.
struct FetchStep {
  ResultWord first;
  Place to;
};

/// Takes them out of the ring again.
struct CollectStep {
  ResultWord first;
  Place from;
};

/// Two checksums that must agree, and what carried the bytes between them.
struct Check {
  ResultWord sent;
  ResultWord received;
  Transport transport = Transport::staged;
};

/// The projections of one chunk of a reduction's result, which those of its inputs must add up to.
struct SumCheck {
  DType dtype = DType::float32;
  Reduction reduction = Reduction::sum;
  int blocks = 0;
  std::vector<ResultWord> inputs = {};
  ResultWord output = {};
};

/// How far an in-place reduction has come. What lies before has replaced the inputs.
struct Progress {
  std::vector<std::uint64_t> offsets;  ///< Flat offsets, by transfer; empty at the start.
  std::uint64_t payload = 0;

  std::uint64_t offset(std::size_t transfer) const {
    return offsets.empty() ? 0 : offsets[transfer];
  }
};

/// The host makes sure that everything before it arrived intact. Commits wait for it, since an
/// aborted collective lets its stream run on over partial output.
struct GateStep {
  std::vector<Check> checks;
  std::vector<SumCheck> sum_checks;
  Progress progress;  ///< Once the commits behind this gate are issued.
  Traffic traffic;    ///< The plan's, up to here.
  int commits = 0;    ///< The steps that wait for it.
};

struct Step {
  int stream = 0;          ///< Index into Plan::streams.
  std::vector<int> after;  ///< Earlier steps on other streams.
  std::uint64_t bytes = 0;
  std::variant<CopyStep, MoveStep, ReduceStep, NcclStep, ProjectStep, FetchStep, CollectStep,
               GateStep>
      action;
};

/// Running the steps one by one, in order, is a valid schedule, so no issue order can deadlock.
struct Plan {
  std::vector<PlanStream> streams;
  std::vector<Step> steps;
  std::vector<std::uint64_t> scratch;  ///< Bytes needed, by rank.
  std::vector<std::uint64_t> staging;  ///< By staging ring.
  std::vector<int> results;            ///< The words of checksums and projections, by rank + 1.
  std::uint64_t projected_bytes = 0;   ///< In each block.
  Checking checking = Checking::off;
  bool by_kernels = false;  ///< It is of Algorithm::kernels, which check for themselves.
  Traffic traffic;
  std::string route;
};

}  // namespace dp::detail
