#pragma once

#include <memory>
#include <vector>

#include "crew.hpp"
#include "replica_group.hpp"

// Autograd's engine runs every GPU's part of a backward pass at once. To keep to a cap, each
// replica's graph is hidden from it behind one node, which differentiates them on the crew.

namespace dp::detail::libtorch {

/// One replica's hidden graph.
struct Enclosure {
  /// Gradients that reach the parameters' edges are passed on along the same edges outside.
  explicit Enclosure(const Edges& parameters) : inner(parameters), outer(parameters) {}

  /// An alias of a tensor from outside, whose history ends here.
  at::Tensor admit(const at::Tensor& tensor);

  Edges inner;
  Edges outer;  ///< For each of `inner`.
  TensorVector outputs;
};

/// Aliases of the enclosures' outputs for use outside, as [rank][output].
TensorTable enclose(const std::shared_ptr<Crew>& crew, const StreamList& streams,
                    std::vector<Enclosure> enclosures);

}  // namespace dp::detail::libtorch
