#include "fold.hpp"

#include <cmath>
#include <cstring>
#include <type_traits>

#include "dp/detail/values/float8.hpp"

namespace dp::detail::simulation {
namespace {

template <class T>
T load_element(const void* data, std::uint64_t index) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(data) + index * sizeof value, sizeof value);
  return value;
}

template <class T>
void store_element(void* data, std::uint64_t index, T value) {
  std::memcpy(static_cast<std::byte*>(data) + index * sizeof value, &value, sizeof value);
}

constexpr std::uint16_t half_nan = 0x7fff;  // What CUDA's conversions give, in both formats.

float widen_half(std::uint16_t bits, DType dtype) {
  if (dtype == DType::bfloat16) {
    const std::uint32_t word = std::uint32_t{bits} << 16;
    return load_element<float>(&word, 0);
  }
  const int exponent = (bits >> 10) & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  float size =
      exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -size : size;
}

/// Rounds to nearest, ties to even.
std::uint16_t narrow_to_half(float value, DType dtype) {
  if (std::isnan(value)) return half_nan;
  const auto word = load_element<std::uint32_t>(&value, 0);
  if (dtype == DType::bfloat16) {
    return static_cast<std::uint16_t>((word + 0x7fff + ((word >> 16) & 1)) >> 16);
  }
  const std::uint32_t sign = (word >> 16) & 0x8000;
  const float size = std::fabs(value);
  if (size >= 65520) return static_cast<std::uint16_t>(sign | 0x7c00);
  // Counts steps of the last place. A carry runs into the exponent, as it should.
  const int exponent = size < 0x1p-14F ? -14 : std::ilogb(size);
  const auto steps = static_cast<std::uint32_t>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  return static_cast<std::uint16_t>(sign | (((exponent + 14) << 10) + steps));
}

template <class T>
T combine(Reduction reduction, T a, T b) {
  if (reduction == Reduction::min || reduction == Reduction::max) {
    const bool least = reduction == Reduction::min;
    if constexpr (std::is_floating_point_v<T>) {
      if (std::isnan(a) || std::isnan(b)) return std::isnan(a) ? b : a;
      if (a == b) return std::signbit(a) == least ? a : b;
    }
    return (a < b) == least ? a : b;
  }
  // Integers wrap, which only unsigned arithmetic may do.
  using Wide = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  // NOLINTBEGIN(bugprone-signed-char-misuse): int8 is a number here.
  const auto x = static_cast<Wide>(a);
  const auto y = static_cast<Wide>(b);
  // NOLINTEND(bugprone-signed-char-misuse)
  return static_cast<T>(reduction == Reduction::product ? x * y : x + y);
}

template <class T>
T divide(T value, int divisor) {
  if constexpr (std::is_floating_point_v<T>) {
    return value / static_cast<T>(divisor);
  } else {
    using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
    return static_cast<T>(static_cast<Wide>(value) / static_cast<Wide>(divisor));
  }
}

template <class T, class Load, class Store>
void fold_with(const Fold& fold, Load load, Store store) {
  const Operand* inputs = fold.inputs.data();
  const std::size_t count = fold.inputs.size();
  for (std::uint64_t i = 0; i < fold.elements; ++i) {
    T value = load(inputs[0], i);
    for (std::size_t k = 1; k < count; ++k) {
      value = combine<T>(fold.reduction, value, load(inputs[k], i));
    }
    store(i, fold.divisor == 1 ? value : divide(value, fold.divisor));
  }
}

template <class T>
void fold_plain(const Fold& fold) {
  fold_with<T>(
      fold, [](const Operand& input, std::uint64_t i) { return load_element<T>(input.data, i); },
      [&](std::uint64_t i, T value) { store_element(fold.output, i, value); });
}

template <class Stored, class Widen, class Narrow>
void fold_widened(const Fold& fold, Widen widen, Narrow narrow) {
  const auto load = [&](const Operand& input, std::uint64_t i) {
    if (input.wide) return load_element<float>(input.data, i);
    return widen(load_element<Stored>(input.data, i));
  };
  const auto store = [&](std::uint64_t i, float value) {
    if (fold.wide_output) return store_element(fold.output, i, value);
    store_element(fold.output, i, narrow(value));
  };
  fold_with<float>(fold, load, store);
}

void fold_halves(const Fold& fold) {
  fold_widened<std::uint16_t>(
      fold, [&](std::uint16_t bits) { return widen_half(bits, fold.dtype); },
      [&](float value) { return narrow_to_half(value, fold.dtype); });
}

template <class T>
void fold_float8(const Fold& fold) {
  fold_widened<T>(
      fold, [](T stored) { return static_cast<float>(stored); },
      [](float value) { return T(value); });
}

}  // namespace

void fold_on_host(const Fold& fold) {
  switch (fold.dtype) {
    case DType::int8:
      return fold_plain<std::int8_t>(fold);
    case DType::uint8:
      return fold_plain<std::uint8_t>(fold);
    case DType::int32:
      return fold_plain<std::int32_t>(fold);
    case DType::uint32:
      return fold_plain<std::uint32_t>(fold);
    case DType::int64:
      return fold_plain<std::int64_t>(fold);
    case DType::uint64:
      return fold_plain<std::uint64_t>(fold);
    case DType::float8_e4m3:
      return fold_float8<Float8E4M3>(fold);
    case DType::float8_e5m2:
      return fold_float8<Float8E5M2>(fold);
    case DType::float32:
      return fold_plain<float>(fold);
    case DType::float64:
      return fold_plain<double>(fold);
    default:
      return fold_halves(fold);
  }
}

}  // namespace dp::detail::simulation
