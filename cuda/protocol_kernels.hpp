#pragma once

#include "dp/detail/protocol/launch.hpp"

namespace dp::detail::gpu {

/// All of an exchange's blocks must fit on the GPU at once, so they are small. Packets have a
/// thread each, and two warps more for the headers.
constexpr unsigned protocol_threads(protocol::Kernel which) {
  if (which == protocol::Kernel::packets) return 256 + 64;
  return which == protocol::Kernel::exchange ? 256 : 512;
}
static_assert(protocol_threads(protocol::Kernel::local) <= 32 * protocol::most_local_warps);

/// Takes a protocol::Launch. Long arguments slow a launch down, so the kernel for a small call with
/// one segment takes only the start of one.
const void* protocol_kernel(protocol::Kernel which, unsigned segments) noexcept;

}  // namespace dp::detail::gpu
