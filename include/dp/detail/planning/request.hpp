#pragma once

#include <cstdint>
#include <vector>

#include "dp/detail/values/layout.hpp"
#include "dp/error.hpp"
#include "dp/reduction.hpp"

// A request says which bytes go where, whatever the route. The tensors that travel together are
// laid end to end on a *wire*, a range of offsets that each endpoint maps to its own memory.

namespace dp::detail {

/// Stands for the host where a rank is expected.
inline constexpr int host_rank = -1;

/// A stretch of a wire. Sections are the stretches that no chunk may straddle: one large tensor,
/// or many small ones.
struct Stretch {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  DType dtype = DType::uint8;

  std::uint64_t end() const { return offset + bytes; }
};

/// Where an endpoint keeps a stretch of the wire.
struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  Region region;
  /// Contiguous, and of a kind that links can reach; anything else passes through scratch memory.
  bool direct = false;

  std::uint64_t end() const { return offset + bytes; }
};

struct Endpoint {
  int rank = host_rank;
  std::vector<Extent> extents;  ///< In wire order. Padding lies between them.
};

/// Bytes from one place to one or more others, each on a different rank.
struct Flow {
  std::vector<Stretch> sections;
  Endpoint source;
  std::vector<Endpoint> targets;
};

/// One input per rank, reduced into one output or into one per rank.
struct Fold {
  std::vector<Stretch> sections;
  std::vector<Endpoint> inputs;
  std::vector<Endpoint> outputs;
};

/// Has flows or folds, not both.
struct Request {
  const char* call = "";  ///< "dp::Replicator::broadcast"
  const char* name = "";  ///< "broadcast"
  std::vector<Flow> flows;
  std::vector<Fold> folds;
  Reduction reduction = Reduction::sum;
  bool in_place = false;  ///< Some output of a fold is an input, so results must be committed.
  std::vector<std::vector<Move>> local;  ///< By rank, or empty: copies that stay within it.
  std::vector<Unrecoverable::Buffer> written;
};

}  // namespace dp::detail
