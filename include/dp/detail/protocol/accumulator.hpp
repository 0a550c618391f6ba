#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "dp/detail/protocol/batch.hpp"
#include "dp/detail/values/arithmetic.hpp"
#include "dp/detail/values/float8.hpp"
#include "dp/detail/values/projection.hpp"

namespace dp::detail::protocol {

template <class T>
using Elements = std::array<T, sizeof(Vector) / sizeof(T)>;

/// Calls `visit` with a value of the type that stores a reducible dtype.
template <class Visit>
DP_DETAIL_HOST_DEVICE void visit_type(DType dtype, Visit visit) {
  if (dtype == DType::float32) return visit(float{});
  if (dtype == DType::bfloat16) return visit(BFloat16{});
  if (dtype == DType::float16) return visit(Float16{});
  if (dtype == DType::float64) return visit(double{});
  if (dtype == DType::float8_e4m3) return visit(Float8E4M3{});
  if (dtype == DType::float8_e5m2) return visit(Float8E5M2{});
  if (dtype == DType::int8) return visit(std::int8_t{});
  if (dtype == DType::uint8) return visit(std::uint8_t{});
  if (dtype == DType::int32) return visit(std::int32_t{});
  if (dtype == DType::uint32) return visit(std::uint32_t{});
  if (dtype == DType::int64) return visit(std::int64_t{});
  visit(std::uint64_t{});
}

/// Reduces one vector from each rank. Every route adds them in rank order and rounds once, which is
/// why all give the same bits.
///
/// With a `Summed` type it takes only sums and means of that. Without one it serves every dtype and
/// reduction, with too much code to be repeated for each vector of a batch.
template <class Summed = void>
class VectorReduction {
 public:
  static constexpr unsigned batch = std::is_void_v<Summed> ? 1 : batch_size;

  VectorReduction() = default;
  /// A mean is divided by `divisor`, unless that is 0.
  DP_DETAIL_HOST_DEVICE VectorReduction(DType dtype, Reduction reduction, std::uint16_t divisor)
      : dtype_(dtype), reduction_(reduction), divisor_(divisor) {}

  DP_DETAIL_HOST_DEVICE void add(Vector vector) {
    with_type([&](auto type) { add_as<decltype(type)>(vector); });
    ++count_;
  }

  /// A mean of floats is also multiplied by this power of two.
  DP_DETAIL_HOST_DEVICE Vector result(int multiplier = 1) const {
    Vector vector{};
    with_type([&](auto type) { vector = result_as<decltype(type)>(multiplier); });
    return vector;
  }

 private:
  template <class Visit>
  DP_DETAIL_HOST_DEVICE void with_type(Visit visit) const {
    if constexpr (std::is_void_v<Summed>) {
      visit_type(dtype_, visit);
    } else {
      visit(Summed{});
    }
  }

  template <class T, class Value>
  using Values = std::array<Value, sizeof(Vector) / sizeof(T)>;
  /// Holds the sum of every rank's integer.
  template <class T>
  using WideInteger = std::conditional_t<sizeof(T) == 1, std::int32_t, std::int64_t>;

  template <class Held>
  DP_DETAIL_HOST_DEVICE Held get() const {
    Held held;
    std::memcpy(&held, &words_, sizeof held);
    return held;
  }
  template <class Held>
  DP_DETAIL_HOST_DEVICE void put(const Held& held) {
    static_assert(sizeof held <= sizeof words_);
    std::memcpy(&words_, &held, sizeof held);
  }

  template <class Value, class T, std::size_t Count, class Step>
  DP_DETAIL_HOST_DEVICE void apply(const std::array<T, Count>& elements, Step step) {
    auto values = get<std::array<Value, Count>>();
    for (std::size_t i = 0; i < Count; ++i) values[i] = step(values[i], elements[i]);
    put(values);
  }

