#pragma once

#include <string>

namespace dp::detail {

/// "12.8" for 12080.
inline std::string cuda_version_text(int version) {
  if (version <= 0) return "none";
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

/// "2.28.3" for 22803, and "2.8.4" for 2804: the minor number gained a digit in 2.9.
inline std::string nccl_version_text(int version) {
  const int major = version < 10000 ? 1000 : 10000;
  return std::to_string(version / major) + "." + std::to_string(version % major / 100) + "." +
         std::to_string(version % 100);
}

}  // namespace dp::detail
