#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "dp/tensor.hpp"

namespace dp {

/// A place in a module that refers to a tensor: what it refers to now, and how to change that.
class Slot {
 public:
  /// The tensor's memory lasts as long as the Replicas or Replica, or as long as a copy of the
  /// tensor.
  using Rebind = std::function<void(const Tensor&)>;

  // NOLINTBEGIN(google-explicit-constructor): a member stands for its slot.
  Slot(Tensor& member)
      : holder_(&member),
        member_(&member),
        storage_(&member.storage()),
        rebind_([&member](const Tensor& tensor) { member = tensor; }) {}

  Slot(TensorView& member)
      : holder_(&member),
        member_(&member),
        rebind_([&member](const TensorView& view) { member = view; }) {}

  /// One that cannot be rebound, which is enough for adopt_replicas.
  Slot(const TensorView& view) : view_(view) {}
  // NOLINTEND(google-explicit-constructor)

  /// A pointer to row-major elements.
  template <class T>
  Slot(T*& pointer, Device device, detail::Extents shape)
      : holder_(static_cast<const void*>(&pointer)),
        view_(std::in_place, pointer, device, std::move(shape)),
        rebind_([&pointer](const Tensor& tensor) { pointer = static_cast<T*>(tensor.data()); }) {}

  /// Anything else. `holder` is the object that `rebind` changes; by its address dp tells whether
  /// two modules share it.
  template <class Holder>
  Slot(Holder& holder, TensorView view, Rebind rebind)
      : holder_(std::addressof(holder)), view_(std::move(view)), rebind_(std::move(rebind)) {}

  const TensorView& view() const noexcept { return view_ ? *view_ : *member_; }
  /// What keeps the view's memory alive, if that is known.
  std::shared_ptr<void> storage() const { return storage_ ? *storage_ : nullptr; }
  const void* holder() const noexcept { return holder_; }
  /// Does nothing if the slot cannot be rebound.
  void rebind(const Tensor& tensor) const {
    if (rebind_) rebind_(tensor);
  }

 private:
  const void* holder_ = nullptr;
  const TensorView* member_ = nullptr;
  const std::shared_ptr<void>* storage_ = nullptr;
  std::optional<TensorView> view_;
  Rebind rebind_;
};

class Visitor;

namespace detail {

/// A tensor is a value, which sync() carries, or a gradient. A buffer is a value that is no
/// parameter, so replicas may differ in it.
enum class Role : std::uint8_t { value, gradient, buffer };

template <class M, class = void>
inline constexpr bool visits_itself = false;
template <class M>
inline constexpr bool visits_itself<
    M, std::void_t<decltype(std::declval<M&>().visit_tensors(std::declval<Visitor&>()))>> = true;

template <class M, class = void>
inline constexpr bool has_free_visit = false;
template <class M>
inline constexpr bool has_free_visit<
    M, std::void_t<decltype(visit_tensors(std::declval<M&>(), std::declval<Visitor&>()))>> = true;

template <class M>
void visit_module(M& module, Visitor& visitor) {
  if constexpr (visits_itself<M>) {
    module.visit_tensors(visitor);
  } else {
    static_assert(has_free_visit<M>,
                  "dp needs a module that is not const, with a member visit_tensors(dp::Visitor&) "
                  "or a free visit_tensors(Module&, dp::Visitor&) in its namespace; or wrap it in "
                  "dp::described(module, lambda)");
    visit_tensors(module, visitor);
  }
}

}  // namespace detail

/// What a module tells about its tensors, in the same order each time:
///
///   void visit_tensors(dp::Visitor& visit) {
///     visit.parameter("weight", weight, weight_gradient);
///     visit.buffer("mean", {mean_pointer, device, {channels}});
///     visit.child("head", head);
///   }
class Visitor {
 public:
  Visitor(const Visitor&) = delete;
  Visitor& operator=(const Visitor&) = delete;
  virtual ~Visitor() = default;

  void parameter(std::string_view name, const Slot& value) {
    on_tensor(detail::Role::value, name, value);
  }
  /// While the source's gradient is empty or null, the parameter counts as frozen.
  void parameter(std::string_view name, const Slot& value, const Slot& gradient) {
    parameter(name, value);
    on_tensor(detail::Role::gradient, name, gradient);
  }
  void buffer(std::string_view name, const Slot& value) {
    on_tensor(detail::Role::buffer, name, value);
  }

  /// Visits a module inside this one. Its tensors' names start with `name` and a dot.
  template <class M>
  void child(std::string_view name, M& module) {
    path_.push_back(name);
    detail::visit_module(module, *this);
    path_.pop_back();
  }

  /// A member that says where the module lies. In a new replica it is set to the replica's GPU.
  void device(Device& member) { on_device(member); }

 protected:
  Visitor() = default;

  std::string full_name(std::string_view name) const {
    std::string text;
    for (const std::string_view part : path_) text.append(part) += '.';
    return text.append(name);
  }

 private:
  virtual void on_tensor(detail::Role role, std::string_view name, const Slot& slot) = 0;
  virtual void on_device(Device& /*member*/) {}

  std::vector<std::string_view> path_;
};

/// A module together with the function that visits it and its replicas.
template <class M>
struct Described {
  using Module = M;

  M* module;
  std::function<void(M&, Visitor&)> visit;
};

/// Stands in for `module` where its type has no visit_tensors: `visit(M&, dp::Visitor&)` is used.
template <class M, class Visit>
Described<M> described(M& module, Visit visit) {
  return {std::addressof(module), std::move(visit)};
}

}  // namespace dp
