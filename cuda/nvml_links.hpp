#pragma once

#include <vector>

#include "dp/topology.hpp"
#include "nvml_loader.hpp"

namespace dp::detail::gpu {

/// What lies between each two GPUs, which NVML finds by bus id, since its numbering is not CUDA's.
/// A link is unknown if `api` is null or does not know an end. None is marked capable.
std::vector<std::vector<Link>> read_links(const Nvml* api, const std::vector<Gpu>& gpus);

}  // namespace dp::detail::gpu
