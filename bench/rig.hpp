#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "bare_nccl.hpp"
#include "dp/replicator.hpp"
#include "sampling.hpp"

namespace dp::bench {

/// Default options, with one transport forced if one is given.
struct Setup {
  std::optional<Transport> transport;
  int ranks = 4;
  std::uint64_t verify_every = Options().verify_every;
};

/// The GPUs, and what is too slow to build for each benchmark. All of that is built on first use.
class Rig {
 public:
  /// The construction and stream rows take up to this many ranks, and all others four or fewer.
  static constexpr int most_ranks = 8;

  /// Throws NoDevice.
  Rig();

  /// Different GPUs if there are enough, and otherwise GPU 0 repeated.
  DeviceList devices(int count = 4) const;
  bool shares_gpu(int count = 4) const { return gpus_ < count; }
  /// What the figures rest on.
  std::string describe(int count) const;
  /// Skips the benchmark if the transport is NCCL, and that cannot join emulated devices.
  void require(Transport transport) const;

  /// One that has never fallen back. Skips the benchmark if the transport is not to be had.
  Replicator& replicator(Setup setup);
  BareNccl& bare_nccl(bool blocking);

  /// Drops what is shared, closes every peer link and forgets every verdict, as in a new process.
  void clear();

 private:
  struct Shared {
    std::optional<Replicator> replicator;
    std::string refusal;
    int builds = 0;
  };

  int gpus_;
  bool emulated_;
  std::map<std::tuple<std::optional<Transport>, int, std::uint64_t>, Shared> replicators_;
  std::map<bool, BareNccl> bare_;
};

/// Throws if anything fell back between two reports, or if bytes went by any other way than
/// `transport`, or none by that. No transport stands for the caller's host memory.
void check_carrier(const Report& before, const Report& after, std::optional<Transport> transport);

/// compare(), and check_carrier() around it.
Result compare_on(const Replicator& replicator, std::optional<Transport> transport,
                  const std::vector<Side>& sides);

}  // namespace dp::bench
