// Corruption that begins after the proofs.

#include "faults/scene.hpp"

namespace dp::test {

TEST_CASE("verification retires a link that starts to lie, and repeats the call", "[faults]") {
  const auto corruption = GENERATE(sim::Corruption::one_bit, sim::Corruption::nothing_written);
  Spec spec{GENERATE(from_range(all_ops))};
  spec.in_place = GENERATE(false, true);
  Scene scene("gtx1080ti-x2");
  scene.machine.inject(
      fault_with("peer-corrupt@2", [&](sim::Fault& fault) { fault.corruption = corruption; }));
  scene.options.transports = without_nccl;
  scene.options.verify_every = 1;
  CHECK(scene.run(spec) == "p2p");
  CHECK(scene.run(spec) == "staged");
  CHECK(scene.fallbacks() == "peer-corrupt 0-1");
  CHECK(scene.report().verified_operations == 2);
}

TEST_CASE("verification blames the hop that lied, and not those behind it", "[faults]") {
  Scene scene("k80-x4", "peer-corrupt:0-1@1");
  scene.options.transports = without_nccl;
  scene.options.verify_every = 1;
  CHECK(scene.run(on_integers(GENERATE(Op::broadcast, Op::all_reduce), 100000)) == "p2p");
  CHECK(scene.fallbacks() == "peer-corrupt 0-1");
}

TEST_CASE("verification catches NCCL, and finds the link that it used", "[faults]") {
  Spec spec{GENERATE(Op::broadcast, Op::scatter, Op::gather, Op::all_gather, Op::all_reduce)};
  spec.in_place = GENERATE(false, true);
  const bool link = GENERATE(false, true);
  Scene scene("k80-x4", link ? "peer-corrupt:0-1@1" : "nccl-corrupt@1");
  scene.options.verify_every = 1;
  CHECK(scene.run(spec) == "p2p");
  CHECK(scene.fallbacks() == (link ? "nccl-corrupt, peer-corrupt 0-1" : "nccl-corrupt"));
}

TEST_CASE("a verified reduction to one rank avoids NCCL, which nothing could check", "[faults]") {
  Spec spec{GENERATE(Op::reduce, Op::reduce_scatter)};
  spec.in_place = GENERATE(false, true);
  Scene scene("gtx1080ti-x2", "peer-corrupt@3");
  scene.options.verify_every = 2;
  CHECK(scene.run(spec) == "p2p");
  CHECK(scene.run(spec) == "nccl");
  CHECK(scene.run(spec) == "staged");
  CHECK(scene.fallbacks() == "peer-corrupt 0-1, nccl-unsafe");
  CHECK(scene.report().verified_operations == 2);
}

TEST_CASE("verifying every Nth call leaves the others unchecked", "[faults]") {
  const int every = GENERATE(0, 3);
  Scene scene("gtx1080ti-x2", "peer-corrupt@2");
  scene.options.transports = without_nccl;
  scene.options.verify_every = every;
  CHECK(scene.run() == "p2p");
  for (int unchecked = 0; unchecked < (every == 0 ? 4 : 2); ++unchecked) {
    const Exercise exercise(scene.rig, {});
    exercise.run(scene.replicator());
    CHECK(exercise.errors() != "");
  }
  CHECK(scene.fallbacks() == "");
  if (every != 0) CHECK(scene.run() == "staged");
  CHECK(scene.report().verified_operations == (every == 0 ? 0 : 2));
}

TEST_CASE("one mismatch has the other links proved again, and keeps NCCL away", "[faults]") {
  Scene scene("k80-x4", "peer-corrupt:0-1@1, peer-corrupt:2-3@1");
  scene.options.transports = {Transport::p2p, Transport::nccl, Transport::staged};
  scene.options.verify_every = 100;
  CHECK(scene.run({Op::scatter}) == "p2p");
  CHECK(scene.fallbacks() == "peer-corrupt 0-1, nccl-unsafe, peer-corrupt 2-3");
  CHECK(scene.run({Op::all_gather}) == "p2p");
}

}  // namespace dp::test
