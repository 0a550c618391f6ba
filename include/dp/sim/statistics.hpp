#pragma once

#include <cstdint>
#include <vector>

#include "dp/options.hpp"

namespace dp::sim {

/// Something that is taken and given back.
struct Gauge {
  std::uint64_t live = 0;
  std::uint64_t peak = 0;
};

/// What dp has done to a machine. The caller's own memory, streams and work are left out, so with
/// no Replicator or result alive, every gauge but `peers` should read 0.
struct Statistics {
  Gauge device_bytes;                  ///< On all GPUs together.
  std::vector<Gauge> device_bytes_on;  ///< By GPU.
  Gauge pinned_bytes;
  Gauge streams;
  Gauge events;
  Gauge communicators;  ///< One per rank, until its abort is done.
  /// GPUs with a copy, kernel or collective queued and unfinished. A peer copy counts at both ends.
  Gauge busy_gpus;
  /// By GPU: the slots that links take, whoever opened them. NVSwitch links take none.
  std::vector<Gauge> peers;

  /// Bytes of finished copies over open links, as [from][to].
  std::vector<std::vector<std::uint64_t>> link_bytes;
  std::uint64_t peer_bytes = 0;       ///< The sum of those.
  std::uint64_t to_host_bytes = 0;    ///< Copies from a GPU to the host.
  std::uint64_t from_host_bytes = 0;  ///< Copies from the host to a GPU, kernel tables included.
  std::uint64_t bounced_bytes = 0;    ///< Peer copies that CUDA passed through the host.
  std::uint64_t local_bytes = 0;      ///< Copies within one GPU.
  std::uint64_t nccl_bytes = 0;       ///< Output written by NCCL, summed over ranks.

  std::uint64_t allocation_calls = 0;
  std::uint64_t copies = 0;
  std::uint64_t kernel_launches = 0;
  std::uint64_t nccl_groups = 0;
  std::uint64_t event_waits = 0;   ///< What drop_wait() counts.
  std::uint64_t driver_calls = 0;  ///< What fail_call() counts.
  std::uint64_t operations = 0;    ///< What Fault::from_operation counts.
  std::uint64_t fault_strikes = 0;
  Duration time{};  ///< The virtual clock.

  std::uint64_t nccl_all_gathers = 0;      ///< Counted once for all ranks.
  std::uint64_t nccl_reduce_scatters = 0;  ///< Counted once for all ranks.
  /// Words stored by a Communicator's kernels that a fault changed, lost or still delays.
  std::uint64_t damaged_stores = 0;
  /// Copies between a GPU and host memory that lies on another socket.
  std::uint64_t remote_host_bytes = 0;
};

}  // namespace dp::sim
