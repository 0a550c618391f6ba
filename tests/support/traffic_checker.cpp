#include "support/traffic_checker.hpp"

#include <catch2/catch_test_macros.hpp>

#include "dp/replicator.hpp"

namespace dp::test {
namespace {

std::uint64_t carried(const Report& before, const Report& after, Transport transport) {
  return after[transport].bytes - before[transport].bytes;
}

}  // namespace

std::string outside(const char* what, std::uint64_t bytes, const Amount& amount) {
  if (amount.least <= bytes && bytes <= amount.most) return "";
  return std::string(what) + " are " + std::to_string(bytes) + ", not from " +
         std::to_string(amount.least) + " to " + std::to_string(amount.most) + ". ";
}

std::uint64_t new_fallbacks(const Report& before, const Report& after) {
  const auto ends_in_init = [](const Report& report) {
    return !report.fallbacks.empty() && report.fallbacks.back().cause == Fallback::Cause::nccl_init;
  };
  const std::uint64_t count = after.fallback_count - before.fallback_count;
  return count == 1 && ends_in_init(before) && ends_in_init(after) ? 0 : count;
}

void expect_construction(const Report& report, const Routes& routes) {
  std::set<Fallback::Cause> causes;
  std::string reasons;
  for (const Fallback& fallback : report.fallbacks) {
    causes.insert(fallback.cause);
    reasons += fallback.reason + "\n";
  }
  INFO("Fallbacks, to be named in DP_TEST_EXPECT if they are the machine's:\n" << reasons);
  CHECK(causes == routes.fallbacks);
}

Traffic reduction_traffic(std::uint64_t ranks, std::uint64_t bytes, bool float8) {
  const std::uint64_t most = (float8 ? 4 : 2) * ranks * (ranks - 1) * bytes;
  return {{(ranks - 1) * bytes, most},
          0,
          {0, ranks * bytes},
          float8 ? Requirement::float8 : Requirement::ring};
}

TrafficChecker::TrafficChecker(Rig& rig) : TrafficChecker(rig, rig.replicator()) {}

TrafficChecker::TrafficChecker(Rig& rig, const Replicator& replicator)
    : rig_(rig), replicator_(replicator), before_(replicator.report()) {}

void TrafficChecker::expect(const Traffic& traffic) {
  const Report after = replicator_.report();
  const Routes routes(rig_, replicator_.options().transports, traffic.requirement, after);
  const bool star = traffic.requirement == Requirement::star;
  const std::uint64_t nccl = carried(before_, after, Transport::nccl);
  const std::uint64_t p2p = carried(before_, after, Transport::p2p);
  const std::uint64_t staged = carried(before_, after, Transport::staged);

  Amount total = traffic.between_ranks;
  if (star && routes.relays) total.most *= rig_.size();
  // Where transports share an operation, each has work if it involves every rank.
  const std::uint64_t some = star || total.least == 0 ? 0 : 1;
  const auto share = [&](bool used, std::uint64_t least) {
    return used ? Amount(least, total.most) : Amount(0);
  };
  const std::string wrong =
      outside("bytes between ranks", nccl + p2p + staged, total) +
      outside("NCCL's bytes", nccl, share(routes.nccl, some)) +
      outside("P2P's bytes", p2p, share(routes.p2p, routes.no_lone_rank ? some : 0)) +
      outside("staged bytes", staged, share(routes.staged, some)) +
      outside("host bytes", after.host_bytes - before_.host_bytes, traffic.host) +
      outside("local bytes", after.local_bytes - before_.local_bytes, traffic.local) +
      outside("operations", after.operations - before_.operations, traffic.operations) +
      outside("fallbacks", new_fallbacks(before_, after), 0);
  INFO("last " << after.last_operation << " over " << after.last_route);
  INFO("latest fallback: " << (after.fallbacks.empty() ? "none" : after.fallbacks.back().reason));
  CHECK(wrong == "");
  before_ = after;
}

void TrafficChecker::expect_broadcast(Device source, std::uint64_t bytes,
                                      std::uint64_t operations) {
  const std::uint64_t each = bytes * operations;
  const std::uint64_t all = each * rig_.size();
  if (!source.is_host()) {
    expect({all - each, 0, each, Requirement::ring, operations});
    return;
  }
  // Each rank gets its bytes either from the host or from another rank.
  const std::uint64_t uploaded = replicator_.report().host_bytes - before_.host_bytes;
  expect({all - uploaded,
          {each, all},
          0,
          uploaded > each ? Requirement::star : Requirement::ring,
          operations});
}

}  // namespace dp::test
