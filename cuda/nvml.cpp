#include "nvml.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <sstream>

namespace dp::detail::gpu {
namespace {

/// Domain, bus and device. As text CUDA and NVML differ in padding and case.
using PciAddress = std::array<unsigned, 3>;

struct LinkEnd {
  nvmlDevice_t handle{};
  PciAddress address{};
  int switch_links = 0;
  std::vector<PciAddress> remotes;  ///< One for each of the other active NVLinks.

  int links_to(const LinkEnd& other) const {
    return static_cast<int>(std::count(remotes.begin(), remotes.end(), other.address));
  }
};

void read_nvlinks(const Nvml& api, LinkEnd& end) {
  for (const unsigned link : active_nvlinks(api, end.handle)) {
    unsigned type = 0;
    nvmlPciInfo_t remote{};
    if (api.nvlink_remote_type != nullptr &&
        api.nvlink_remote_type(end.handle, link, &type) == NVML_SUCCESS &&
        type == nvml_remote_switch) {
      ++end.switch_links;
    } else if (api.nvlink_remote_pci != nullptr &&
               api.nvlink_remote_pci(end.handle, link, &remote) == NVML_SUCCESS) {
      end.remotes.push_back({remote.domain, remote.bus, remote.device});
    }
  }
}

std::optional<LinkEnd> find_end(const Nvml& api, const std::string& bus_id) {
  LinkEnd end;
  std::istringstream text(bus_id);
  text.imbue(std::locale::classic());
  char colon = 0;
  text >> std::hex >> end.address[0] >> colon >> end.address[1] >> colon >> end.address[2];
  if (!text || api.find_by_bus_id(bus_id.c_str(), &end.handle) != NVML_SUCCESS) return std::nullopt;
  read_nvlinks(api, end);
  return end;
}

LinkKind pcie_kind(const Nvml& api, const LinkEnd& a, const LinkEnd& b) {
  nvmlGpuTopologyLevel_t level = NVML_TOPOLOGY_SYSTEM;
  if (api.common_ancestor(a.handle, b.handle, &level) != NVML_SUCCESS) return LinkKind::unknown;
  switch (level) {
    case NVML_TOPOLOGY_INTERNAL:  // Two GPUs of one board, as on a K80, share its switch.
    case NVML_TOPOLOGY_SINGLE:
      return LinkKind::pix;
    case NVML_TOPOLOGY_MULTIPLE:
      return LinkKind::pxb;
    case NVML_TOPOLOGY_HOSTBRIDGE:
      return LinkKind::phb;
    case NVML_TOPOLOGY_NODE:
      return LinkKind::node;
    case NVML_TOPOLOGY_SYSTEM:
      return LinkKind::sys;
    default:
      return LinkKind::unknown;
  }
}

Link link_between(const Nvml& api, const LinkEnd& a, const LinkEnd& b) {
  if (a.address == b.address) return {};  // Two MIG instances of one GPU.
  if (const int direct = std::min(a.links_to(b), b.links_to(a)); direct > 0) {
    return {LinkKind::nvlink, direct};
  }
  if (const int switched = std::min(a.switch_links, b.switch_links); switched > 0) {
    return {LinkKind::nvswitch, switched};
  }
  return {pcie_kind(api, a, b)};
}

}  // namespace

const Nvml& nvml() noexcept {
  static const Nvml loaded = [] {
    Nvml api{SharedLibrary("libnvidia-ml.so.1")};
    api.started = api.call("nvmlInit_v2");
    if (api.started != NVML_SUCCESS) return api;
    api.library.find("nvmlDeviceGetHandleByPciBusId_v2", api.find_by_bus_id);
    api.library.find("nvmlDeviceGetTopologyCommonAncestor", api.common_ancestor);
    api.library.find("nvmlDeviceGetNvLinkState", api.nvlink_state);
    api.library.find("nvmlDeviceGetNvLinkRemotePciInfo_v2", api.nvlink_remote_pci);
    api.library.find("nvmlDeviceGetNvLinkRemoteDeviceType", api.nvlink_remote_type);
    return api;
  }();
  return loaded;
}

std::vector<unsigned> active_nvlinks(const Nvml& api, nvmlDevice_t device) {
  std::vector<unsigned> links;
  for (unsigned link = 0; api.nvlink_state != nullptr && link < NVML_NVLINK_MAX_LINKS; ++link) {
    nvmlEnableState_t state = NVML_FEATURE_DISABLED;
    if (api.nvlink_state(device, link, &state) == NVML_SUCCESS && state == NVML_FEATURE_ENABLED)
      links.push_back(link);
  }
  return links;
}

std::vector<std::vector<Link>> read_links(const Nvml* api, const std::vector<Gpu>& gpus) {
  std::vector<std::vector<Link>> links(gpus.size(), std::vector<Link>(gpus.size()));
  std::vector<std::optional<LinkEnd>> ends(gpus.size());
  for (std::size_t a = 0; a < gpus.size(); ++a) {
    links[a][a].kind = LinkKind::self;
    if (api == nullptr || !api->find_by_bus_id || !api->common_ancestor) continue;
    ends[a] = find_end(*api, gpus[a].bus_id);
    for (std::size_t b = 0; b < a; ++b) {
      if (ends[a] && ends[b])
        links[a][b] = links[b][a] = link_between(*api, ends[a].value(), ends[b].value());
    }
  }
  return links;
}

}  // namespace dp::detail::gpu
