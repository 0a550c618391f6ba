#pragma once

// The three visits that dp makes to a module: to list its tensors, to see whether they have moved,
// and to rebind them.

#include <optional>
#include <string>
#include <vector>

#include "dp/detail/modules/any_replicas.hpp"

namespace dp::detail {

struct ModuleTensor {
  std::string name;
  Role role = Role::value;
  Tensor tensor;
  const void* holder = nullptr;

  /// Whether there is anything to carry.
  bool present() const {
    return tensor.elements() != 0 && (role == Role::value || tensor.data() != nullptr);
  }
};

/// A module's tensors of one role, in the order of the visit.
using ModuleTensors = std::vector<ModuleTensor>;

/// Visits a module with two callbacks: `tensor(name, slot)` for each tensor of one role, where
/// name() builds its full name, and `device(member)`.
template <class OnTensor, class OnDevice>
void visit_with(const ModuleVisit& module, Role role, OnTensor tensor, OnDevice device) {
  struct Callbacks final : Visitor {
    Callbacks(Role of, OnTensor& t, OnDevice& d) : role(of), tensor(t), device(d) {}
    void on_tensor(Role of, std::string_view name, const Slot& slot) override {
      if ((of == Role::buffer ? Role::value : of) == role)
        tensor([&] { return full_name(name); }, slot);
    }
    void on_device(Device& member) override { device(member); }

    Role role;
    OnTensor& tensor;
    OnDevice& device;
  } visitor(role, tensor, device);
  module(visitor);
}

inline void ignore_device(Device& /*member*/) {}

inline ModuleTensors list_tensors(const ModuleVisit& module, Role role) {
  ModuleTensors found;
  const auto add = [&](const auto& name, const Slot& slot) {
    found.push_back({name() + (role == Role::gradient ? ".grad" : ""), role,
                     Tensor(slot.view(), slot.storage()), slot.holder()});
  };
  visit_with(module, role, add, ignore_device);
  return found;
}

/// Whether the module still has these views. It builds no name and copies no view.
inline bool matches(const ModuleVisit& module, Role role, const ModuleTensors& tensors) {
  auto next = tensors.begin();
  bool same = true;
  const auto compare = [&](const auto& /*name*/, const Slot& slot) {
    same = same && next != tensors.end();
    if (!same) return;
    const TensorView& was = next++->tensor;
    const TensorView& is = slot.view();
    same = is.data() == was.data() && is.device() == was.device() && is.dtype() == was.dtype() &&
           is.shape() == was.shape() && is.strides() == was.strides();
  };
  visit_with(module, role, compare, ignore_device);
  return same && next == tensors.end();
}

/// What each tensor of a module is to become; nothing leaves it as it is.
using Bindings = std::vector<std::optional<Tensor>>;

inline void rebind(const ModuleVisit& module, Role role, const Bindings& bindings) {
  auto next = bindings.begin();
  const auto bind = [&](const auto& /*name*/, const Slot& slot) {
    if (next == bindings.end()) return;
    if (const std::optional<Tensor>& tensor = *next++) slot.rebind(*tensor);
  };
  visit_with(module, role, bind, ignore_device);
}

/// The bindings that make a module refer to these very tensors.
inline Bindings bindings_to(const ModuleTensors& tensors) {
  Bindings bindings(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].present()) bindings[i] = tensors[i].tensor;
  }
  return bindings;
}

/// Calls `action` on each member that the module gives to Visitor::device.
template <class Action>
void for_each_device(const ModuleVisit& module, Action action) {
  visit_with(
      module, Role::value, [](const auto& /*name*/, const Slot& /*slot*/) {}, action);
}

}  // namespace dp::detail
