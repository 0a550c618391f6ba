#pragma once

#include <array>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

// CUDA's half types, declared here so that views of them need none of its headers.
struct __half;         // NOLINT(bugprone-reserved-identifier)
struct __nv_bfloat16;  // NOLINT(bugprone-reserved-identifier)

namespace dp {

enum class DType : std::uint8_t {
  boolean,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
  float8_e4m3,
  float8_e5m2,
  float16,
  bfloat16,
  float32,
  float64,
  complex32,
  complex64,
  complex128,
};

namespace detail {

struct DTypeRow {
  std::string_view name;
  std::size_t bytes;
};

inline constexpr std::array<DTypeRow, 18> dtype_rows{{
    {"bool", 1},
    {"int8", 1},
    {"uint8", 1},
    {"int16", 2},
    {"uint16", 2},
    {"int32", 4},
    {"uint32", 4},
    {"int64", 8},
    {"uint64", 8},
    {"float8_e4m3", 1},
    {"float8_e5m2", 1},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex32", 4},
    {"complex64", 8},
    {"complex128", 16},
}};

constexpr bool is_known(DType dtype) { return static_cast<std::size_t>(dtype) < dtype_rows.size(); }

}  // namespace detail

/// The bytes of one element.
constexpr std::size_t size_of(DType dtype) {
  return detail::dtype_rows.at(static_cast<std::size_t>(dtype)).bytes;
}

constexpr std::string_view to_string(DType dtype) {
  return detail::dtype_rows.at(static_cast<std::size_t>(dtype)).name;
}

/// The inverse of to_string.
constexpr std::optional<DType> parse_dtype(std::string_view name) {
  for (std::size_t i = 0; i < detail::dtype_rows.size(); ++i) {
    if (detail::dtype_rows[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

/// The dtype of a C++ element type. std::byte is uint8.
template <class Element>
constexpr DType dtype_of() {
  using T = std::remove_cv_t<Element>;
  if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_same_v<T, std::byte>) {
    return DType::uint8;
  } else if constexpr (std::is_integral_v<T>) {
    constexpr bool sign = std::is_signed_v<T>;
    if (sizeof(T) == 1) return sign ? DType::int8 : DType::uint8;
    if (sizeof(T) == 2) return sign ? DType::int16 : DType::uint16;
    if (sizeof(T) == 4) return sign ? DType::int32 : DType::uint32;
    return sign ? DType::int64 : DType::uint64;
  } else if constexpr (std::is_same_v<T, __half>) {
    return DType::float16;
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return DType::bfloat16;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::float64;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return DType::complex64;
  } else {
    static_assert(std::is_same_v<T, std::complex<double>>,
                  "dp knows no dtype for this type: give the view a void* and a dp::DType");
    return DType::complex128;
  }
}

}  // namespace dp
