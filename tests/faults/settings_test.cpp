// What the options and other Replicators allow dp to use.

#include "faults/scene.hpp"

namespace dp::test {

TEST_CASE("transports are tried in the order given", "[faults]") {
  using T = Transport;
  const auto [order, preset, first, then] =
      GENERATE(table<std::vector<T>, std::string, std::string, std::string>({
          {{T::nccl, T::p2p, T::staged}, "gtx1080ti-x2", "nccl", "p2p"},
          {{T::nccl, T::staged, T::p2p}, "gtx1080ti-x2", "nccl", "staged"},
          {{T::nccl, T::staged}, "gtx1080ti-x2", "nccl", "staged"},
          {{T::p2p, T::nccl}, "gtx1080ti-x2", "p2p", "p2p"},
          {{T::p2p, T::nccl, T::staged}, "gtx1080ti-x3", "nccl", "p2p+staged"},
          {{T::p2p, T::staged, T::nccl}, "gtx1080ti-x3", "p2p+staged", "p2p+staged"},
          {{T::staged, T::nccl, T::p2p}, "gtx1080ti-x2", "staged", "staged"},
      }));
  Scene scene(preset, "nccl-op@2");
  scene.options.transports = order;
  CHECK(scene.run() == first);
  CHECK(scene.run() == then);
}

TEST_CASE("staging alone touches neither links nor NCCL", "[faults]") {
  Scene scene("k80-x4", "peer-hang, nccl-init-hang");
  scene.options.transports = {Transport::staged};
  CHECK(scene.run() == "staged");
  CHECK(scene.fallbacks() == "");
  CHECK(scene.machine.statistics().communicators.peak == 0);
  for (const sim::Gauge& peers : scene.machine.statistics().peers) CHECK(peers.peak == 0);
}

TEST_CASE("construction refuses transports that cannot join the ranks", "[faults]") {
  Scene scene("gtx1080ti-x3", "nccl-init");
  scene.options.transports = {Transport::nccl, Transport::p2p};
  const auto error = thrown_by<TransferError>([&] { scene.replicator(); });
  CHECK_THAT(error.what(), ContainsSubstring("shared memory segment") &&
                               ContainsSubstring("no peer access") &&
                               ContainsSubstring("DP_TRANSPORTS"));
}

TEST_CASE("an avoided link carries nothing, not even NCCL's traffic", "[faults]") {
  Scene scene("k80-x4", "peer-hang:0-1");
  scene.options.avoid_links = {
      GENERATE(std::pair<Device, Device>(0, 1), std::pair<Device, Device>(1, 0))};
  for (const Op op : all_ops) CHECK(scene.run({op}) == "p2p");
  CHECK(scene.link(0, 1) == LinkState::avoided);
  CHECK_FALSE(scene.machine.peer_enabled(0, 1));
  CHECK(scene.fallbacks() == "");
}

TEST_CASE("Replicators share the peer slots of a process", "[faults]") {
  // The first takes all eight slots of GPU 0, so the second must not ask for a ninth.
  Scene scene("k80-x16", "", {0, 1, 9, 10});
  scene.options.transports = without_nccl;
  const Replicator first({0, 1, 2, 3, 4, 5, 6, 7, 8}, scene.options);
  CHECK(scene.run() == "p2p+staged");
  CHECK(scene.fallbacks() == "");
  CHECK(scene.link(0, 1) == LinkState::open);
  CHECK(scene.link(0, 9) == LinkState::over_budget);
  CHECK(scene.link(9, 10) == LinkState::open);
}

TEST_CASE("one Replicator's failed proof closes no link under another", "[faults]") {
  Scene scene("gtx1080ti-x2");
  scene.options.transports = without_nccl;
  scene.replicator();
  scene.machine.inject("peer-error");
  CHECK(Replicator({0, 1}, scene.options).report().link(0, 1).value().state == LinkState::failed);
  scene.machine.clear_faults();
  CHECK(scene.run() == "p2p");
  CHECK(scene.machine.statistics().bounced_bytes == 0);
}

TEST_CASE("the log gets one line for each fallback", "[faults]") {
  Scene scene("k80-x4", "peer-error:0-2, no-pinned, nccl-op@2, peer-error:0-1@3");
  for (int i = 0; i < 5; ++i) scene.run();
  const std::vector<Fallback> fallbacks = scene.report().fallbacks;
  CHECK(scene.fallbacks() == "staging-pageable, peer-error 0-2, nccl-error, peer-error 0-1");
  REQUIRE(scene.log.size() == fallbacks.size());
  for (std::size_t i = 0; i < fallbacks.size(); ++i) {
    CHECK(scene.log[i] == fallbacks[i].operation + ": " + fallbacks[i].reason);
    CHECK_THAT(scene.log[i], !ContainsSubstring("\n"));
  }
}

TEST_CASE("a log sink that throws does not break off a fallback", "[faults]") {
  Scene scene("k80-x4", "nccl-op@1");
  scene.options.log = [](std::string_view) { throw std::runtime_error("the disk is full"); };
  CHECK(scene.run() == "p2p");
  CHECK(scene.fallbacks() == "nccl-error");
}

}  // namespace dp::test
