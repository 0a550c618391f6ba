#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace dp {

/// An argument that every replica gets in full, such as an attention mask. The replica's forward
/// receives a tensor.
struct Whole : at::Tensor {
  explicit Whole(at::Tensor tensor) : at::Tensor(std::move(tensor)) {}
};

namespace detail::libtorch {

/// Sequential goes by its arguments' exact types.
inline at::Tensor& unmarked(Whole& whole) { return whole; }
template <class T>
T& unmarked(T& value) {
  return value;
}

template <class T, template <class...> class Template>
inline constexpr bool is_a = false;
template <template <class...> class Template, class... Parts>
inline constexpr bool is_a<Template<Parts...>, Template> = true;

template <class T>
inline constexpr bool is_array = false;
template <class T, std::size_t N>
inline constexpr bool is_array<std::array<T, N>> = true;

/// Calls `visit(at::Tensor&, bool whole)` for each tensor in a value, undefined ones included.
/// With `Strict`, a type that might hide tensors does not compile.
template <bool Strict, class T, class Visit>
void for_each_tensor(T& value, const Visit& visit) {
  if constexpr (std::is_base_of_v<at::Tensor, T>) {
    visit(value, std::is_same_v<T, Whole>);
  } else if constexpr (is_a<T, std::tuple> || is_a<T, std::pair>) {
    std::apply([&](auto&... parts) { (for_each_tensor<Strict>(parts, visit), ...); }, value);
  } else if constexpr (is_a<T, std::optional>) {
    if (value) for_each_tensor<Strict>(*value, visit);
  } else if constexpr (is_a<T, std::map>) {
    for (auto& entry : value) for_each_tensor<Strict>(entry.second, visit);
  } else if constexpr (is_a<T, std::vector> || is_array<T>) {
    if constexpr (!std::is_arithmetic_v<typename T::value_type>) {
      for (auto& item : value) for_each_tensor<Strict>(item, visit);
    }
  } else {
    static_assert(
        !Strict || std::is_arithmetic_v<T> || std::is_enum_v<T> || std::is_same_v<T, std::string>,
        "dp::DataParallel cannot find the tensors in this result. Use run() with a function that "
        "returns them in a tuple, vector or map");
  }
}

}  // namespace detail::libtorch
}  // namespace dp
