#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "dp/detail/api/arguments.hpp"
#include "dp/detail/modules/module_tensors.hpp"
#include "dp/detail/values/overlap_sweep.hpp"

namespace dp::detail {

/// Whether two views are the same tensor, whatever device each claims.
inline bool same_tensor(const TensorView& a, const TensorView& b) {
  if (a.data() != b.data() || a.dtype() != b.dtype() || a.shape() != b.shape() ||
      a.strides().size() != a.shape().size() || b.strides().size() != b.shape().size()) {
    return false;
  }
  for (std::size_t d = 0; d < a.shape().size(); ++d) {
    if (a.shape()[d] > 1 && a.strides()[d] != b.strides()[d]) return false;
  }
  return true;
}

/// The same elements at another place, and writable.
inline TensorView relocated(const TensorView& view, void* data, Device device) {
  return {data, device, view.dtype(), view.shape(), view.strides()};
}

/// The source module's tensors of one role, and which of them share memory. Only owners travel.
/// Every other tensor equals an owner or is a view into one that has no gaps.
class Ties {
 public:
  Ties() = default;

  /// Throws if a tensor is malformed, lies apart from the rest, or overlaps another in any other
  /// way.
  Ties(const char* call, ModuleTensors source)
      : source_(std::move(source)), owner_(source_.size()) {
    check_length(source_.size(), {call, "module"});
    std::vector<Candidate> candidates;
    for (std::size_t i = 0; i < source_.size(); ++i) {
      if (!source_[i].present()) continue;
      check(call, i, candidates.empty() ? i : candidates.front().index);
      const TensorView& view = source_[i].tensor;
      candidates.push_back({i, bounds_of(view), !region_of(view, memory_order(view)).layout});
    }
    // Whatever can own a tensor comes before it.
    std::sort(candidates.begin(), candidates.end(), [](const Candidate& a, const Candidate& b) {
      return std::tie(a.bounds.begin, b.bounds.end, b.dense, a.index) <
             std::tie(b.bounds.begin, a.bounds.end, a.dense, b.index);
    });
    // Owners are apart from each other, so one that holds a tensor is the only one to overlap it.
    OverlapSweep sweep(call, "the module's tensors", candidates.size());
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      const Candidate& next = candidates[i];
      ByteSet set(source_[next.index].tensor);
      if (const std::optional<std::size_t> owner = sweep.find(set)) {
        check_holds(call, candidates[*owner], next);
        owner_[next.index] = candidates[*owner].index;
        continue;
      }
      sweep.add(i, std::move(set));
      owner_[next.index] = next.index;
      owners_.push_back(next.index);
    }
    std::sort(owners_.begin(), owners_.end());
  }

  const ModuleTensors& source() const noexcept { return source_; }
  bool empty() const noexcept { return owners_.empty(); }
  /// Where the tensors lie; the host if there is none.
  Device device() const { return empty() ? Device::host() : source_[owners_[0]].tensor.device(); }

  /// Positions in source(), ascending.
  const std::vector<std::size_t>& owners() const noexcept { return owners_; }
  /// Tensor i is present.
  std::size_t owner_of(std::size_t i) const { return owner_[i]; }
  /// The position in owners() of its owner.
  std::size_t owner_number(std::size_t i) const {
    return std::lower_bound(owners_.begin(), owners_.end(), owner_[i]) - owners_.begin();
  }

  std::vector<std::string> owner_names() const {
    std::vector<std::string> names;
    for (const std::size_t i : owners_) names.push_back(source_[i].name);
    return names;
  }
  TensorList owner_views() const {
    TensorList views;
    for (const std::size_t i : owners_) views.push_back(source_[i].tensor);
    return views;
  }

  /// Every tensor of a replica whose owners are `arena`, from allocate_arena(owner_views()).
  Bindings bindings(const std::vector<Tensor>& arena) const {
    Bindings all(source_.size());
    for (std::size_t i = 0; i < source_.size(); ++i) {
      if (!source_[i].present()) continue;
      const Tensor& owner = arena[owner_number(i)];
      all[i] = Tensor(place(i, owner), owner.storage());
    }
    return all;
  }

