#pragma once

#include <cstdint>
#include <optional>

#include "dp/report.hpp"
#include "support/routes.hpp"

namespace dp::test {

/// Bounds on a number of bytes, both included.
struct Amount {
  // NOLINTNEXTLINE(google-explicit-constructor): an exact amount is written as a number.
  Amount(std::uint64_t exactly = 0) : least(exactly), most(exactly) {}
  Amount(std::uint64_t from, std::uint64_t to) : least(from), most(to) {}

  std::uint64_t least;
  std::uint64_t most;
};

/// What some operations should add to a report.
struct Traffic {
  Amount between_ranks = {};  ///< On all transports together.
  Amount host = {};
  Amount local = {};
  Requirement requirement = Requirement::ring;
  std::uint64_t operations = 1;
};

/// For a reduction of `bytes` from each rank. Its route decides how often partial results travel,
/// and whether as float32.
Traffic reduction_traffic(std::uint64_t ranks, std::uint64_t bytes, bool float8 = false);

/// The fallbacks since `before`. In a long run, an NCCL that could not start is tried again, and
/// its failing again does not count.
std::uint64_t new_fallbacks(const Report& before, const Report& after);

/// CHECKs that a report has just the kinds of fallback that construction should have caused.
void expect_construction(const Report& report, const Routes& routes);

/// Empty if `bytes` is within the bounds, and otherwise a sentence about `what`.
std::string outside(const char* what, std::uint64_t bytes, const Amount& amount);

/// CHECKs from a Replicator's reports which transports carried the bytes, and that no fallback
/// fired. Each expect covers the time since the previous one, or since construction.
class TrafficChecker {
 public:
  /// For rig.replicator().
  explicit TrafficChecker(Rig& rig);
  /// For another Replicator with the rig's devices and transports.
  TrafficChecker(Rig& rig, const Replicator& replicator);

  void expect(const Traffic& traffic);
  /// Broadcasts of `bytes` each from `source` to a separate target on every rank.
  void expect_broadcast(Device source, std::uint64_t bytes, std::uint64_t operations = 1);
  /// No operation finished and no byte moved.
  void expect_nothing() { expect({0, 0, 0, Requirement::ring, 0}); }

 private:
  Rig& rig_;
  const Replicator& replicator_;
  Report before_;
};

}  // namespace dp::test
