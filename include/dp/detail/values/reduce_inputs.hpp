#pragma once

namespace dp::detail {

/// The most inputs that one reduce kernel takes.
inline constexpr int max_reduce_inputs = 8;

}  // namespace dp::detail
