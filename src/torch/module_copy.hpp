#pragma once

#include <memory>

#include "arena.hpp"
#include "module_tree.hpp"
#include "snapshot.hpp"

namespace dp::detail::libtorch {

/// A copy of the source module whose tensors lie in an arena.
class ModuleCopy {
 public:
  explicit ModuleCopy(const std::shared_ptr<Module>& module) : tree_(module) {}

  const std::shared_ptr<Module>& module() const { return tree_.entries().front().module; }
  const ModuleTree& tree() const { return tree_; }
  const Arena& arena() const { return arena_; }
  /// The module's tensor objects for one of the snapshot's values. There are several where a tie
  /// in the source did not survive clone(); they share their memory and their gradient.
  const TensorVector& handles(std::size_t value) const { return handles_[value]; }

  /// Points the module's tensors at the arena, in place where it can, so that members which dp
  /// cannot see follow. Their histories are cleared.
  void bind(const ModuleTree& source, const Snapshot& snapshot, Arena arena, const char* call);
  /// Whether each tensor still lies where bind() put it.
  bool bound() const;
  void copy_modes(const ModuleTree& source) const;

 private:
  ModuleTree tree_;
  Arena arena_;
  TensorTable handles_;
};

}  // namespace dp::detail::libtorch
