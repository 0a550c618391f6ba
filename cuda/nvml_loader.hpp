#pragma once

#include <nvml.h>

namespace dp::detail::gpu {

/// What dp asks of NVML. Old drivers lack some of the NVLink functions, which are then null.
struct Nvml {
  nvmlReturn_t (*count)(unsigned*) = nullptr;
  nvmlReturn_t (*find_by_bus_id)(const char*, nvmlDevice_t*) = nullptr;
  nvmlReturn_t (*common_ancestor)(nvmlDevice_t, nvmlDevice_t, nvmlGpuTopologyLevel_t*) = nullptr;
  nvmlReturn_t (*nvlink_state)(nvmlDevice_t, unsigned, nvmlEnableState_t*) = nullptr;
  nvmlReturn_t (*nvlink_remote_pci)(nvmlDevice_t, unsigned, nvmlPciInfo_t*) = nullptr;
  /// Gives an nvmlIntNvLinkDeviceType_t, which early CUDA 11 headers do not declare.
  nvmlReturn_t (*nvlink_remote_type)(nvmlDevice_t, unsigned, unsigned*) = nullptr;
};

inline constexpr unsigned nvml_remote_switch = 2;

/// Loads and starts NVML once, for good. Null if that fails.
const Nvml* nvml() noexcept;

}  // namespace dp::detail::gpu
