#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "collective.hpp"
#include "rig.hpp"

namespace dp::bench {

/// One way to queue some work on a StreamRig's streams. It must go before the work's tensors.
struct Contender {
  std::string name;
  Expectation expectation;
  std::function<void()> enqueue;

  // These say what must be aborted if the work fails.
  std::vector<Communicator> ranks = {};
  bool uses_bare_nccl = false;

  /// The only one by which `ranks` may carry bytes; empty if they may choose.
  std::optional<Transport> transport = std::nullopt;
};

/// The calls of one sample, which are queued back to back.
struct Batch {
  int calls = 1;
  int replays = 0;  ///< If not 0, the calls are in a graph, which is launched so many times.
};

/// A stream for each rank, with the Communicators and the NCCL that take turns on them. All of that
/// is built on first use. A call that fails is aborted, so that later benchmarks can run.
class StreamRig {
 public:
  StreamRig(const Rig& rig, int ranks) : devices_(rig.devices(ranks)) {}

  const DeviceList& devices() const { return devices_; }
  int ranks() const { return static_cast<int>(devices_.size()); }
  /// "stream/4/graph" for "graph".
  std::string row_name(const std::string& rest) const;
  const Streams& streams();
  /// One more stream on rank 0's GPU, for work beside the collectives.
  Stream compute_stream();

  /// Skips the benchmark if the ranks share a GPU, and NCCL's kernels could not all run there.
  void require_nccl() const;
  // Each skips the benchmark if its transport is not to be had. With none, dp chooses.
  Contender with_dp(std::string name, const Collective& work, std::optional<Transport> transport,
                    bool checked = true);
  Contender with_nccl(const Collective& work);

  /// As the free compare(), with the time of one call. Throws if dp fell back or took another way.
  Result compare(const std::vector<Contender>& contenders, Batch batch = {},
                 After after = After::itself);

 private:
  struct Shared {
    std::vector<Communicator> ranks;
    std::string refusal;
    int builds = 0;
  };

  const std::vector<Communicator>& communicators(std::optional<Transport> transport, bool checked);
  void finish(const Contender& contender) const;

  DeviceList devices_;
  std::vector<OwnedStream> owned_streams_;  // The ranks', and then the compute stream.
  Streams streams_;
  std::optional<BareNccl> nccl_;
  int nccl_builds_ = 0;
  std::map<std::pair<std::optional<Transport>, bool>, Shared> communicators_;
};

}  // namespace dp::bench
