#pragma once

#include <cstdint>
#include <iosfwd>

namespace dp::test {

/// What this process holds, as the system sees it.
struct Footprint {
  std::int64_t device_bytes = 0;
  /// False where NVML cannot find this process, as in many containers. Then `device_bytes` is what
  /// all processes hold.
  bool own_device_bytes = false;
  std::int64_t pinned_bytes = 0;  ///< Shared mappings, which is how CUDA makes pinned memory.
  std::int64_t threads = 0;
  std::int64_t descriptors = 0;
};

Footprint footprint();
std::ostream& operator<<(std::ostream& out, const Footprint& held);

}  // namespace dp::test
