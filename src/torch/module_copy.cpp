#include "module_copy.hpp"

#include <map>
#include <utility>

namespace dp::detail::libtorch {

void ModuleCopy::bind(const ModuleTree& source, const Snapshot& snapshot, Arena arena,
                      const char* call) {
  if (!tree_.current()) tree_ = ModuleTree(module());
  if (const std::string difference = source.difference(tree_); !difference.empty()) {
    throw InvalidArgument(call, "a replica", "is unlike the source: its " + difference);
  }
  arena_ = std::move(arena);
  handles_.assign(snapshot.values().size(), {});
  std::map<const c10::TensorImpl*, std::size_t> value_of;
  for (std::size_t i = 0; i < source.places().size(); ++i) {
    const ModuleTree::Place& place = tree_.places()[i];
    at::Tensor& slot = *place.slot;
    if (!source.places()[i].slot->defined()) slot = at::Tensor();
    if (!snapshot.value_at(i)) continue;
    const std::size_t value = snapshot.value_at(i).value();

    const auto taken = value_of.find(slot.unsafeGetTensorImpl());
    if (taken != value_of.end() && taken->second == value) continue;
    if (taken != value_of.end() && place.kind != ModuleTree::Kind::member) {
      throw InvalidArgument(call, "a replica",
                            "ties " + place.name + " to " + snapshot.values()[taken->second].name +
                                ", and the source does not");
    }
    if (taken == value_of.end() && slot.defined()) {
      slot.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
      slot.set_data(arena_.tensors[value]);
    } else if (handles_[value].empty()) {
      slot = arena_.tensors[value].variable_data();
    } else {
      slot = handles_[value].front();
      continue;
    }
    value_of.emplace(slot.unsafeGetTensorImpl(), value);
    handles_[value].push_back(slot);
  }
}

bool ModuleCopy::bound() const {
  for (std::size_t value = 0; value < handles_.size(); ++value) {
    for (const at::Tensor& handle : handles_[value]) {
      if (!handle.is_alias_of(arena_.tensors[value])) return false;
    }
  }
  return true;
}

// train() also sets a module's children, which come later in the list.
void ModuleCopy::copy_modes(const ModuleTree& source) const {
  for (std::size_t i = 0; i < source.entries().size(); ++i) {
    const bool training = source.entries()[i].module->is_training();
    Module& own = *tree_.entries()[i].module;
    if (own.is_training() != training) own.train(training);
  }
}

}  // namespace dp::detail::libtorch
