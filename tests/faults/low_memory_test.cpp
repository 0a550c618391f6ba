#include <catch2/generators/catch_generators_adapters.hpp>

#include "faults/scene.hpp"

namespace dp::test {
namespace {

constexpr std::uint64_t one_mib = 1 << 20;

void use_default_sizes(Options& options) {
  options.bucket_bytes = Options().bucket_bytes;
  options.staging_bytes = Options().staging_bytes;
}

}  // namespace

TEST_CASE("where little memory can be pinned, the staging ring shrinks", "[faults]") {
  sim::Description description = sim::preset("gtx1080ti-x3");
  description.pinned_limit = 200 << 10;
  Scene scene(description);
  use_default_sizes(scene.options);
  scene.options.transports = {Transport::staged};
  CHECK(scene.run(on_integers(GENERATE(from_range(all_ops)), 300000)) == "staged");
  CHECK_THAT(scene.fallbacks(),
             ContainsSubstring("staging-shrunk") && !ContainsSubstring("pageable"));
  CHECK(scene.report().staging_pinned);
}

TEST_CASE("where no memory can be pinned, staging goes pageable until reprobe", "[faults]") {
  Scene scene("gtx1080ti-x3", "no-pinned");
  scene.options.transports = {Transport::staged};
  const Spec spec{GENERATE(from_range(all_ops))};
  CHECK(scene.run(spec) == "staged");
  CHECK(scene.fallbacks() == "staging-pageable");
  CHECK_FALSE(scene.report().staging_pinned);

  scene.machine.clear_faults();
  scene.replicator().reprobe();
  CHECK(scene.run(spec) == "staged");
  CHECK(scene.report().staging_pinned);
}

TEST_CASE("pageable staging does not block behind a peer copy that hangs", "[faults]") {
  // A copy that blocks without a deadline is a violation.
  Scene scene("rtx2080ti-x4", "no-pinned, peer-hang@1");
  scene.options.transports = without_nccl;
  const Exercise exercise(scene.rig, on_integers(GENERATE(Op::broadcast, Op::reduce), 100000));
  const auto error = thrown_by<Unrecoverable>([&] { exercise.run(scene.replicator()); });
  CHECK_THAT(error.what(), ContainsSubstring("DP_AVOID_LINKS"));
}

TEST_CASE("an in-place all_reduce needs less free memory than its tensor", "[faults]") {
  const Transport transport = GENERATE(from_range(all_transports));
  Scene scene(sim::preset("gtx1080ti-x2").set_memory(9 * one_mib));
  use_default_sizes(scene.options);
  scene.options.transports = {transport};
  const Exercise exercise(scene.rig, on_integers(Op::all_reduce, one_mib, true));
  scene.replicator();
  for (const Device gpu : scene.rig.devices()) scene.machine.allocate(gpu, 4 * one_mib);
  CHECK(scene.run(exercise) == to_string(transport));
  CHECK(scene.fallbacks() == "scratch-shrunk");
}

TEST_CASE("running out of device memory leaks nothing and leaves dp usable", "[faults]") {
  const Transport transport = GENERATE(from_range(all_transports));
  Scene scene("k80-x4");
  scene.options.transports = {transport};
  const Exercise exercise(scene.rig, on_integers(Op::all_reduce, 5000, true));
  const Buffer source = scene.rig.buffer(0, DType::int32, {100});
  Replicator& replicator = scene.replicator();
  const std::uint64_t held = scene.machine.statistics().device_bytes.live;
  scene.machine.inject("oom:2");

  const auto error = thrown_by<OutOfMemory>([&] { exercise.run(replicator); });
  CHECK(error.devices() == std::vector<Device>{2});
  CHECK(exercise.changes() == "");
  CHECK_THROWS_AS(exercise.prepare(replicator), OutOfMemory);
  CHECK_THROWS_AS(replicator.broadcast(source), OutOfMemory);
  CHECK_THROWS_AS(replicator.reprobe(), OutOfMemory);
  CHECK_THROWS_AS(Replicator(scene.rig.devices(), scene.options), OutOfMemory);
  CHECK(scene.machine.statistics().device_bytes.live == held);

  scene.machine.clear_faults();
  CHECK(scene.run(exercise) == to_string(transport));
  CHECK(scene.fallbacks() == "");
}

TEST_CASE("memory stays within its bounds through two fallbacks", "[faults]") {
  Scene scene(GENERATE(take(is_quick() ? 1 : 2, values({"k80-x4", "k80-x16"}))),
              "nccl-op@2, peer-error@3");
  scene.options.bucket_bytes = 16 << 10;
  scene.options.staging_bytes = 64 << 10;
  scene.options.verify_every = 1;
  Spec spec{GENERATE(from_range(all_ops)), {{DType::float16, {150, 300}}}};
  spec.in_place = true;
  spec.from.layout = spec.to.layout = Layout::padded;
  const Exercise exercise(scene.rig, spec);
  for (int i = 0; i < 3; ++i) {
    exercise.refill();
    scene.run(exercise);
    CHECK(scene.report().scratch_bytes <= 8 * scene.options.bucket_bytes);
  }
  CHECK_THAT(scene.report().last_route, ContainsSubstring("staged"));
  CHECK(scene.machine.statistics().pinned_bytes.peak <= scene.options.staging_bytes);
}

}  // namespace dp::test
