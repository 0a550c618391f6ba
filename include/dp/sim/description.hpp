#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "dp/options.hpp"
#include "dp/topology.hpp"

namespace dp::sim {

inline constexpr int max_gpus = 64;

enum class Schedule : std::uint8_t {
  /// One piece of work at a time, as late as possible, in a seeded order that respects only
  /// streams and events. It finds missing dependencies.
  random,
  /// All work starts as soon as it may and shares the links. It measures routes.
  timed,
};

/// Rates are in bytes per second and per direction.
struct Speeds {
  double pcie = 12e9;           ///< A GPU's port, and the uplink of each PCIe switch.
  double host_bridge = 10.5e9;  ///< The most that one peer copy gets through a host bridge.
  double socket = 9e9;          ///< Peer traffic between CPU sockets, shared.
  double nvlink = 23e9;         ///< One NVLink.
  double memory = 400e9;        ///< A GPU's memory, counting bytes read and bytes written.
  double pageable = 6e9;        ///< The most that one copy gets to or from pageable memory.
  Duration pcie_latency = std::chrono::microseconds(8);
  Duration nvlink_latency = std::chrono::microseconds(4);
  Duration launch_latency = std::chrono::microseconds(4);

  double host_memory = 80e9;    ///< One socket's memory, counting bytes read and bytes written.
  double remote_memory = 30e9;  ///< All traffic into a socket from the others, or out of it.

  // What dp's calls cost the host, in the timed schedule.
  Duration host_call = std::chrono::microseconds(1);    ///< Any call on a GPU, stream or event.
  Duration host_launch = std::chrono::microseconds(3);  ///< On top of that, for a copy or a kernel.
  Duration nccl_group = std::chrono::microseconds(70);  ///< The start of NCCL's thread.
};

struct Nccl {
  int version = 22809;        ///< As ncclGetVersion gives it. dp skips 2.22, and those before 2.19.
  bool shares_gpus = false;   ///< It takes two ranks on one GPU.
  bool p2p_disabled = false;  ///< As with NCCL_P2P_DISABLE=1.
};

/// Behaviour that CUDA's documents leave open. Code should work under every setting.
struct Quirks {
  int incapable_code = 217;               ///< Enabling an incapable pair gives 217 or 101.
  bool pinned_free_waits = true;          ///< Freeing pinned memory waits for every GPU.
  bool peer_changes_wait = false;         ///< Enabling or disabling a peer waits for both GPUs.
  bool sticky_spreads = true;             ///< A sticky error fails calls on the other GPUs too.
  bool streams_know_their_device = true;  ///< False before CUDA 12.8.
  bool one_vmm_reservation = false;  ///< The Memory::vmm of all GPUs lies in one reserved range.
};

struct Description {
  std::string name;
  /// GPU i must be ordinal i. Each Gpu::memory_bytes is enforced. The PCIe tree is derived from
  /// the link kinds.
  Topology topology;
  Speeds speeds;
  bool nvml = true;  ///< Without it, every link's kind reads as unknown.
  /// The most that dp can pin; the caller's own pinned memory does not count.
  std::uint64_t pinned_limit = std::numeric_limits<std::uint64_t>::max();
  Nccl nccl;
  Quirks quirks;

  std::uint64_t seed = 0;
  Schedule schedule = Schedule::random;
  /// If false, copies, kernels and collectives take their time and touch nothing, and large
  /// allocations commit no memory. Turn Options::prove and verification off. A Communicator's
  /// kernels still run.
  bool move_bytes = true;
  /// The GPUs are in exclusive mode, so a child process cannot open one that dp has opened.
  bool exclusive = false;
  /// The largest call with which dp times a Communicator's kernels, which run here word by word. On
  /// a real machine that is 32 MiB, which takes a simulated one about a minute.
  std::uint64_t largest_kernel_sample = std::uint64_t{1} << 20;

  /// Sets the link between two GPUs, both ways.
  Description& connect(int a, int b, Link link);
  /// Gives every GPU this much memory.
  Description& set_memory(std::uint64_t bytes);
};

/// k80-x4, gtx1080ti-x2, rtx2080ti-x4, k80-x1, gtx1080ti-x3, pcie-x10, k80-x16, dgx1, nvswitch-x8.
std::vector<std::string> preset_names();

/// A healthy machine. Ignores case and outer spaces; throws InvalidArgument for an unknown name.
Description preset(std::string_view name);

/// GPUs of 16 GiB with the links of a topology, such as one from dp::parse_topology.
Description with_links(const Topology& topology);

/// `gpus` GPUs of 16 GiB, with the same link between every two.
Description uniform(int gpus, Link link = {LinkKind::pix, 0, true});

}  // namespace dp::sim
