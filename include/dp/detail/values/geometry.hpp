#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <vector>

#include "dp/detail/values/layout.hpp"
#include "dp/tensor_view.hpp"

// Where a view's elements lie, and an arena's tensors. Every view here has passed check_form.

namespace dp::detail {

constexpr std::uint64_t divide_up(std::uint64_t value, std::uint64_t by) {
  return (value + by - 1) / by;
}
constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t to) {
  return divide_up(value, to) * to;
}

/// Dimensions from outermost to innermost. Empty stands for row-major, and costs no allocation.
using Order = std::vector<std::size_t>;

/// Whether its elements lie in row-major order, without gaps.
inline bool is_row_major(const TensorView& view) {
  std::int64_t step = 1;
  for (std::size_t d = view.shape().size(); d-- > 0; step *= view.shape()[d]) {
    if (view.shape()[d] != 1 && view.strides()[d] != step) return false;
  }
  return true;
}

/// The order in which the view's elements lie in memory; row-major if it repeats elements.
inline Order memory_order(const TensorView& view) {
  const Strides& strides = view.strides();
  bool sorted = true;
  std::int64_t outer = INT64_MAX;
  for (std::size_t d = 0; d < strides.size(); ++d) {
    if (view.shape()[d] < 2) continue;
    if (strides[d] == 0) return {};
    sorted = sorted && std::abs(strides[d]) <= outer;
    outer = std::abs(strides[d]);
  }
  if (sorted) return {};
  Order order(strides.size());
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return std::abs(strides[a]) > std::abs(strides[b]);
  });
  return order;
}

/// The bytes of a view that has elements, visited in `order`.
inline Region region_of(const TensorView& view, const Order& order) {
  Region region;
  region.address = reinterpret_cast<std::uintptr_t>(view.data());
  if (order.empty() && is_row_major(view)) return region;
  const auto element = static_cast<std::int64_t>(size_of(view.dtype()));
  StridedLayout finished;
  Axis open{static_cast<std::uint64_t>(element), 1};
  for (std::size_t i = view.shape().size(); i-- > 0;) {
    const std::size_t d = order.empty() ? i : order[i];
    const auto size = static_cast<std::uint64_t>(view.shape()[d]);
    if (size == 1) continue;
    const std::int64_t stride = view.strides()[d] * element;
    if (stride == static_cast<std::int64_t>(open.size) * open.stride) {
      open.size *= size;
    } else {
      finished.push_back(open);
      open = {size, stride};
    }
  }
  if (!finished.empty()) {
    finished.push_back(open);
    region.layout = std::make_shared<const StridedLayout>(std::move(finished));
  }
  return region;
}

/// Strides without gaps, for dimensions that lie in memory in `order`.
inline Strides dense_strides(const Shape& shape, const Order& order) {
  if (order.empty()) return contiguous_strides(shape);
  Shape sorted;
  for (const std::size_t d : order) sorted.push_back(shape[d]);
  const Strides steps = contiguous_strides(sorted);
  Strides strides(shape.size());
  for (std::size_t i = 0; i < order.size(); ++i) strides[order[i]] = steps[i];
  return strides;
}

/// A view of `data` with `like`'s dtype, shape and memory order, and no gaps.
inline TensorView dense_like(const TensorView& like, Device device, void* data) {
  if (like.elements() == 0) return {data, device, like.dtype(), like.shape()};
  const Order order = memory_order(like);
  // Dense strides are kept as they are: those of extents of 1 tell channels-last from row-major.
  return {data, device, like.dtype(), like.shape(),
          region_of(like, order).layout ? dense_strides(like.shape(), order) : like.strides()};
}

/// Whether two views of one dtype and shape have each element at the same address.
inline bool same_elements(const TensorView& a, const TensorView& b) {
  if (a.data() != b.data() || a.device() != b.device() || a.elements() == 0) return false;
  for (std::size_t d = 0; d < a.shape().size(); ++d) {
    if (a.shape()[d] > 1 && a.strides()[d] != b.strides()[d]) return false;
  }
  return true;
}

/// The addresses [begin, end) that hold a view's elements, gaps included.
struct Bounds {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
};

inline Bounds bounds_of(const TensorView& view) {
  const auto element = static_cast<std::int64_t>(size_of(view.dtype()));
  const auto origin = reinterpret_cast<std::uintptr_t>(view.data());
  Bounds bounds{origin, origin + element};
  for (std::size_t d = 0; d < view.shape().size(); ++d) {
    const std::int64_t reach = (view.shape()[d] - 1) * view.strides()[d] * element;
    (reach < 0 ? bounds.begin : bounds.end) += reach;
  }
  return bounds;
}

/// The copy between two views of one dtype and shape on one device, in the target's order.
inline Move move_between(const TensorView& from, const TensorView& to) {
  const Order order = memory_order(to);
  return {region_of(from, order), region_of(to, order), to.bytes()};
}

/// What cudaMalloc gives, and so what kernels and libraries may assume of a tensor in an arena.
inline constexpr std::uint64_t arena_alignment = 256;

/// Positions in a list of `count` tensors, largest first. Whatever size counts as large, the large
/// ones then come before the small ones, so an arena in this order is laid out as it travels.
template <class BytesOf>
std::vector<std::size_t> largest_first(std::size_t count, BytesOf bytes_of) {
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), std::size_t{0});
  std::stable_sort(order.begin(), order.end(),
                   [&](std::size_t a, std::size_t b) { return bytes_of(a) > bytes_of(b); });
  return order;
}

/// An arena is one allocation that holds many tensors.
struct ArenaLayout {
  std::vector<std::uint64_t> offsets;
  std::uint64_t bytes = 0;
};

inline ArenaLayout arena_layout(const TensorList& tensors) {
  ArenaLayout layout{std::vector<std::uint64_t>(tensors.size())};
  const auto bytes_of = [&](std::size_t i) { return tensors[i].bytes(); };
  for (const std::size_t i : largest_first(tensors.size(), bytes_of)) {
    layout.offsets[i] = layout.bytes;
    layout.bytes += round_up(bytes_of(i), arena_alignment);
  }
  return layout;
}

}  // namespace dp::detail
