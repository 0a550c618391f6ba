// Host memory lies near its GPUs, and bytes cross between sockets once.

#include "dp/communicator.hpp"
#include "faults/fixture.hpp"

namespace dp::test {
namespace {

/// Two sockets of four GPUs, with no peer access.
sim::Description two_sockets() {
  sim::Description description = sim::uniform(8, {LinkKind::node, 0, false});
  for (int a = 0; a < 4; ++a) {
    for (int b = 4; b < 8; ++b) description.connect(a, b, {LinkKind::sys, 0, false});
  }
  return description;
}

}  // namespace

TEST_CASE("staged bytes cross between sockets once", "[numa]") {
  constexpr std::int64_t count = 80 << 10;
  // An all-reduce has each share cross from four ranks, and then once as a result.
  const auto [op, crossings] =
      GENERATE(table<Op, std::uint64_t>({{Op::broadcast, 1}, {Op::all_reduce, 5}}));
  FaultFixture fixture(two_sockets());
  fixture.options.transports = {Transport::staged};
  fixture.options.bucket_bytes = fixture.options.staging_bytes = 4 << 20;
  fixture.options.prove = false;
  fixture.options.verify_every = 0;
  const CheckedOperation checked(fixture.rig, on_integers(op, count));
  CHECK(fixture.run(checked) == "staged");
  const std::uint64_t crossed = fixture.machine.statistics().remote_host_bytes;
  const std::uint64_t expected = crossings * count * sizeof(std::int32_t);
  CHECK(crossed >= expected);
  // The rest is kernels' tables.
  CHECK(crossed < expected + (64 << 10));
  CHECK(fixture.report().staging_bytes <= fixture.options.staging_bytes);
}

TEST_CASE("GPUs on the second socket use its memory alone", "[numa]") {
  FaultFixture fixture(two_sockets(), "", {4, 5, 7});
  fixture.options.transports = {Transport::staged};
  fixture.options.prove = false;
  fixture.options.verify_every = 0;
  SECTION("in blocking calls") {
    CHECK(fixture.run(on_integers(Op::broadcast, 1 << 16)) == "staged");
  }
  // Its construction clears each rank's inbox by a copy from its outbox.
  SECTION("in a Communicator") { Communicator::all(fixture.rig.devices(), fixture.options); }
  const sim::Statistics statistics = fixture.machine.statistics();
  CHECK(statistics.from_host_bytes > 64 << 10);
  // Only kernels' tables come from pageable memory.
  CHECK(statistics.remote_host_bytes < 1 << 10);
}

}  // namespace dp::test
