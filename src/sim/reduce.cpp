#include "reduce.hpp"

#include <cstring>
#include <type_traits>

#include "dp/detail/values/arithmetic.hpp"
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

template <class T>
T combined(Reduction reduction, T a, T b) {
  if (reduction == Reduction::min) return min_of(a, b);
  if (reduction == Reduction::max) return max_of(a, b);
  return reduction == Reduction::product ? product_of(a, b) : sum_of(a, b);
}

__extension__ using HostInt128 = __int128;

/// A wide element has the sum's low bytes, which hold all of it.
template <class T>
void exact_mean_as(const HostReduction& work) {
  using Wide = std::conditional_t<sizeof(T) == 1, std::int16_t,
                                  std::conditional_t<sizeof(T) == 4, std::int64_t, HostInt128>>;
  for (std::uint64_t i = 0; i < work.elements; ++i) {
    HostInt128 sum = 0;
    for (const ReduceInput& input : work.inputs) {
      sum += input.wide ? load_element<Wide>(input.data, i) : load_element<T>(input.data, i);
    }
    if (work.wide_output) {
      store_element(work.output, i, static_cast<Wide>(sum));
    } else {
      store_element(work.output, i, static_cast<T>(sum / work.divisor));
    }
  }
}

/// Floats narrower than 32 bits are class types, and are reduced as floats.
template <class T>
void reduce_as(const HostReduction& work) {
  if constexpr (std::is_integral_v<T>) {
    if (work.exact && work.reduction == Reduction::mean) return exact_mean_as<T>(work);
  }
  constexpr bool widened = std::is_class_v<T>;
  using Value = std::conditional_t<widened, float, T>;
  const auto load = [](const ReduceInput& input, std::uint64_t i) {
    if (widened && input.wide) return load_element<Value>(input.data, i);
    return static_cast<Value>(load_element<T>(input.data, i));
  };
  const ReduceInput* inputs = work.inputs.data();
  const std::size_t count = work.inputs.size();
  for (std::uint64_t i = 0; i < work.elements; ++i) {
    Value value = load(inputs[0], i);
    for (std::size_t k = 1; k < count; ++k)
      value = combined(work.reduction, value, load(inputs[k], i));
    if (work.divisor != 1) value = quotient_of(value, work.divisor);
    if (widened && work.wide_output) {
      store_element(work.output, i, value);
    } else if constexpr (std::is_same_v<T, Float8E5M2>) {
      store_element(work.output, i, T(value, work.exact));
    } else {
      store_element(work.output, i, static_cast<T>(value));
    }
  }
}

}  // namespace

void reduce_on_host(const HostReduction& work) {
  switch (work.dtype) {
    case DType::int8:
      return reduce_as<std::int8_t>(work);
    case DType::uint8:
      return reduce_as<std::uint8_t>(work);
    case DType::int32:
      return reduce_as<std::int32_t>(work);
    case DType::uint32:
      return reduce_as<std::uint32_t>(work);
    case DType::int64:
      return reduce_as<std::int64_t>(work);
    case DType::uint64:
      return reduce_as<std::uint64_t>(work);
    case DType::float8_e4m3:
      return reduce_as<Float8E4M3>(work);
    case DType::float8_e5m2:
      return reduce_as<Float8E5M2>(work);
    case DType::float32:
      return reduce_as<float>(work);
    case DType::float64:
      return reduce_as<double>(work);
    case DType::bfloat16:
      return reduce_as<BFloat16>(work);
    default:
      return reduce_as<Float16>(work);
  }
}

Projection project_on_host(DType dtype, const void* data, std::uint64_t elements,
                           std::uint64_t first) {
  Projection projection;
  for (std::uint64_t i = 0; i < elements; ++i) {
    const double value = dtype == DType::float64   ? load_element<double>(data, i)
                         : dtype == DType::float32 ? load_element<float>(data, i)
                         : dtype == DType::float16
                             ? static_cast<float>(load_element<Float16>(data, i))
                             : static_cast<float>(load_element<BFloat16>(data, i));
    projection.add(value, first + i);
  }
  return projection;
}

}  // namespace dp::detail::simulation
