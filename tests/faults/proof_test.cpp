// Links that say they work, and do not.

#include "faults/scene.hpp"

namespace dp::test {

TEST_CASE("a link that delivers zeros or junk is closed before NCCL starts", "[faults]") {
  const auto corruption = GENERATE(sim::Corruption::junk, sim::Corruption::zeros,
                                   sim::Corruption::nothing_written, sim::Corruption::one_bit);
  Scene scene("gtx1080ti-x2");
  scene.machine.inject(
      fault_with("peer-corrupt:0-1", [&](sim::Fault& fault) { fault.corruption = corruption; }));
  CHECK(scene.run() == "staged");
  CHECK(scene.fallbacks() == "peer-corrupt 0-1, nccl-unsafe");
  CHECK(scene.link(0, 1) == LinkState::corrupt);
  CHECK_FALSE(scene.machine.peer_enabled(0, 1));
  CHECK_FALSE(scene.machine.peer_enabled(1, 0));
  CHECK(scene.machine.statistics().communicators.peak == 0);
}

TEST_CASE("a link that lies in one direction is found", "[faults]") {
  Scene scene("gtx1080ti-x2");
  scene.machine.inject(fault_with(GENERATE("peer-corrupt:0-1", "peer-corrupt:1-0"),
                                  [](sim::Fault& fault) { fault.one_way = true; }));
  CHECK(scene.link(0, 1) == LinkState::corrupt);
  CHECK(scene.run({Op::all_gather}) == "staged");
}

TEST_CASE("a link that corrupts only large copies is found", "[faults]") {
  Scene scene("gtx1080ti-x2");
  scene.options.bucket_bytes = Options().bucket_bytes;
  scene.machine.inject(fault_above("peer-corrupt", 64 << 10));
  CHECK(scene.link(0, 1) == LinkState::corrupt);
  CHECK(scene.run(on_integers(Op::broadcast, 100000)) == "staged");
}

TEST_CASE("each direction of a link is proved with two sizes", "[faults]") {
  const std::string direction = GENERATE("peer-corrupt:0-1", "peer-corrupt:1-0");
  Scene scene("gtx1080ti-x2");
  scene.options.transports = without_nccl;
  scene.machine.inject(fault_with(direction, [](sim::Fault& fault) {
    fault.one_way = true;
    fault.after_calls = 1;
  }));
  REQUIRE(scene.link(0, 1) == LinkState::corrupt);
  // The second is the large one, and the first is small and odd.
  const auto& bytes = scene.machine.statistics().link_bytes;
  CHECK(bytes[0][1] > Rig::bucket_bytes);
  CHECK(bytes[0][1] % 2 == 1);
}

TEST_CASE("a lying link that the caller opened is avoided but left open", "[faults]") {
  Scene scene("gtx1080ti-x2", "peer-corrupt");
  REQUIRE(scene.machine.enable_peer(0, 1) == 0);
  CHECK(scene.run() == "staged");
  CHECK(scene.machine.peer_enabled(0, 1));
}

TEST_CASE("NCCL runs beside a lying link once its own P2P is off", "[faults]") {
  sim::Description description = sim::preset("k80-x4");
  description.nccl.p2p_disabled = true;
  Scene scene(description, "peer-corrupt:0-1");
  CHECK(scene.run() == "nccl");
  CHECK(scene.fallbacks() == "peer-corrupt 0-1");
}

TEST_CASE("a link much slower than staging is reported, and no other", "[faults]") {
  sim::Description description = sim::preset("k80-x4");
  description.schedule = sim::Schedule::timed;
  Scene scene(description, "peer-slow:1-2");
  scene.options.bucket_bytes = Options().bucket_bytes;
  scene.options.staging_bytes = Options().staging_bytes;
  for (const LinkReport& link : scene.report().links) {
    CHECK(link.bytes_per_second > 0);
    CHECK(link.slow == (link.a == 1 && link.b == 2));
    CHECK(link.state == LinkState::open);
  }
  REQUIRE(scene.log.size() == 1);
  CHECK_THAT(scene.log[0], ContainsSubstring("DP_AVOID_LINKS=1-2"));
}

TEST_CASE("with proofs off, construction moves no byte", "[faults]") {
  Scene scene("k80-x4");
  scene.options.prove = false;
  scene.replicator();
  CHECK(scene.machine.statistics().copies == 0);
  CHECK(scene.machine.statistics().nccl_groups == 0);
  CHECK(scene.run() == "nccl");
}

}  // namespace dp::test
