#pragma once

#include <nvml.h>

#include <vector>

#include "dp/topology.hpp"
#include "shared_library.hpp"

namespace dp::detail::gpu {

/// NVML, any of whose functions may be missing from an old driver, or unsupported on a GPU.
struct Nvml {
  template <class... Arguments>
  nvmlReturn_t call(const char* name, Arguments... arguments) const {
    nvmlReturn_t (*function)(Arguments...) = nullptr;
    return library.find(name, function) ? function(arguments...) : NVML_ERROR_FUNCTION_NOT_FOUND;
  }
  template <class... Arguments>
  bool ok(const char* name, Arguments... arguments) const {
    return call(name, arguments...) == NVML_SUCCESS;
  }

  SharedLibrary library;
  nvmlReturn_t started = NVML_ERROR_UNINITIALIZED;  ///< The result of nvmlInit.
  // What read_links calls. Each is null if it is missing.
  nvmlReturn_t (*find_by_bus_id)(const char*, nvmlDevice_t*) = nullptr;
  nvmlReturn_t (*common_ancestor)(nvmlDevice_t, nvmlDevice_t, nvmlGpuTopologyLevel_t*) = nullptr;
  nvmlReturn_t (*nvlink_state)(nvmlDevice_t, unsigned, nvmlEnableState_t*) = nullptr;
  nvmlReturn_t (*nvlink_remote_pci)(nvmlDevice_t, unsigned, nvmlPciInfo_t*) = nullptr;
  /// Gives an nvmlIntNvLinkDeviceType_t, which early CUDA 11 headers do not declare.
  nvmlReturn_t (*nvlink_remote_type)(nvmlDevice_t, unsigned, unsigned*) = nullptr;
};

inline constexpr unsigned nvml_remote_switch = 2;

/// Loads and starts NVML once, for good.
const Nvml& nvml() noexcept;

std::vector<unsigned> active_nvlinks(const Nvml& api, nvmlDevice_t device);

/// What lies between each two GPUs, which NVML finds by bus id, since its numbering is not CUDA's.
/// A link is unknown if `api` is null or does not know an end. None is marked capable.
std::vector<std::vector<Link>> read_links(const Nvml* api, const std::vector<Gpu>& gpus);

}  // namespace dp::detail::gpu
