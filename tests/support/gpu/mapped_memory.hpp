#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "dp/device.hpp"

namespace dp::test {

/// Whether the driver API knows this GPU, and its virtual memory calls work on it.
bool can_map_memory(Device device);

/// Memory from cuMemMap that only the current GPU, `device`, may access.
std::shared_ptr<std::byte> map_memory(Device device, std::uint64_t bytes);

}  // namespace dp::test
