#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "dp/backend.hpp"
#include "dp/device.hpp"
#include "dp/transport.hpp"

namespace dp {

using Duration = std::chrono::nanoseconds;

/// Takes one warning, without a line end. It may run on dp's worker thread and must not call dp.
using LogSink = std::function<void(std::string_view)>;

struct Options {
  /// The defaults below, each replaced by its DP_* variable where that is set and not blank.
  /// Throws InvalidArgument, naming the variable, if one is malformed.
  Options();

  /// The transports allowed, in order of preference. Left alone, it lets dp take the one that it
  /// has measured to be fastest. DP_TRANSPORTS=p2p,staged
  std::vector<Transport> transports{Transport::nccl, Transport::p2p, Transport::staged};
  /// Pairs of GPUs whose link must carry nothing, NCCL's traffic included. DP_AVOID_LINKS=0-1,2-3
  std::vector<std::pair<Device, Device>> avoid_links;
  /// The most peers that dp gives a GPU, 0 to 8; NVSwitch links are free. DP_PEER_CAP
  int peer_cap = 8;
  /// Whether links and NCCL carry test data before they are trusted. DP_PROVE=on|off
  bool prove = true;
  /// The dp command, by name or path, which tries each link and NCCL in a child process first, so
  /// that what hangs or crashes can be left alone. "auto" uses the command wherever it is found,
  /// except behind an NVSwitch. Empty for none. DP_CHILD_PROVER=auto|on|off|PATH
  std::string child_prover = "auto";
  /// Checks at least every Nth operation, from the first: 0 never, 1 always. DP_VERIFY=off|always|N
  std::uint64_t verify_every = 1;

  /// How long a call waits for the caller's own earlier work. DP_CALLER_TIMEOUT=10min
  Duration caller_timeout = std::chrono::minutes(10);
  /// How long a transfer may stand still, plus 10 ms per MiB in flight. DP_TRANSFER_TIMEOUT=10s
  Duration transfer_timeout = std::chrono::seconds(10);
  /// How long NCCL may take to start, to connect, and to abort. DP_NCCL_TIMEOUT=30s
  Duration nccl_timeout = std::chrono::seconds(30);

  /// The most bytes that are packed or reduced as one piece, 256 B to 1 GiB. Scratch memory on
  /// each rank stays within eight times this, or 8 KiB if that is more. DP_BUCKET_BYTES=32M
  std::uint64_t bucket_bytes = std::uint64_t{32} << 20;
  /// The most host memory used for staging, 64 KiB to 16 GiB. DP_STAGING_BYTES=64M
  std::uint64_t staging_bytes = std::uint64_t{64} << 20;

  /// The most GPUs that dp keeps busy at once; 0 for no cap. DP_MAX_BUSY_GPUS
  int max_busy_gpus = 0;
  /// A file that records each operation before it starts; empty for none. DP_JOURNAL
  std::string journal;
  /// The NCCL to load if the process has none yet; empty for libnccl.so.2. DP_NCCL_PATH
  std::string nccl_path;
  /// Gets one line per fallback. Writes to stderr by default; may be empty. DP_LOG=stderr|off
  LogSink log;

  Backend backend;

  /// Lets no measurement decide how a reduction adds. It also keeps a Communicator's reductions off
  /// NCCL, so that they give the same bits whatever fails. DP_REPEATABLE=on|off
  bool repeatable = false;
  /// How long a Communicator holds a stream after a final error, before its kernel traps.
  /// DP_ERROR_GRACE=60s
  Duration error_grace = std::chrono::seconds(60);

  /// How long construction may spend timing the routes, so that each call takes the fastest. With
  /// zero, calls take the first in a fixed order. DP_MEASURE=2s|off
  Duration measure_budget = std::chrono::seconds(2);
  /// Follows `transports` even where it holds the default order. Setting DP_TRANSPORTS sets this.
  bool fixed_order = false;
  /// Copy engines carry a Communicator's large calls through the host, which leaves the GPU to the
  /// work beside them. That holds within one machine, unless another route was measured to be twice
  /// as fast, or the fixed order has NCCL or a link. DP_COPY_ENGINES=on|off
  bool copy_engines = false;
};

namespace detail {

/// Throws InvalidArgument, naming the field, if one is out of range.
void check_options(std::string_view call, const Options& options);

}  // namespace detail
}  // namespace dp
