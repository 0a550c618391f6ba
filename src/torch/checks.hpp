#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "tensors.hpp"

namespace dp::detail::libtorch {

/// Refuses another dtype or shape. The extents along `free_dim` may differ.
inline void check_matches(const at::Tensor& tensor, std::string_view call, const std::string& name,
                          const at::Tensor& like, const std::string& like_name,
                          std::optional<std::int64_t> free_dim = {}) {
  if (tensor.scalar_type() != like.scalar_type()) {
    throw InvalidArgument(call, name,
                          std::string("is ") + c10::toString(tensor.scalar_type()) + ", but " +
                              like_name + " is " + c10::toString(like.scalar_type()));
  }
  bool alike = tensor.dim() == like.dim();
  for (std::int64_t d = 0; alike && d < like.dim(); ++d) {
    alike = d == free_dim || tensor.size(d) == like.size(d);
  }
  if (alike) return;
  throw InvalidArgument(
      call, name,
      "has shape " + to_string(tensor.sizes().vec()) + ", but " + like_name + " has " +
          to_string(like.sizes().vec()) +
          (free_dim ? "; only dimension " + std::to_string(*free_dim) + " may differ" : ""));
}

/// The GPU of each tensor in a list that is not empty, or a refusal.
inline DeviceList gpus_of(const TensorVector& tensors, std::string_view call,
                          const std::string& argument) {
  if (tensors.empty()) throw InvalidArgument(call, argument, "is empty");
  DeviceList devices;
  for (const at::Tensor& tensor : tensors) {
    const std::string name = indexed(argument, devices.size());
    check_dense(tensor, call, name);
    if (tensor.is_cpu()) throw InvalidArgument(call, name, "is on the CPU, and must be on a GPU");
    devices.push_back(location_of(tensor));
  }
  return devices;
}

/// The one device of all the tensors in a list that is not empty, or a refusal.
inline Device home_of(const TensorVector& tensors, std::string_view call,
                      const std::string& argument) {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    check_dense(tensors[i], call, indexed(argument, i));
    if (tensors[i].device() == tensors.front().device()) continue;
    throw InvalidArgument(call, indexed(argument, i),
                          "is on " + to_string(location_of(tensors[i])) + ", but " +
                              indexed(argument, 0) + " is on " +
                              to_string(location_of(tensors.front())));
  }
  return location_of(tensors.front());
}

/// Refuses parts that cannot be joined into something like `like`. Returns their extents.
inline std::vector<std::int64_t> extents_of(const TensorVector& parts, std::string_view call,
                                            const std::string& argument, const at::Tensor& like,
                                            const std::string& like_name, std::int64_t dim) {
  std::vector<std::int64_t> extents;
  for (const at::Tensor& part : parts) {
    check_matches(part, call, indexed(argument, extents.size()), like, like_name, dim);
    extents.push_back(part.size(dim));
  }
  return extents;
}

inline void check_split(const std::vector<std::int64_t>& sizes, std::int64_t extent,
                        std::string_view call, const std::string& argument) {
  std::int64_t left = extent;
  for (const std::int64_t size : sizes) left = size < 0 || size > left ? -1 : left - size;
  if (left == 0) return;
  throw InvalidArgument(call, argument,
                        "has sizes " + to_string(sizes) +
                            ", which must be 0 or more and add up to " + std::to_string(extent));
}

}  // namespace dp::detail::libtorch
