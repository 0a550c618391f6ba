// Machines on which NCCL or peer access fails before any real byte moves.

#include "faults/scene.hpp"

namespace dp::test {

TEST_CASE("four K80s whose NCCL init gives a system error finish over P2P", "[faults]") {
  Scene scene("k80-x4", "nccl-init");
  CHECK(scene.run({Op::broadcast, {{DType::float32, {64, 3, 4, 4}}, {DType::float32, {64}}}}) ==
        "p2p");
  REQUIRE(scene.fallbacks() == "nccl-init");
  const Fallback fallback = scene.report().fallbacks[0];
  CHECK(fallback.code == 2);
  CHECK(fallback.operation == "construction");
  CHECK_THAT(fallback.reason, ContainsSubstring("shared memory segment"));
  CHECK(scene.machine.statistics().communicators.live == 0);
}

TEST_CASE("an NCCL that is missing or too old is skipped with the reason", "[faults]") {
  const bool missing = GENERATE(true, false);
  sim::Description description = sim::preset("k80-x4");
  if (!missing) description.nccl.version = 21212;
  Scene scene(description, missing ? "nccl-missing" : "");
  CHECK(scene.run() == "p2p");
  CHECK(scene.fallbacks() == "nccl-missing");
  CHECK_THAT(scene.report()[Transport::nccl].reason,
             ContainsSubstring(missing ? "libnccl.so.2" : "2.14"));
}

TEST_CASE("an NCCL init that hangs is aborted at its deadline", "[faults]") {
  Scene scene("k80-x4", "nccl-init-hang");
  scene.options.nccl_timeout = std::chrono::seconds(5);
  CHECK(scene.fallbacks() == "nccl-init");
  CHECK(scene.machine.now() >= std::chrono::seconds(5));
  CHECK(scene.machine.now() < std::chrono::seconds(6));
  CHECK(scene.machine.statistics().communicators.live == 0);
  CHECK(scene.run() == "p2p");
}

TEST_CASE("an NCCL that starts but fails its first collective never gets real data", "[faults]") {
  const auto [fault, fallback] = GENERATE(table<std::string, std::string>({
      {"nccl-op", "nccl-error"},
      {"nccl-async", "nccl-error"},
      {"nccl-hang", "nccl-timeout"},
      {"nccl-corrupt", "nccl-corrupt"},
  }));
  Scene scene("k80-x4", fault);
  CHECK(scene.fallbacks() == fallback);
  CHECK(scene.run() == "p2p");
  CHECK(scene.fallbacks() == "");
}

TEST_CASE("NCCL's proof reaches every rank with its large size", "[faults]") {
  const int victim = GENERATE(0, 1, 2, 3);
  Scene scene("k80-x4");
  scene.machine.inject(fault_above("nccl-corrupt:" + std::to_string(victim), 4096));
  CHECK(scene.fallbacks() == "nccl-corrupt");
  CHECK(scene.run() == "p2p");
}

TEST_CASE("error 711 among only three GPUs is absorbed, and the host carries all", "[faults]") {
  // Asking for peer access between 2 and the others would be a violation.
  Scene scene("gtx1080ti-x3", "peer-711:0-1");
  CHECK(scene.run() == "staged");
  REQUIRE(scene.fallbacks() == "peer-refused 0-1, nccl-error");
  CHECK(scene.report().fallbacks[0].code == 711);
  CHECK(scene.link(0, 1) == LinkState::refused);
  CHECK(scene.link(0, 2) == LinkState::incapable);
  CHECK(scene.link(1, 2) == LinkState::incapable);
  CHECK(scene.machine.statistics().peer_bytes == 0);
}

TEST_CASE("above nine GPUs dp budgets peer slots and never meets error 711", "[faults]") {
  Scene scene(GENERATE("pcie-x10", "k80-x16"));
  CHECK(scene.run() == "nccl");
  // NCCL would link the root to all the others.
  CHECK(scene.run({Op::scatter}) == "p2p");
  CHECK(scene.run({Op::all_reduce}) == "nccl");
  CHECK(scene.fallbacks() == "");
  for (const sim::Gauge& peers : scene.machine.statistics().peers) CHECK(peers.peak <= 6);
}

TEST_CASE("NCCL gets no scatter over ten GPUs, even when dp's own links failed", "[faults]") {
  Scene scene("pcie-x10", "peer-error");
  CHECK(scene.run({Op::scatter}) == "staged");
  CHECK(scene.run() == "nccl");
}

TEST_CASE("peer slots that another process holds cost only that GPU's links", "[faults]") {
  const auto [fault, code] =
      GENERATE(table<std::string, int>({{"slots-taken:3", 711}, {"peer-205:3", 205}}));
  Scene scene("k80-x4", fault);
  scene.options.transports = without_nccl;
  CHECK(scene.run() == "p2p+staged");
  const Report report = scene.report();
  CHECK(report.fallback_count == 3);
  for (const Fallback& fallback : report.fallbacks) CHECK(fallback.code == code);
  for (const LinkReport& link : report.links) {
    CHECK(link.state == (link.b == 3 ? LinkState::refused : LinkState::open));
  }
}

TEST_CASE("a link that is refused one way gives its slot back", "[faults]") {
  Scene scene("gtx1080ti-x2");
  scene.machine.inject(fault_with("peer-711:1-0", [](sim::Fault& f) { f.one_way = true; }));
  scene.options.transports = without_nccl;
  CHECK(scene.run() == "staged");
  CHECK_FALSE(scene.machine.peer_enabled(0, 1));
}

TEST_CASE("error 704 from another library's link counts as success", "[faults]") {
  Scene scene("gtx1080ti-x2");
  REQUIRE(scene.machine.enable_peer(0, 1) == 0);
  scene.options.transports = without_nccl;
  CHECK(scene.run() == "p2p");
  CHECK(scene.fallbacks() == "");
  scene.stop();
  CHECK(scene.machine.peer_enabled(0, 1));
}

TEST_CASE("pool and VMM memory, which peer access does not cover, stays off links", "[faults]") {
  const bool nccl = GENERATE(true, false);
  Scene scene("k80-x4");
  if (!nccl) scene.options.transports = without_nccl;
  Spec spec{GENERATE(from_range(all_ops))};
  spec.from.kind = Memory::pool;
  spec.to.kind = Memory::vmm;
  CHECK(scene.run(spec) == (nccl ? "nccl" : "p2p"));
  CHECK(scene.machine.statistics().bounced_bytes == 0);
}

TEST_CASE("GPUs that are numbered unlike their ranks keep their own links", "[faults]") {
  Scene scene("rtx2080ti-x4", "peer-corrupt:2-3", {3, 0, 2, 1});
  scene.options.transports = without_nccl;
  CHECK(scene.run() == "p2p+staged");
  CHECK(scene.link(0, 1) == LinkState::open);
  CHECK(scene.link(2, 3) == LinkState::corrupt);
  CHECK(scene.link(3, 0) == LinkState::incapable);
  CHECK(scene.report().topology.gpus[0].bus_id ==
        scene.machine.description().topology.gpus[3].bus_id);
}

TEST_CASE("without NVML's topology, peer links still work", "[faults]") {
  sim::Description description = sim::preset("k80-x4");
  description.nvml = false;
  Scene scene(description);
  scene.options.transports = without_nccl;
  CHECK(scene.run() == "p2p");
  CHECK(scene.report().link(0, 1).value().link.kind == LinkKind::unknown);
}

TEST_CASE("nine rows over four GPUs leave no replica without input", "[faults]") {
  const auto [rows, sizes] = GENERATE(table<int, Shape>({{9, {3, 2, 2, 2}}, {2, {1, 1, 0, 0}}}));
  Scene scene("k80-x4");
  const Buffer batch = scene.rig.buffer(0, DType::float32, {rows, 5});
  const std::vector<Tensor> parts = scene.replicator().scatter(batch);
  Shape found;
  for (const Tensor& part : parts) found.push_back(part.shape()[0]);
  CHECK(found == sizes);
  CHECK(difference(scene.rig.read(scene.replicator().gather(parts, Device(0))), batch.written()) ==
        "");
}

}  // namespace dp::test
