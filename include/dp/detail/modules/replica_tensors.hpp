#pragma once

#include <string>
#include <vector>

#include "dp/detail/modules/bucket_layout.hpp"
#include "dp/detail/modules/ties.hpp"

namespace dp::detail {

/// The dtype in which a gradient is added: a complex number is two real ones.
constexpr DType real_dtype(DType dtype) {
  if (dtype == DType::complex32) return DType::float16;
  if (dtype == DType::complex64) return DType::float32;
  return dtype == DType::complex128 ? DType::float64 : dtype;
}

inline bool has_gaps(const TensorView& view) {
  return view.elements() != 0 && region_of(view, memory_order(view)).layout != nullptr;
}

/// "float32 [3, 5]", with the strides unless it is row-major.
inline std::string form_text(const TensorView& view) {
  const std::string text = std::string(to_string(view.dtype())) + " " + to_string(view.shape());
  if (view.elements() == 0 || is_row_major(view)) return text;
  Strides strides = view.strides();
  for (std::size_t d = 0; d < strides.size(); ++d) strides[d] *= view.shape()[d] > 1 ? 1 : 0;
  return text + " with strides " + to_string(strides);
}

/// The tensors of one rank's module. Its *trained parameters* are the gradients that are owners,
/// each with the value that it was visited with.
class ReplicaTensors {
 public:
  /// Throws unless they lie on `device`, and can travel on a stream.
  ReplicaTensors(const char* call, const ModuleVisit& module, Device device)
      : values_(call, list_tensors(module, Role::value)),
        gradients_(call, list_tensors(module, Role::gradient)) {
    struct Roles final : Visitor {
      explicit Roles(ReplicaTensors& listed) : tensors(listed) {}
      void on_tensor(Role role, std::string_view /*name*/, const Slot& /*slot*/) override {
        if (role == Role::gradient) return tensors.value_of_.push_back(tensors.buffers_.size() - 1);
        tensors.buffers_.push_back(role == Role::buffer);
      }
      ReplicaTensors& tensors;
    } roles(*this);
    module(roles);

    for (const Ties* ties : {&values_, &gradients_}) {
      for (const std::size_t i : ties->owners()) check(call, ties->source()[i], device);
    }
  }

  const Ties& values() const { return values_; }
  const Ties& gradients() const { return gradients_; }
  bool is_buffer(std::size_t value) const { return buffers_[value]; }

  std::size_t trained() const { return gradients_.owners().size(); }
  const ModuleTensor& gradient(std::size_t parameter) const {
    return gradients_.source()[gradients_.owners()[parameter]];
  }
  /// Its position among the values.
  std::size_t value_number(std::size_t parameter) const {
    return value_of_[gradients_.owners()[parameter]];
  }
  const ModuleTensor& value(std::size_t parameter) const {
    return values_.source()[value_number(parameter)];
  }

  std::vector<BucketLayout::Parameter> parameters() const {
    std::vector<BucketLayout::Parameter> all;
    for (std::size_t i = 0; i < trained(); ++i) {
      const Tensor& own = gradient(i).tensor;
      all.push_back({own.dtype(), value(i).tensor.dtype(), own.elements()});
    }
    return all;
  }

  /// Throws unless each gradient's elements pair off with its value's, as shards need.
  void check_pairs(const char* call) const {
    std::vector<bool> taken(values_.source().size());
    for (std::size_t i = 0; i < value_of_.size(); ++i) {
      const ModuleTensor& own = gradients_.source()[i];
      if (!own.present()) continue;
      const std::size_t number = value_of_[i];
      const ModuleTensor& paired = values_.source()[number];
      const auto refuse = [&](const std::string& problem) {
        throw InvalidArgument(call, tensor_argument(source_module, own.name),
                              problem + ", so they cannot be cut into shards");
      };
      if (!paired.present() || own.tensor.shape() != paired.tensor.shape() ||
          memory_order(own.tensor) != memory_order(paired.tensor)) {
        refuse("is " + form_text(own.tensor) + " and its parameter " + form_text(paired.tensor));
      }
      const std::size_t owner = gradients_.owner_of(i);
      const std::size_t value_owner = values_.owner_of(number);
      const bool alike =
          owner == i ? same_tensor(paired.tensor, values_.source()[value_owner].tensor) &&
                           !taken[value_owner]
                     : values_.source()[value_of_[owner]].present() &&
                           values_.owner_of(value_of_[owner]) == value_owner &&
                           offset_in_owner(gradients_, i) / size_of(own.tensor.dtype()) ==
                               offset_in_owner(values_, number) / size_of(paired.tensor.dtype());
      if (!alike)
        refuse("and its parameter do not share memory with other tensors in the same way");
      if (owner == i) taken[value_owner] = true;
    }
  }

  /// A line for each tensor, with all that ranks must agree on.
  std::vector<std::string> lines() const {
    std::vector<std::string> all;
    std::size_t next = 0;
    for (std::size_t i = 0; i < buffers_.size(); ++i) {
      all.push_back((buffers_[i] ? "the buffer " : "the parameter ") + line_of(values_, i));
      const bool visited = next < value_of_.size() && value_of_[next] == i;
      if (visited && gradients_.source()[next].present()) {
        all.back() += " with " + line_of(gradients_, next);
      } else if (!buffers_[i]) {
        all.back() += " without a gradient";
      }
      next += visited ? 1 : 0;
    }
    return all;
  }

 private:
  static void check(const char* call, const ModuleTensor& owner, Device device) {
    const auto refuse = [&](const std::string& problem) {
      throw InvalidArgument(call, tensor_argument(source_module, owner.name), problem);
    };
    const Tensor& tensor = owner.tensor;
    if (tensor.device() != device)
      refuse("is on " + to_string(tensor.device()) + ", and this rank on " + to_string(device));
    if (has_gaps(tensor))
      refuse("has gaps: it is " + form_text(tensor) + ". Also visit a tensor that holds it");
    const DType dtype = real_dtype(tensor.dtype());
    if (owner.role == Role::gradient && (dtype < DType::float16 || dtype > DType::float64)) {
      refuse("is " + std::string(to_string(tensor.dtype())) +
             ", and a gradient has floats of at least 16 bits");
    }
  }

  static std::uint64_t offset_in_owner(const Ties& ties, std::size_t i) {
    return static_cast<std::byte*>(ties.source()[i].tensor.data()) -
           static_cast<std::byte*>(ties.source()[ties.owner_of(i)].tensor.data());
  }

  static std::string line_of(const Ties& ties, std::size_t i) {
    const ModuleTensor& own = ties.source()[i];
    std::string text = own.name + " (" + form_text(own.tensor);
    if (own.present() && ties.owner_of(i) != i) {
      text += ", from byte " + std::to_string(offset_in_owner(ties, i)) + " of " +
              ties.source()[ties.owner_of(i)].name;
    }
    return text + ")";
  }

  Ties values_;
  Ties gradients_;
  std::vector<bool> buffers_;          // By value.
  std::vector<std::size_t> value_of_;  // By gradient.
};

}  // namespace dp::detail
