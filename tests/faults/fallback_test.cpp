// Transports that fail in the middle of an operation.

#include "faults/scene.hpp"

namespace dp::test {
namespace {

Spec any_operation() {
  Spec spec{GENERATE(from_range(all_ops))};
  spec.in_place = GENERATE(false, true);
  return spec;
}

}  // namespace

TEST_CASE("two 1080 Tis whose NCCL broadcast gives a CUDA error finish that call", "[faults]") {
  Scene scene("gtx1080ti-x2", "nccl-op@1");
  scene.options.nccl_path = "/opt/other/libnccl.so.2";
  CHECK(scene.fallbacks() == "");
  CHECK(scene.run() == "p2p");
  REQUIRE(scene.fallbacks() == "nccl-error");
  const Fallback fallback = scene.report().fallbacks[0];
  CHECK(fallback.code == 1);
  CHECK(fallback.operation == "broadcast");
  CHECK_THAT(fallback.reason, ContainsSubstring("2.28.9 at /opt/other/libnccl.so.2") &&
                                  ContainsSubstring("runtime 13.0") &&
                                  ContainsSubstring("driver 13.0"));
}

TEST_CASE("after an NCCL error, at once or later, the same call goes over P2P", "[faults]") {
  Scene scene("k80-x4", GENERATE("nccl-op@2", "nccl-async@2"));
  const Spec spec = any_operation();
  CHECK(scene.run(spec) == "nccl");
  CHECK(scene.run(spec) == "p2p");
  CHECK(scene.machine.now() < std::chrono::seconds(1));
  CHECK(scene.machine.statistics().communicators.live == 0);
  CHECK(scene.run(spec) == "p2p");
  CHECK(scene.fallbacks() == "nccl-error");
}

TEST_CASE("after a collective hangs, the same call goes through the host", "[faults]") {
  // In the second case the links are to blame, and a peer copy would hang for good.
  Scene scene("k80-x4", GENERATE("nccl-hang@2", "peer-hang@2"));
  const Spec spec = any_operation();
  CHECK(scene.run(spec) == "nccl");
  CHECK(scene.run(spec) == "staged");
  CHECK(scene.machine.now() >= scene.options.transfer_timeout);
  CHECK(scene.machine.now() < scene.options.transfer_timeout + std::chrono::seconds(1));
  CHECK(scene.run(spec) == "staged");
  CHECK(scene.fallbacks() == "nccl-timeout");
  CHECK(scene.link(0, 1) == LinkState::suspended);
}

TEST_CASE("a link whose copy fails is retired alone, and the others relay", "[faults]") {
  Scene scene("k80-x4", "peer-error:0-1@2");
  scene.options.transports = without_nccl;
  const Spec spec = any_operation();
  CHECK(scene.run(spec) == "p2p");
  CHECK(scene.run(spec) == "p2p");
  CHECK(scene.run(spec) == "p2p");
  CHECK(scene.fallbacks() == "peer-error 0-1");
  for (const LinkReport& link : scene.report().links) {
    CHECK(link.state == (link.b == 1 ? LinkState::failed : LinkState::open));
  }
}

TEST_CASE("two healthy pairs use their links and cross the host once", "[faults]") {
  Scene scene("rtx2080ti-x4", "nccl-op@1");
  const std::int64_t count = GENERATE(100, 100000);
  const std::uint64_t bytes = 4 * count;
  scene.replicator();
  const sim::Statistics before = scene.machine.statistics();
  CHECK(scene.run(on_integers(Op::broadcast, count)) == "p2p+staged");
  CHECK(scene.report()[Transport::staged].bytes == bytes);
  CHECK(scene.report()[Transport::p2p].bytes == 2 * bytes);
  CHECK(scene.machine.statistics().to_host_bytes - before.to_host_bytes == bytes);
  CHECK(scene.machine.statistics().peer_bytes - before.peer_bytes == 2 * bytes);
}

TEST_CASE("a prepared operation steps down twice, on the worker thread too", "[faults]") {
  Scene scene("gtx1080ti-x2", "nccl-op@2, peer-error@3");
  const Exercise exercise(scene.rig, any_operation());
  const Operation operation = exercise.prepare(scene.replicator());
  for (const char* route : {"nccl", "p2p", "staged", "staged"}) {
    exercise.refill();
    operation.start().wait();
    CHECK(exercise.errors() == "");
    CHECK_THAT(scene.report().last_route, ContainsSubstring(route));
  }
  CHECK(scene.fallbacks() == "nccl-error, peer-error 0-1");
}

TEST_CASE("reprobe restores links and NCCL, once their fault has ended", "[faults]") {
  Scene scene("gtx1080ti-x2", "nccl-op@1, peer-error@1");
  const Exercise exercise(scene.rig, {});
  const Operation operation = exercise.prepare(scene.replicator());
  CHECK(scene.run() == "staged");
  scene.replicator().reprobe();
  CHECK(scene.run() == "staged");
  CHECK(scene.fallbacks() == "nccl-error, peer-error 0-1, peer-error 0-1, nccl-error");

  scene.machine.clear_faults(sim::FaultKind::peer_error);
  CHECK(scene.run() == "staged");
  scene.replicator().reprobe();
  CHECK(scene.run() == "p2p");
  scene.machine.clear_faults();
  scene.replicator().reprobe();
  operation.run();
  CHECK(exercise.errors() == "");
  CHECK(scene.report().last_route == "nccl");
}

TEST_CASE("reprobe brings back the links that a hung collective suspended", "[faults]") {
  Scene scene("k80-x4", "nccl-hang@1");
  CHECK(scene.run() == "staged");
  scene.replicator().reprobe();
  CHECK(scene.run() == "p2p");
}

TEST_CASE("the other nine GPUs keep slots for one whose links are refused for now", "[faults]") {
  Scene scene("pcie-x10", "slots-taken:7");
  CHECK(scene.run() == "p2p+staged");
  scene.machine.clear_faults();
  scene.replicator().reprobe();
  CHECK(scene.run() == "nccl");
  CHECK(scene.run({Op::scatter}) == "p2p");
}

TEST_CASE("the caller's slow work is no transport's fault", "[faults]") {
  const bool nccl = GENERATE(true, false);
  Scene scene("k80-x4");
  if (!nccl) scene.options.transports = without_nccl;
  const Exercise exercise(scene.rig, {Op::all_reduce});
  scene.replicator();

  scene.machine.enqueue(
      2, nullptr, [] {}, 3 * scene.options.caller_timeout / 2);
  const std::uint64_t begun = scene.machine.statistics().operations;
  const auto error = thrown_by<Timeout>([&] { exercise.run(scene.replicator()); });
  CHECK(error.devices() == std::vector<Device>{2});
  CHECK(scene.machine.statistics().operations == begun);
  CHECK(exercise.changes() == "");

  // What is left of it is still far longer than a transfer may take.
  CHECK(scene.run(exercise) == (nccl ? "nccl" : "p2p"));
  CHECK(scene.fallbacks() == "");
}

TEST_CASE("with no transport left, a call fails with its inputs intact", "[faults]") {
  Scene scene("gtx1080ti-x2", "nccl-op@1, peer-error@1");
  scene.options.transports = {Transport::nccl, Transport::p2p};
  const Exercise exercise(scene.rig, any_operation());
  const auto error = thrown_by<TransferError>([&] { exercise.run(scene.replicator()); });
  CHECK_THAT(error.what(), ContainsSubstring("NCCL") && ContainsSubstring("205") &&
                               ContainsSubstring("DP_TRANSPORTS"));
  CHECK(scene.machine.idle());
  scene.machine.clear_faults();
  scene.replicator().reprobe();
  CHECK(scene.run(exercise) == "nccl");
}

}  // namespace dp::test
