#pragma once

#include <string>
#include <vector>

#include "dp/detail/driver/inspector.hpp"

namespace dp::detail::diagnosis {

/// Reads proc, sys, dev and etc under `root`, and this process's environment. It only reads.
HostFacts read_host(const std::string& root, gsl::span<const Gpu> gpus);

/// A bus id as sysfs spells it. CUDA and NVML differ from that in case and padding.
std::string sysfs_bus_id(const std::string& bus_id);

/// Something about a host that is known to make NCCL fail with a system error.
struct NcclObstacle {
  std::string id;
  std::string what;
  std::string remedy;
};

std::vector<NcclObstacle> nccl_obstacles(const HostFacts& host);

}  // namespace dp::detail::diagnosis