  /// Throws unless the replica has the source's names, in the source's order.
  void check_names(const char* call, int rank, const ModuleTensors& replica) const {
    for (std::size_t i = 0; i < std::max(source_.size(), replica.size()); ++i) {
      if (i < source_.size() && i < replica.size() && source_[i].name == replica[i].name) continue;
      const auto name = [i](const ModuleTensors& list) {
        return i < list.size() ? list[i].name : "nothing more";
      };
      throw InvalidArgument(call, tensor_argument(rank, ""),
                            "visits " + name(replica) + " where the source visits " +
                                name(source_) +
                                ". Both must have the same tensors in the same order");
    }
  }

  /// A replica's owners. Throws unless its tensors have the source's dtypes, shapes and ties.
  TensorList owners_in(const char* call, int rank, const ModuleTensors& replica) const {
    check_names(call, rank, replica);
    for (std::size_t i = 0; i < source_.size(); ++i) check_like_source(call, rank, i, replica[i]);
    for (std::size_t i = 0; i < source_.size(); ++i) {
      if (!source_[i].present() || owner_[i] == i) continue;
      const TensorView& owner = replica[owner_[i]].tensor;
      const TensorView& model = source_[owner_[i]].tensor;
      const bool same_order = same_tensor(source_[i].tensor, model) ||
                              same_tensor(owner, relocated(model, owner.data(), owner.device()));
      if (same_order && same_tensor(replica[i].tensor, place(i, owner))) continue;
      throw InvalidArgument(call, tensor_argument(rank, replica[i].name),
                            "must share memory with " + source_[owner_[i]].name +
                                " in the same way as in the source");
    }
    TensorList views;
    for (const std::size_t i : owners_) views.push_back(replica[i].tensor);
    return views;
  }

 private:
  struct Candidate {
    std::size_t index;
    Bounds bounds;
    bool dense;
  };

  std::string argument(std::size_t i) const {
    return tensor_argument(source_module, source_[i].name);
  }

  void check(const char* call, std::size_t i, std::size_t first) const {
    const TensorView& view = source_[i].tensor;
    const std::string name = argument(i);
    check_form(view, {call, name.c_str()});
    if (!view.data()) throw InvalidArgument(call, name, "has elements but a null address");
    if (const Device home = source_[first].tensor.device(); view.device() != home) {
      throw InvalidArgument(call, name,
                            "is on " + to_string(view.device()) + " and " + argument(first) +
                                " on " + to_string(home) + ", but a module lies on one device");
    }
  }

  void check_like_source(const char* call, int rank, std::size_t i, const ModuleTensor& own) const {
    const TensorView& model = source_[i].tensor;
    if (!source_[i].present() && (!own.present() || own.role == Role::gradient)) return;
    if (own.present() && own.tensor.dtype() == model.dtype() &&
        own.tensor.shape() == model.shape()) {
      return;
    }
    const auto form = [](const TensorView& view) {
      return std::string(to_string(view.dtype())) + " " + to_string(view.shape());
    };
    throw InvalidArgument(call, tensor_argument(rank, own.name),
                          "is " + (own.present() ? form(own.tensor) : "absent") + ", and " +
                              argument(i) + " is " + form(model) +
                              ". If the source has changed its form, replicate it again");
  }

  /// Throws unless `owner` can stand for `next`, which overlaps it.
  void check_holds(const char* call, const Candidate& owner, const Candidate& next) const {
    const TensorView& view = source_[next.index].tensor;
    const TensorView& other = source_[owner.index].tensor;
    // A gradient is reduced in its owner's dtype.
    const bool typed = source_[next.index].role == Role::value || view.dtype() == other.dtype();
    if (same_tensor(view, other) || (typed && owner.dense && next.bounds.end <= owner.bounds.end))
      return;
    throw InvalidArgument(call, argument(next.index),
                          "partly overlaps " + argument(owner.index) +
                              ". Also visit a tensor without gaps that holds both");
  }

  /// Tensor i in a replica that has `owner` for its owner.
  TensorView place(std::size_t i, const TensorView& owner) const {
    const TensorView& view = source_[i].tensor;
    const TensorView& model = source_[owner_[i]].tensor;
    if (same_tensor(view, model)) return owner;
    const std::ptrdiff_t offset =
        static_cast<std::byte*>(view.data()) - static_cast<std::byte*>(model.data());
    return relocated(view, static_cast<std::byte*>(owner.data()) + offset, owner.device());
  }

  ModuleTensors source_;
  std::vector<std::size_t> owner_;   // For each present tensor.
  std::vector<std::size_t> owners_;  // Ascending.
};

}  // namespace dp::detail
