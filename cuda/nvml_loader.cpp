#include "nvml_loader.hpp"

#include <optional>

#include "symbols.hpp"

namespace dp::detail::gpu {
namespace {

std::optional<Nvml> load_nvml() noexcept {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return std::nullopt;
  Nvml api;
  nvmlReturn_t (*start)() = nullptr;
  const bool usable =
      find_symbol(library, "nvmlInit_v2", start) &&
      find_symbol(library, "nvmlDeviceGetCount_v2", api.count) &&
      find_symbol(library, "nvmlDeviceGetHandleByPciBusId_v2", api.find_by_bus_id) &&
      find_symbol(library, "nvmlDeviceGetTopologyCommonAncestor", api.common_ancestor);
  if (!usable || start() != NVML_SUCCESS) return std::nullopt;
  find_symbol(library, "nvmlDeviceGetNvLinkState", api.nvlink_state);
  find_symbol(library, "nvmlDeviceGetNvLinkRemotePciInfo_v2", api.nvlink_remote_pci);
  find_symbol(library, "nvmlDeviceGetNvLinkRemoteDeviceType", api.nvlink_remote_type);
  return api;
}

}  // namespace

const Nvml* nvml() noexcept {
  static const std::optional<Nvml> api = load_nvml();
  return api ? &*api : nullptr;
}

}  // namespace dp::detail::gpu