  template <class T>
  DP_DETAIL_HOST_DEVICE void add_as(Vector vector) {
    const auto elements = recast<Elements<T>>(vector);
    if constexpr (std::is_integral_v<T>) {
      if (reduction_ == Reduction::mean) return add_without_wrapping(elements);
    }
    using V = Accumulator<T>;
    const Reduction reduction = std::is_void_v<Summed> ? reduction_ : Reduction::sum;
    if (count_ == 0) {
      apply<V>(elements, [](V, T b) { return static_cast<V>(b); });
    } else if (reduction == Reduction::product) {
      apply<V>(elements, [](V a, T b) { return product_of(a, static_cast<V>(b)); });
    } else if (reduction == Reduction::min) {
      apply<V>(elements, [](V a, T b) { return min_of(a, static_cast<V>(b)); });
    } else if (reduction == Reduction::max) {
      apply<V>(elements, [](V a, T b) { return max_of(a, static_cast<V>(b)); });
    } else {
      apply<V>(elements, [](V a, T b) { return sum_of(a, static_cast<V>(b)); });
    }
  }

  template <class T, std::size_t Count>
  DP_DETAIL_HOST_DEVICE void add_without_wrapping(const std::array<T, Count>& elements) {
    if constexpr (sizeof(T) < 8) {
      apply<WideInteger<T>>(elements, [](WideInteger<T> a, T b) { return a + b; });
    } else {
      apply<Int128>(elements, [](Int128 a, T b) {
        const auto bits = static_cast<std::uint64_t>(b);
        a.add({bits, std::is_signed_v<T> ? 0 - (bits >> 63) : 0});
        return a;
      });
    }
  }

  template <class T>
  DP_DETAIL_HOST_DEVICE Vector result_as(int multiplier) const {
    const bool mean = reduction_ == Reduction::mean;
    const int divisor = divisor_ != 0 ? divisor_ : count_;
    if constexpr (std::is_integral_v<T>) {
      if (!mean) return get<Vector>();
      if constexpr (sizeof(T) < 8) {
        return narrowed<T, WideInteger<T>>([&](auto sum) { return static_cast<T>(sum / divisor); });
      } else {
        return narrowed<T, Int128>(
            [&](Int128 sum) { return static_cast<T>(sum.divided_by(divisor)); });
      }
    } else {
      VectorReduction last = *this;
      if (mean) {
        last.template apply<Accumulator<T>>(Elements<T>{}, [&](auto value, T) {
          return quotient_of(value, divisor) * static_cast<Accumulator<T>>(multiplier);
        });
      }
      return last.template narrowed<T, Accumulator<T>>([](auto value) {
        if constexpr (std::is_same_v<T, Float8E5M2>) {
          return T(value, true);
        } else {
          return static_cast<T>(value);
        }
      });
    }
  }

  template <class T, class Value, class Narrow>
  DP_DETAIL_HOST_DEVICE Vector narrowed(Narrow narrow) const {
    const auto values = get<Values<T, Value>>();
    Elements<T> elements;
    for (std::size_t i = 0; i < elements.size(); ++i) elements[i] = narrow(values[i]);
    return recast<Vector>(elements);
  }

  DType dtype_{};
  Reduction reduction_{};
  std::uint16_t divisor_ = 0;
  int count_ = 0;
  std::array<std::uint32_t, 16> words_{};
};

/// Stands for a VectorReduction where only one rank contributes.
struct VectorCopy {
  static constexpr unsigned batch = batch_size;

  Vector held{};

  DP_DETAIL_HOST_DEVICE void add(Vector vector) { held = vector; }
  DP_DETAIL_HOST_DEVICE Vector result() const { return held; }
};

/// Adds a batch to a projection. The dtype is projectable.
DP_DETAIL_HOST_DEVICE inline void project(const Batch<batch_size>& batch, DType dtype,
                                          Projection& projection) {
  visit_type(dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (sizeof(T) > 1 && !std::is_integral_v<T>) {
      batch.each([&](unsigned k) {
        const auto elements = recast<Elements<T>>(batch.vectors[k]);
        for (std::size_t i = 0; i < elements.size(); ++i)
          projection.add(static_cast<Accumulator<T>>(elements[i]),
                         batch.number(k) * elements.size() + i);
      });
    }
  });
}

}  // namespace dp::detail::protocol
