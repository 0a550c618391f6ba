// Links that say they work, and do not.

#include "faults/fixture.hpp"

namespace dp::test {

TEST_CASE("a link that delivers zeros or junk is closed before NCCL starts", "[faults]") {
  const auto corruption =
      GENERATE(sim::Corruption::junk, sim::Corruption::zeros, sim::Corruption::nothing_written,
               sim::Corruption::one_bit, sim::Corruption::wrong_page);
  FaultFixture fixture("gtx1080ti-x2");
  fixture.machine.inject(
      fault_with("peer-corrupt:0-1", [&](sim::Fault& fault) { fault.corruption = corruption; }));
  CHECK(fixture.run() == "staged");
  CHECK(fixture.fallbacks() == "peer-corrupt 0-1, nccl-unsafe");
  CHECK(fixture.link(0, 1) == LinkState::corrupt);
  CHECK_FALSE(fixture.machine.peer_enabled(0, 1));
  CHECK_FALSE(fixture.machine.peer_enabled(1, 0));
  CHECK(fixture.machine.statistics().communicators.peak == 0);
}

TEST_CASE("a link that corrupts data in one direction is found", "[faults]") {
  FaultFixture fixture("gtx1080ti-x2");
  fixture.machine.inject(fault_with(GENERATE("peer-corrupt:0-1", "peer-corrupt:1-0"),
                                    [](sim::Fault& fault) { fault.one_way = true; }));
  CHECK(fixture.link(0, 1) == LinkState::corrupt);
  CHECK(fixture.run({Op::all_gather}) == "staged");
}

TEST_CASE("a link that corrupts only large copies is found", "[faults]") {
  FaultFixture fixture("gtx1080ti-x2");
  fixture.options.bucket_bytes = Options().bucket_bytes;
  fixture.machine.inject(fault_above("peer-corrupt", 64 << 10));
  CHECK(fixture.link(0, 1) == LinkState::corrupt);
  CHECK(fixture.run(on_integers(Op::broadcast, 100000)) == "staged");
}

TEST_CASE("unchecked operations are preceded by probes of their own size", "[faults][links]") {
  const auto [fault, nccl, fallbacks, carrier] =
      GENERATE(table<std::string, bool, std::string, std::string>({
          {"peer-corrupt", false, "peer-corrupt 0-1", "staged"},
          {"peer-wrong-page", true, "nccl-corrupt, peer-corrupt 0-1", "staged"},
          {"nccl-corrupt", true, "nccl-corrupt", "p2p"},
          {"peer-hang", true, "nccl-timeout", "staged"},
      }));
  CAPTURE(fault);
  FaultFixture fixture("gtx1080ti-x2");
  fixture.options.child_prover.clear();
  fixture.options.bucket_bytes = Options().bucket_bytes;
  fixture.options.verify_every = 0;
  if (!nccl) fixture.options.transports = p2p_and_staged();
  fixture.machine.inject(fault_above(fault, 1 << 20));
  CHECK(fixture.run() == (nccl ? "nccl" : "p2p"));
  CHECK(fixture.fallbacks() == "");
  CHECK(fixture.run(on_integers(Op::broadcast, 1 << 19)) == carrier);
  CHECK(fixture.fallbacks() == fallbacks);
}

TEST_CASE("a size is probed once, and never where every operation is checked", "[faults][links]") {
  FaultFixture fixture("gtx1080ti-x2");
  fixture.options.transports = p2p_and_staged();
  fixture.options.bucket_bytes = Options().bucket_bytes;
  fixture.options.verify_every = GENERATE(0, 1, 5);
  const CheckedOperation checked(fixture.rig, on_integers(Op::broadcast, 1 << 19));
  fixture.replicator();
  const auto bytes_to_prepare = [&] {
    const std::uint64_t before = fixture.machine.statistics().peer_bytes;
    checked.prepare(fixture.replicator());
    return fixture.machine.statistics().peer_bytes - before;
  };
  CHECK((bytes_to_prepare() == 0) == (fixture.options.verify_every == 1));
  CHECK(bytes_to_prepare() == 0);
}

TEST_CASE("each direction of a link is probed with two sizes", "[faults]") {
  const std::string direction = GENERATE("peer-corrupt:0-1", "peer-corrupt:1-0");
  FaultFixture fixture("gtx1080ti-x2");
  fixture.options.transports = p2p_and_staged();
  fixture.machine.inject(fault_with(direction, [](sim::Fault& fault) {
    fault.one_way = true;
    fault.after_calls = 1;
  }));
  REQUIRE(fixture.link(0, 1) == LinkState::corrupt);
  // The second is the large one, and the first is small and odd.
  const auto& bytes = fixture.machine.statistics().link_bytes;
  CHECK(bytes[0][1] > Rig::bucket_bytes);
  CHECK(bytes[0][1] % 2 == 1);
}

TEST_CASE("a corrupt link that the caller opened is avoided but left open", "[faults]") {
  FaultFixture fixture("gtx1080ti-x2", "peer-corrupt");
  REQUIRE(fixture.machine.enable_peer(0, 1) == 0);
  CHECK(fixture.run() == "staged");
  CHECK(fixture.machine.peer_enabled(0, 1));
}

TEST_CASE("NCCL runs beside a corrupt link once its own P2P is off", "[faults]") {
  sim::Description description = sim::preset("k80-x4");
  description.nccl.p2p_disabled = true;
  FaultFixture fixture(description, "peer-corrupt:0-1");
  fixture.options.transports = {Transport::nccl, Transport::p2p};
  CHECK(fixture.run() == "nccl");
  CHECK(fixture.fallbacks() == "peer-corrupt 0-1");
}

TEST_CASE("a link much slower than staging is reported, and no other", "[faults]") {
  sim::Description description = sim::preset("k80-x4");
  description.schedule = sim::Schedule::timed;
  FaultFixture fixture(description, "peer-slow:1-2");
  fixture.options.bucket_bytes = Options().bucket_bytes;
  fixture.options.staging_bytes = Options().staging_bytes;
  fixture.options.measure_budget = Options().measure_budget;
  for (const LinkReport& link : fixture.report().links) {
    CHECK(link.bytes_per_second > 0);
    CHECK(link.slow == (link.a == 1 && link.b == 2));
    CHECK(link.state == LinkState::open);
  }
  REQUIRE(fixture.log.size() == 1);
  CHECK_THAT(fixture.log[0], ContainsSubstring("DP_AVOID_LINKS=1-2"));

  fixture.stop();
  fixture.options.avoid_links = {{3, 0}};
  fixture.replicator();
  CHECK_THAT(fixture.log.back(), ContainsSubstring("DP_AVOID_LINKS=0-3,1-2"));
}

TEST_CASE("with probes off, construction moves no byte", "[faults]") {
  FaultFixture fixture("k80-x4");
  fixture.options.prove = false;
  fixture.replicator();
  CHECK(fixture.machine.statistics().copies == 0);
  CHECK(fixture.machine.statistics().nccl_groups == 0);
  CHECK(fixture.run() == "nccl");
}

}  // namespace dp::test
