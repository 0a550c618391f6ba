#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "dp/device.hpp"

namespace dp {

/// What lies between two GPUs, nearest first.
enum class LinkKind : std::uint8_t {
  self,
  nvswitch,
  nvlink,
  pix,      ///< At most one PCIe switch.
  pxb,      ///< Several PCIe switches.
  phb,      ///< A PCIe host bridge.
  node,     ///< Several host bridges of one NUMA node.
  sys,      ///< The link between CPU sockets.
  unknown,  ///< NVML could not say.
};

struct Link {
  LinkKind kind = LinkKind::unknown;
  int nvlinks = 0;       ///< Bonded NVLinks, for nvlink and nvswitch.
  bool capable = false;  ///< CUDA allows peer access in both directions.
};

/// As `nvidia-smi topo -m` spells it: "NV2", "PHB". "?" where unknown.
inline std::string to_string(const Link& link) {
  switch (link.kind) {
    case LinkKind::self:
      return "X";
    case LinkKind::nvswitch:
    case LinkKind::nvlink:
      return "NV" + std::to_string(link.nvlinks);
    case LinkKind::pix:
      return "PIX";
    case LinkKind::pxb:
      return "PXB";
    case LinkKind::phb:
      return "PHB";
    case LinkKind::node:
      return "NODE";
    case LinkKind::sys:
      return "SYS";
    case LinkKind::unknown:
      break;
  }
  return "?";
}

struct Gpu {
  Device device = 0;
  std::string name;
  std::string bus_id;
  int compute_capability = 0;  ///< 90 for sm_90.
  std::uint64_t memory_bytes = 0;
};

/// Some GPUs, each once, and the links among them.
struct Topology {
  std::vector<Gpu> gpus;
  std::vector<std::vector<Link>> links;  ///< Symmetric, by position in `gpus`.
};

}  // namespace dp
