#pragma once

#include <cuda.h>

#include <optional>

#include "dp/detail/driver/status.hpp"
#include "dp/device.hpp"

namespace dp::detail::gpu {

/// Driver::open.
Status open_context(Device device);

/// A GPU's primary context; null until it has been opened.
CUcontext context_of(Device device) noexcept;

/// The opened GPU with this primary context.
std::optional<Device> owner_of(CUcontext context) noexcept;

/// The GPU that was opened first. Calls that need a context, whichever it is, borrow its.
std::optional<Device> first_opened() noexcept;

}  // namespace dp::detail::gpu
