// A route that gave an error comes back by itself. One that hung or gave wrong bytes does not.

#include "faults/communicator/fixture.hpp"

namespace dp::test {
namespace {

using namespace std::chrono_literals;

void idle_for(FaultFixture& fixture, Duration time) {
  fixture.machine.enqueue(0, nullptr, nullptr, time);
  REQUIRE(fixture.machine.synchronize(0, nullptr));
}

std::string route_of_large_sum(CommunicatorFixture& fixture) {
  fixture.queue(fixture.add(CommunicatorFixture::sum_by("nccl")));
  CHECK(fixture.finish() == "");
  return fixture.report().last_route;
}

/// Fails NCCL with `fault`, and waits until a retry is due, which will meet an error too.
void make_failing_retry_due(CommunicatorFixture& fixture, std::string_view fault) {
  fixture.handle(0);
  fixture.machine.inject(fault);
  route_of_large_sum(fixture);
  fixture.machine.clear_faults();
  fixture.machine.inject("nccl-op");
  fixture.pass(31s);
  fixture.report();
}

}  // namespace

TEST_CASE("a route that gave an error is back after a wait", "[faults][recovery]") {
  const auto [fault, before, meanwhile, fallback] =
      GENERATE(table<std::string, std::string, std::string, std::string>({
          {"nccl-op@1", "nccl", "p2p", "nccl-error"},
          {"nccl-async@1", "nccl", "p2p", "nccl-error"},
          {"nccl-init", "nccl", "p2p", "nccl-init"},
          {"peer-error@1", "p2p", "staged", "peer-error 0-1"},
          {"peer-error", "p2p", "staged", "peer-error 0-1"},
      }));
  CAPTURE(fault);
  FaultFixture fixture("gtx1080ti-x2", fault);
  fixture.options.prove = fault.find('@') == std::string::npos || GENERATE(true, false);
  if (before == "p2p") fixture.options.transports = p2p_and_staged();
  CHECK(fixture.run() == meanwhile);
  fixture.machine.clear_faults();
  idle_for(fixture, 20s);
  CHECK(fixture.run() == meanwhile);
  idle_for(fixture, 11s);
  CHECK(fixture.run() == before);
  CHECK(fixture.fallbacks() == fallback);
  CHECK(fixture.report().recovery_count == 1);
  CHECK_THAT(fixture.log.back(), ContainsSubstring("is back in use"));
  CHECK(Replicator(fixture.rig.devices(), fixture.options).report().fallback_count == 0);
}

TEST_CASE("the wait doubles while the error lasts, and is short again later",
          "[faults][recovery]") {
  FaultFixture fixture("gtx1080ti-x2", "nccl-op@1");
  CHECK(fixture.run() == "p2p");
  for (const Duration wait : {30s, 60s, 120s, 240s}) {
    fixture.fallbacks();
    idle_for(fixture, wait - 1s);
    CHECK(fixture.run() == "p2p");
    CHECK(fixture.fallbacks() == "");
    idle_for(fixture, 1s);
    CHECK(fixture.run() == "p2p");
    CHECK(fixture.fallbacks() == "nccl-error");
  }
  for (const Duration wait : {480s, 30s}) {
    fixture.machine.clear_faults();
    idle_for(fixture, wait);
    CHECK(fixture.run() == "nccl");
    idle_for(fixture, 2h);
    fixture.machine.inject("nccl-op");
    CHECK(fixture.run() == "p2p");
  }
}

TEST_CASE("a route that hung or gave wrong bytes stays out of use", "[faults][recovery]") {
  const std::string fault =
      GENERATE("nccl-hang@1", "nccl-corrupt@1", "peer-corrupt@1", "nccl-init-hang", "peer-hang@1");
  CAPTURE(fault);
  FaultFixture fixture("gtx1080ti-x2", fault);
  const std::string carrier = fixture.run();
  REQUIRE(carrier != "nccl");
  fixture.fallbacks();
  fixture.machine.clear_faults();
  idle_for(fixture, 24h);
  CHECK(fixture.run() == carrier);
  CHECK(fixture.fallbacks() == "");
  CHECK(fixture.report().recovery_count == 0);
}

TEST_CASE("a route that comes back is probed first", "[faults][recovery]") {
  FaultFixture fixture("gtx1080ti-x2", "peer-error@1");
  fixture.options.transports = p2p_and_staged();
  fixture.options.verify_every = 0;
  CHECK(fixture.run() == "staged");
  fixture.machine.clear_faults();
  fixture.machine.inject("peer-corrupt");
  idle_for(fixture, 30s);
  CHECK(fixture.run() == "staged");
  CHECK(fixture.link(0, 1) == LinkState::corrupt);
}

TEST_CASE("a retry that lacks memory is put off, and fails no call", "[faults][recovery]") {
  FaultFixture fixture("gtx1080ti-x2", "nccl-op@1");
  const CheckedOperation checked(fixture.rig, {});
  CHECK(fixture.run(checked) == "p2p");
  fixture.machine.clear_faults();
  fixture.machine.inject("oom");
  idle_for(fixture, 30s);
  CHECK(fixture.run(checked) == "p2p");
  CHECK_THAT(fixture.log.back(), ContainsSubstring("put off"));
  fixture.machine.clear_faults();
  idle_for(fixture, 30s);
  CHECK(fixture.run(checked) == "nccl");
}

TEST_CASE("a Communicator takes NCCL back after an error alone", "[faults][recovery]") {
  const auto [fault, later] = GENERATE(table<std::string, std::string>({
      {"nccl-op", "nccl"},
      {"nccl-async", "nccl"},
      {"nccl-hang", "pieces"},
      {"nccl-corrupt", "pieces"},
  }));
  CAPTURE(fault);
  CommunicatorFixture fixture(GENERATE(range(0, 3)));
  fixture.handle(0);
  fixture.machine.inject(fault);
  route_of_large_sum(fixture);
  CHECK(route_of_large_sum(fixture) == "pieces");
  CHECK(fixture.fallbacks() != "");
  fixture.machine.clear_faults();
  fixture.pass(31s);
  const std::uint64_t before = fixture.report()[Transport::nccl].bytes;
  CHECK(route_of_large_sum(fixture) == later);
  CHECK((fixture.report()[Transport::nccl].bytes > before) == (later == "nccl"));
  CHECK(fixture.fallbacks() == "");
}

TEST_CASE("several ranks in a process take NCCL back three times", "[faults][recovery]") {
  CommunicatorFixture fixture;
  fixture.handle(0);
  for (int errors = 1; errors <= 4; ++errors) {
    fixture.machine.inject("nccl-op");
    route_of_large_sum(fixture);
    fixture.machine.clear_faults();
    fixture.pass(10min);
    fixture.report();
    CHECK(route_of_large_sum(fixture) == (errors <= 3 ? "nccl" : "pieces"));
  }
  CHECK(fixture.fallbacks() == "nccl-error, nccl-error, nccl-error, nccl-error");
}

TEST_CASE("a retry of NCCL that fails beside a long kernel fails no call", "[faults][recovery]") {
  CommunicatorFixture fixture;
  make_failing_retry_due(fixture, "nccl-async");
  fixture.machine.enqueue(0, fixture.machine.create_stream(0, false), nullptr, 1h);
  CHECK(route_of_large_sum(fixture) == "pieces");
  CHECK(fixture.fallbacks() == "nccl-error, nccl-error");
}

TEST_CASE("a Communicator tries NCCL again only between calls", "[faults][recovery]") {
  CommunicatorFixture fixture;
  make_failing_retry_due(fixture, "nccl-op");
  CHECK(route_of_large_sum(fixture) == "pieces");
  CHECK(fixture.fallbacks() == "nccl-error, nccl-error");

  // The wait ends when one rank has made a call, which the others must then make in the same way.
  fixture.machine.clear_faults();
  SimulatedCall& call = fixture.add(CommunicatorFixture::sum_by("nccl"));
  fixture.queue(call, 0);
  fixture.pass(61s);
  fixture.report();
  fixture.queue(call, 1);
  fixture.queue(call, 2);
  CHECK(fixture.finish() == "");
  CHECK(fixture.report().last_route == "pieces");
  CHECK(route_of_large_sum(fixture) == "nccl");
  CHECK(fixture.report().recovery_count == 1);
  CHECK(fixture.fallbacks() == "");
}

}  // namespace dp::test
