#include "support/layout.hpp"

#include <algorithm>
#include <numeric>

#include "support/reference.hpp"

namespace dp::test {

std::string_view to_string(Layout layout) {
  constexpr std::array<std::string_view, 7> names{
      "row-major", "channels-last", "transposed", "padded", "stepped", "flipped", "expanded"};
  return names.at(static_cast<std::size_t>(layout));
}

Strides strides_for(Layout layout, const Shape& shape) {
  if (shape.empty()) return {};
  std::vector<int> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (layout == Layout::transposed) std::reverse(order.begin(), order.end());
  if (layout == Layout::channels_last && order.size() > 2) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  }
  Shape room = shape;
  if (layout == Layout::padded) room.back() += 3;
  Strides strides = strides_in_order(room, order);
  if (layout == Layout::stepped) {
    for (std::int64_t& stride : strides) stride *= 2;
  }
  if (layout == Layout::flipped) {
    strides.front() = -strides.front();
    strides.back() = -1;
  }
  if (layout == Layout::expanded) strides.front() = 0;
  return strides;
}

}  // namespace dp::test
