// The route on which copy engines move the data through the host.

#include "faults/communicator/fixture.hpp"

namespace dp::test {
namespace {

using detail::CollectiveKind;

/// Only the host joins the ranks, and a call of 40 KB has several channels and chunks.
void use_host_alone(CommunicatorFixture& fixture) {
  fixture.options.transports = {Transport::staged};
  fixture.options.copy_engines = true;
  fixture.options.bucket_bytes = 32 << 10;
  fixture.options.staging_bytes = 1 << 20;
}

SimulatedCall& add_large(CommunicatorFixture& fixture, CollectiveKind kind, bool in_place = false) {
  return fixture.add({kind, {{DType::float32, 10001}}, 1, Reduction::sum, in_place, true});
}

}  // namespace

TEST_CASE("copy engines carry every kind of call between others", "[faults][communicator]") {
  CommunicatorFixture fixture(GENERATE(range(0, 6)));
  use_host_alone(fixture);
  SimulatedCall& small = fixture.add(fixture.sum_by("packets"));
  SimulatedCall& message = fixture.add({CollectiveKind::send, {{DType::int32, 600, 0, 1}}});
  for (const CollectiveKind kind :
       {CollectiveKind::all_reduce, CollectiveKind::broadcast, CollectiveKind::reduce,
        CollectiveKind::scatter, CollectiveKind::gather, CollectiveKind::all_gather,
        CollectiveKind::reduce_scatter}) {
    SimulatedCall& call = add_large(fixture, kind, kind == CollectiveKind::all_reduce);
    fixture.queue(call);
    fixture.queue(call);
    CHECK(fixture.report().last_route == "copies");
    fixture.queue(small);
    fixture.queue(message);
  }
  CHECK(fixture.finish() == "");
  CHECK(fixture.fallbacks() == "");
}

TEST_CASE("pieces stand in for copies that some rank replays", "[faults][communicator]") {
  CommunicatorFixture fixture(GENERATE(range(0, 6)));
  use_host_alone(fixture);
  SimulatedCall& call = add_large(fixture, CollectiveKind::all_reduce, true);
  for (int rank = 0; rank < fixture.ranks; ++rank) {
    const sim::Graph graph = fixture.capture({&call}, rank);
    for (int run = 0; run < 5; ++run)
      run % 2 == 1 && rank < run ? fixture.replay(graph, {&call}, rank) : fixture.queue(call, rank);
  }
  CHECK(fixture.finish() == "");
  CHECK(fixture.fallbacks() == "");
}

TEST_CASE("a wrong copy to the host is an error that names its GPU", "[faults][communicator]") {
  CommunicatorFixture fixture;
  use_host_alone(fixture);
  // The chunks are equally long, so a copy that writes nothing leaves an earlier, intact piece.
  SimulatedCall& call =
      fixture.add({GENERATE(CollectiveKind::all_reduce, CollectiveKind::all_gather),
                   {{DType::float32, 10368}}});
  fixture.handle(0);
  sim::Fault fault = fault_after("copy-corrupt:1", 3);
  fault.corruption = GENERATE(sim::Corruption::junk, sim::Corruption::nothing_written);
  fixture.machine.inject(fault);
  fixture.queue(call);
  const auto error = thrown_by<TransferError>([&] { fixture.synchronize(0); });
  CHECK_THAT(error.what(), ContainsSubstring("host"));
  CHECK(std::count(error.devices().begin(), error.devices().end(), Device(1)) == 1);
}

TEST_CASE("copies write no output in a mismatch", "[faults][communicator]") {
  CommunicatorFixture fixture;
  use_host_alone(fixture);
  SimulatedCall& usual =
      add_large(fixture, GENERATE(CollectiveKind::all_gather, CollectiveKind::broadcast));
  SimulatedCall& odd = add_large(fixture, CollectiveKind::reduce);
  for (const int rank : {0, 1}) fixture.queue(usual, rank);
  fixture.queue(odd, 2);
  for (int rank = 0; rank < fixture.ranks; ++rank)
    CHECK(thrown_by<Mismatch>([&] { fixture.synchronize(rank); }).rank() == 2);
  CHECK(usual.changes(0) + usual.changes(1) + odd.changes(2) == "");
}

TEST_CASE("after CUDA refuses a step, synchronize waits for the rest", "[faults][communicator]") {
  CommunicatorFixture fixture;
  use_host_alone(fixture);
  const SimulatedCall& call = add_large(fixture, CollectiveKind::all_reduce);
  const Communicator& first = fixture.handle(0);
  fixture.machine.fail_call(GENERATE(range(10, 30, 3)));
  CHECK_THROWS_AS(call.queue_call(first, fixture.streams[0]), TransferError);
  CHECK_THROWS_AS(first.synchronize(), TransferError);
  CHECK(fixture.machine.statistics().busy_gpus.live == 0);
}

TEST_CASE("a call with more copies than a stream queues goes as pieces", "[faults][communicator]") {
  CommunicatorFixture fixture;
  fixture.options.transports = {Transport::staged};
  fixture.options.copy_engines = true;
  fixture.queue(fixture.add({CollectiveKind::all_reduce, {{DType::float32, 60000}}}));
  CHECK(fixture.finish() == "");
  CHECK(fixture.report().last_route == "pieces");
}

}  // namespace dp::test
