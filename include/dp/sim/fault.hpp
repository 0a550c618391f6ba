#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dp/error.hpp"

namespace dp::sim {

/// As text, each has hyphens for its underscores.
enum class FaultKind : std::uint8_t {
  nccl_missing,    ///< The library cannot be loaded.
  nccl_init,       ///< Init ends in a system error.
  nccl_init_hang,  ///< Init never ends, but can be aborted.
  nccl_op,         ///< A launch gives an unhandled CUDA error, and enqueues nothing.
  nccl_hang,       ///< A group is enqueued and never ends, but can be aborted.
  nccl_async,      ///< The same, and later polls report a system error.
  nccl_corrupt,    ///< A group succeeds with wrong output, on GPU `a` or else on one rank.
  peer_711,        ///< Enabling peer access gives that error.
  peer_205,
  peer_217,
  peer_corrupt,   ///< Direct peer traffic, NCCL's included, succeeds and delivers wrong bytes.
  peer_hang,      ///< It never ends. Clearing the fault does not free a copy that has hung.
  peer_slow,      ///< It takes `slowdown` times as long.
  peer_error,     ///< A direct peer copy's call gives a non-sticky error.
  slots_taken,    ///< Another process holds `slots` of a GPU's eight peer slots.
  no_pinned,      ///< Pinned allocations fail.
  oom,            ///< Device allocations fail.
  device_lost,    ///< Once struck, the GPU's work stops and its calls give 999, for good.
  sticky,         ///< Once struck, calls give 700, for good.
  no_device,      ///< The process sees no usable GPU, for `cause`.
  small_shm,      ///< /dev/shm has 64 MiB, and NCCL's init ends in a system error.
  nccl_mismatch,  ///< Another program's NCCL is loaded, whose launches give a CUDA error.
  forked,         ///< Short for no_device with that cause. A child process is spared.
  /// Work stops and calls give 999, for good, once the bursts of `dp stress` keep more than two
  /// GPUs busy, or from `from_operation` if that is set.
  power_cut,
  nccl_sticky,  ///< A launch leaves every call giving 700, for good.
  /// Up to 64 KiB of one rank's input to a reduction is damaged in transit, so all ranks agree on a
  /// wrong result. The rank is GPU `a`, or else the last.
  nccl_wrong_sum,
  /// What a Communicator's kernel sends through the host arrives wrong. Copies are spared.
  host_corrupt,
  /// NCCL's messages between machines end in a system error, unless it is told to keep to its
  /// sockets.
  nccl_network,
  /// Kernels, NCCL's included, take `slowdown` times as long to reach the host. Copies are spared.
  host_slow,
  /// In the timed schedule, another program keeps the GPU busy. dp's work there starts only in time
  /// slices of 2 ms, and waits up to as long for each. A slice ends when dp has no work left.
  gpu_busy,
  copy_corrupt,  ///< A copy from a GPU to the host succeeds and delivers wrong bytes.
};

enum class Corruption : std::uint8_t {
  junk,
  zeros,
  nothing_written,
  one_bit,
  /// Each page of 4 KiB changes places with its neighbour, or each half of a shorter transfer. The
  /// way back undoes that, so a round trip matches. As text it is the fault "peer-wrong-page".
  wrong_page,
};

/// A fault strikes the calls made while it is active; work already queued keeps its fate. The
/// stores of a Communicator's kernels are struck as they land, and each batch counts as a call. The
/// machine's own allocate() and enable_peer() neither suffer from faults nor count as calls, apart
/// from slots_taken.
struct Fault {
  FaultKind kind = FaultKind::peer_corrupt;
  /// Neither: everywhere. Only `a`: that GPU and all its links. Both: that link, or for NCCL's
  /// faults a communicator with both GPUs.
  std::optional<int> a = std::nullopt;
  std::optional<int> b = std::nullopt;
  /// Active from the start of the machine's Nth operation, counted from 1 since the machine was
  /// built; 0 for at once. Constructing a Replicator is not an operation.
  std::uint64_t from_operation = 0;
  /// Once active, it spares this many calls that it would have struck.
  std::uint64_t after_calls = 0;
  bool one_way = false;  ///< Only traffic from `a` (to `b`).
  Corruption corruption = Corruption::junk;
  std::uint64_t above_bytes = 0;  ///< Spares transfers and allocations of up to this size.
  double slowdown = 20;
  int slots = 8;
  /// too_few_devices masks all but one GPU. `a` matters to exclusive_mode and no_kernel_image.
  NoDevice::Cause cause = NoDevice::Cause::no_hardware;
  std::uint64_t calls_between = 0;  ///< After each strike, it spares this many calls.
};

std::vector<FaultKind> fault_kinds();
std::string_view to_string(FaultKind kind);
/// "peer-corrupt:0-1@3". Fields that text cannot set are left out.
std::string to_string(const Fault& fault);

/// Reads faults separated by commas, each NAME[:A[-B]][@N]. Ignores case and spaces around the
/// parts. Throws InvalidArgument.
std::vector<Fault> parse_faults(std::string_view text);

}  // namespace dp::sim
