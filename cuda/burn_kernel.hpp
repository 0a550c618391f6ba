#pragma once

#include <cstdint>

namespace dp::detail::gpu {

struct BurnArguments {
  std::uint64_t nanoseconds;
  float* sink;  ///< Null. The compiler cannot know, and so keeps the arithmetic.
};

/// Multiplies and adds for that long, and touches no memory.
const void* burn_kernel() noexcept;

}  // namespace dp::detail::gpu
