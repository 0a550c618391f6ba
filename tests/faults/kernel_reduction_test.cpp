// Blocking reductions that a Communicator's kernels make.

#include <cstdlib>
#include <gsl/util>

#include "dp/operation.hpp"
#include "faults/fixture.hpp"

namespace dp::test {
namespace {

class KernelFixture : public FaultFixture {
 public:
  explicit KernelFixture(std::string_view preset = "k80-x4", DeviceList devices = {})
      : FaultFixture(preset, "", std::move(devices)) {
    options.bucket_bytes = 4 << 20;
    options.staging_bytes = 8 << 20;
  }

  std::string route_of(const Spec& spec) {
    run(spec);
    return report().last_route;
  }
};

/// As packets or as pieces, in place or not.
Spec any_small_reduction() {
  const Op op = GENERATE(Op::reduce, Op::all_reduce, Op::reduce_scatter);
  const std::int64_t count = GENERATE(400, 8000);
  return on_integers(op, count, GENERATE(false, true));
}

}  // namespace

TEST_CASE("kernels take a reduction only where they are faster and allowed", "[faults][kernels]") {
  const Spec small = on_integers(Op::all_reduce, 1000);
  const Spec medium = on_integers(Op::all_reduce, 20000);
  KernelFixture fixture;
  SECTION("further in the place of copies") {
    fixture.options.transports = p2p_and_staged();
    CHECK(fixture.route_of(on_integers(Op::all_reduce, 1 << 18)) == "p2p kernels");
    CHECK_THAT(fixture.route_of(on_integers(Op::all_reduce, (1 << 18) + 1)),
               !ContainsSubstring("kernels"));
  }
  SECTION("up to half their memory in NCCL's place") {
    CHECK(fixture.route_of(medium) == "p2p kernels");
    CHECK(fixture.route_of({Op::all_reduce, {{DType::float32, {(1 << 17) + 1}}}}) == "nccl");
    CHECK(fixture.route_of(on_integers(Op::broadcast, 1000)) == "nccl");
  }
  SECTION("without a link between every two ranks, up to 64 KiB") {
    fixture.options.avoid_links = {{0, 1}};
    CHECK(fixture.route_of(small) == "p2p kernels, staged kernels");
    CHECK_THAT(fixture.route_of(medium), !ContainsSubstring("kernels"));
  }
  SECTION("NCCL keeps its place in an order that was given") {
    fixture.options.transports = {Transport::nccl, Transport::staged};
    CHECK(fixture.route_of(small) == "nccl");
  }
  SECTION("they need the host, and all GPUs at once") {
    GENERATE(true, false) ? void(fixture.options.transports = {Transport::p2p})
                          : void(fixture.options.max_busy_gpus = 3);
    CHECK_THAT(fixture.route_of(small), !ContainsSubstring("kernels"));
  }
  SECTION("they need launches that return at once") {
    ::setenv("CUDA_LAUNCH_BLOCKING", "1", 1);
    const auto unset = gsl::finally([] { ::unsetenv("CUDA_LAUNCH_BLOCKING"); });
    CHECK(fixture.route_of(small) == "nccl");
  }
  SECTION("they do without a word where their memory cannot be had") {
    fixture.replicator();
    fixture.machine.inject(fault_above("no-pinned", 64 << 10));
    CHECK(fixture.route_of(small) == "nccl");
    CHECK(fixture.fallbacks() == "");
  }
}

TEST_CASE("the kernels' memory counts towards the options' limits", "[faults][kernels]") {
  KernelFixture fixture("k80-x4", GENERATE(DeviceList{0, 1}, DeviceList{0, 1, 2, 3}));
  fixture.options.transports = {Transport::staged};
  const std::uint64_t ring = fixture.report().staging_bytes;
  CHECK(fixture.route_of(on_integers(Op::all_reduce, 100)) == "staged kernels");
  const std::uint64_t boxes = fixture.report().staging_bytes - ring;
  CHECK(boxes > 0);
  CHECK(boxes <= fixture.options.staging_bytes / 8);
  fixture.run(on_integers(Op::all_reduce, 2 << 20));
  CHECK(fixture.report().staging_bytes > ring + boxes);
  CHECK(fixture.report().staging_bytes <= fixture.options.staging_bytes);
}

TEST_CASE("kernels go round a link that corrupts or hangs, and it is retired",
          "[faults][kernels]") {
  KernelFixture fixture;
  const Spec spec = any_small_reduction();
  const CheckedOperation checked(fixture.rig, spec);
  const Operation prepared = checked.prepare(fixture.replicator());
  fixture.machine.inject(GENERATE("peer-corrupt:0-1", "peer-hang:0-1"));
  prepared.run();
  CHECK(checked.errors() == "");
  CHECK(fixture.fallbacks() == "peer-corrupt 0-1, nccl-unsafe");

  const auto link_bytes = [&] {
    const auto bytes = fixture.machine.statistics().link_bytes;
    return bytes[0][1] + bytes[1][0];
  };
  const std::uint64_t before = link_bytes();
  checked.refill();
  prepared.run();
  CHECK(checked.errors() == "");
  CHECK(link_bytes() == before);
  CHECK(fixture.report().last_route == "p2p kernels, staged kernels");
}

TEST_CASE("a reduction that was prepared for kernels outlives a reprobe() that fails",
          "[faults][kernels]") {
  for (std::uint64_t call = 1; call < 40; ++call) {
    KernelFixture fixture;
    const CheckedOperation checked(fixture.rig, on_integers(Op::all_reduce, 100));
    const Operation prepared = checked.prepare(fixture.replicator());
    fixture.machine.fail_call(call);
    try {
      fixture.replicator().reprobe();
    } catch (const Error&) {
      CHECK(fixture.machine.failed_call() != "");
    }
    fixture.machine.fail_call(0);
    prepared.run();
    CHECK(checked.errors() == "");
  }
}

TEST_CASE("when kernels fail the inputs survive, and copies take over until reprobe()",
          "[faults][kernels]") {
  KernelFixture fixture;
  fixture.options.transports = {Transport::staged};
  fixture.options.transfer_timeout = std::chrono::milliseconds(100);
  const Spec spec = any_small_reduction();
  const CheckedOperation other(fixture.rig, spec);
  const Operation prepared = other.prepare(fixture.replicator());
  CHECK(fixture.route_of(spec) == "staged kernels");
  // This strikes one batch of stores, and never one of signals alone.
  sim::Fault fault = fault_above("host-corrupt:1", 256);
  fault.corruption = sim::Corruption::junk;
  fault.calls_between = 1'000'000;
  fixture.machine.inject(fault);
  CHECK_THAT(fixture.route_of(spec), !ContainsSubstring("kernels"));
  CHECK(fixture.report().fallback_count == 1);
  CHECK(fixture.report().fallbacks.at(0).cause == Fallback::Cause::retry);
  prepared.run();
  CHECK(other.errors() == "");
  CHECK_THAT(fixture.report().last_route, !ContainsSubstring("kernels"));
  fixture.replicator().reprobe();
  CHECK(fixture.route_of(spec) == "staged kernels");
}

}  // namespace dp::test
