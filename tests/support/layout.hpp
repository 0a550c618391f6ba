#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "dp/tensor_view.hpp"

namespace dp::test {

/// Ways for a tensor of any shape to lie in memory.
enum class Layout : std::uint8_t {
  row_major,
  channels_last,  ///< Dimension 1 is innermost.
  transposed,     ///< Column-major.
  padded,         ///< A gap follows each row.
  stepped,        ///< A gap follows each element.
  flipped,        ///< The first and the last dimension run backwards.
  expanded,       ///< The first dimension has stride 0, so it can only be a source.
};

inline constexpr std::array<Layout, 6> writable_layouts{Layout::row_major,  Layout::channels_last,
                                                        Layout::transposed, Layout::padded,
                                                        Layout::stepped,    Layout::flipped};

std::string_view to_string(Layout layout);
Strides strides_for(Layout layout, const Shape& shape);

}  // namespace dp::test
