// The final errors, and what becomes of the streams after one.

#include <algorithm>

#include "dp/detail/driver/driver.hpp"
#include "faults/communicator/fixture.hpp"

namespace dp::test {
namespace {

using namespace std::chrono_literals;

/// The error that every rank's synchronize() and then its check() and its next call throw.
template <class Expected>
Expected final_error(CommunicatorFixture& fixture) {
  const auto first = thrown_by<Expected>([&] { fixture.synchronize(0); });
  for (int rank = 0; rank < fixture.ranks; ++rank) {
    CHECK_THROWS_WITH(fixture.synchronize(rank), first.what());
    CHECK_THROWS_WITH(fixture.handle(rank).check(), first.what());
    CHECK_THROWS_WITH(fixture.handle(rank).barrier(fixture.streams[rank]), first.what());
  }
  CHECK(fixture.log_lines_with(first.what()) == 1);
  return first;
}

/// Rank 1 makes a barrier where the others make a sum.
void queue_mismatch(CommunicatorFixture& fixture) {
  SimulatedCall& sum = fixture.add(fixture.sum_by("packets"));
  fixture.queue(sum, 0);
  fixture.handle(1).barrier(fixture.streams[1]);
  fixture.queue(sum, 2);
}

/// Becomes true once the rank's stream has passed what is queued now.
std::shared_ptr<bool> mark_stream(CommunicatorFixture& fixture, int rank) {
  auto passed = std::make_shared<bool>(false);
  fixture.machine.enqueue(rank, fixture.streams[rank], [passed] { *passed = true; });
  return passed;
}

}  // namespace

TEST_CASE("a mismatch names the rank, and writes no output", "[faults][communicator]") {
  const std::string route = GENERATE("packets", "pieces", "nccl");
  const std::string field = GENERATE("kind", "count", "route", "dtype", "reduction", "root");
  const int odd_rank = static_cast<int>((route.size() + field.size()) % 3);
  CAPTURE(route, field, odd_rank);
  CommunicatorFixture fixture;
  SimulatedCall::Arguments usual = fixture.sum_by(route);
  if (field == "root") usual.kind = SimulatedCall::Kind::reduce;
  SimulatedCall::Arguments odd = usual;
  if (field == "kind") odd.kind = SimulatedCall::Kind::broadcast;
  if (field == "count") --odd.items[0].elements;
  if (field == "route") odd = fixture.sum_by(route == "nccl" ? "packets" : "nccl");
  if (field == "dtype") odd.items[0].dtype = DType::int32;
  if (field == "reduction") odd.reduction = Reduction::mean;
  if (field == "root") odd.root = 2;
  const std::array calls{&fixture.add(usual), &fixture.add(odd)};
  const auto call_of = [&](int rank) { return calls.at(rank == odd_rank ? 1 : 0); };
  for (int rank = 0; rank < fixture.ranks; ++rank) fixture.queue(*call_of(rank), rank);

  const auto error = final_error<Mismatch>(fixture);
  CHECK(error.rank() == odd_rank);
  CHECK_THAT(error.what(), ContainsSubstring(" of " + std::to_string(odd.items[0].elements) + " " +
                                             std::string(to_string(odd.items[0].dtype))));
  for (int rank = 0; rank < fixture.ranks; ++rank) CHECK(call_of(rank)->changes(rank) == "");
  CHECK(fixture.fallbacks() == "");
}

TEST_CASE("an error is whole however soon the host looks", "[faults][communicator]") {
  CommunicatorFixture fixture(GENERATE(range(0, 30)));
  fixture.options.transports = {Transport::staged};
  queue_mismatch(fixture);
  detail::Driver& driver = *fixture.options.backend.driver();
  const auto error = thrown_by<Mismatch>([&] {
    for (int look = 0; look < 10000; ++look) {
      driver.pause(driver.now(), driver.now());
      fixture.handle(0).check();
    }
  });
  CHECK_THAT(error.what(), ContainsSubstring("rank 1 queued barrier, and rank 0 (GPU 0) "
                                             "all_reduce (sum) of 40 float32"));
}

TEST_CASE("two calls of one rank that run at once are a mismatch", "[faults][communicator]") {
  CommunicatorFixture fixture(GENERATE(range(0, 3)));
  const sim::Graph graph = fixture.capture({&fixture.add(fixture.sum_by("pieces"))}, 1);
  graph.launch(fixture.streams[1]);
  graph.launch(fixture.machine.create_stream(1, false));
  fixture.pass(1s);
  const auto error = final_error<Mismatch>(fixture);
  CHECK(error.rank() == 1);
  CHECK_THAT(error.what(), ContainsSubstring("at the same time as another of its calls"));
}

TEST_CASE("a rank that is late is logged once, and one that stays away is named",
          "[faults][communicator]") {
  const std::string route = GENERATE("packets", "pieces", "nccl", "message");
  const bool comes = GENERATE(true, false);
  CAPTURE(route, comes);
  CommunicatorFixture fixture;
  SimulatedCall& call =
      fixture.add(route == "message" ? SimulatedCall::Arguments{SimulatedCall::Kind::send,
                                                                {{DType::int32, 9, 1, 2}}}
                                     : fixture.sum_by(route));
  fixture.queue(call, 0);
  fixture.queue(call, 2);
  fixture.pass(fixture.options.caller_timeout - 1s);
  CHECK(fixture.log_lines_with("for rank 1 (GPU 1) to ") == 1);

  if (comes) {
    fixture.queue(call, 1);
    CHECK(fixture.finish() == "");
    CHECK(fixture.log.size() == 1);
  } else {
    fixture.pass(2s);
    const auto error = final_error<Timeout>(fixture);
    CHECK(error.devices() == std::vector<Device>{1});
    CHECK_THAT(error.what(), ContainsSubstring("for rank 1 (GPU 1) to reach"));
    CHECK(call.changes(2) == "");
  }
  CHECK(fixture.fallbacks() == "");
}

TEST_CASE("after an error each stream is held until its rank knows", "[faults][communicator]") {
  CommunicatorFixture fixture;
  queue_mismatch(fixture);
  const std::array marks{mark_stream(fixture, 0), mark_stream(fixture, 1), mark_stream(fixture, 2)};
  const auto passed = [&] {
    fixture.pass(fixture.options.error_grace / 5);
    return std::array{*marks[0], *marks[1], *marks[2]};
  };
  CHECK(passed() == std::array{false, false, false});
  CHECK_THROWS_AS(fixture.handle(2).check(), Mismatch);
  CHECK_THROWS_AS(fixture.handle(0).synchronize(), Mismatch);
  CHECK(passed() == std::array{true, false, false});
  fixture.handle(1).abort();
  CHECK(passed() == std::array{true, true, false});

  SECTION("the last handle releases the rest") {
    fixture.destroy_handles();
    CHECK(passed() == std::array{true, true, true});
    SimulatedCall& call = fixture.add(fixture.sum_by("nccl"));
    fixture.queue(call);
    for (int rank = 0; rank < fixture.ranks; ++rank) fixture.synchronize(rank);
    CHECK(call.wrong_results() == "");
  }
  SECTION("a stream that is never released traps") {
    fixture.pass(fixture.options.error_grace);
    CHECK(thrown_by<Unrecoverable>([&] { fixture.synchronize(2); }).code() == 719);
    CHECK_FALSE(*marks[2]);
  }
}

TEST_CASE("an abort ends every rank's queued calls", "[faults][communicator]") {
  const std::string route = GENERATE("packets", "pieces", "nccl");
  const bool has_called = GENERATE(true, false);
  CAPTURE(route, has_called);
  CommunicatorFixture fixture;
  SimulatedCall& call = fixture.add(fixture.sum_by(route));
  for (int i = 0; i < 20; ++i) {
    for (const int rank : {0, 1}) fixture.queue(call, rank);
    if (has_called && i < 19) fixture.queue(call, 2);
  }
  const std::shared_ptr<bool> passed = mark_stream(fixture, 0);
  fixture.pass(300us);
  fixture.handle(2).abort("the loss is NaN");
  fixture.pass(1s);
  CHECK_FALSE(*passed);

  const auto error = final_error<Aborted>(fixture);
  CHECK(error.rank() == 2);
  CHECK_THAT(error.what(), ContainsSubstring("the loss is NaN"));
  CHECK(*passed);
  CHECK(fixture.fallbacks() == "");
}

TEST_CASE("bytes that change on their way through the host are an error",
          "[faults][communicator]") {
  const std::string route = GENERATE("packets", "pieces");
  const bool spares_headers = GENERATE(true, false);
  CAPTURE(route, spares_headers);
  CommunicatorFixture fixture;
  fixture.options.transports = {Transport::staged};
  fixture.options.caller_timeout = 2 * fixture.options.transfer_timeout;
  CommunicatorFixture::Arguments sum = fixture.sum_by(route);
  // With fewer packets, the stores might never land in a batch that is large enough for the fault.
  if (route == "packets") sum.items[0].elements = 128;
  fixture.queue(fixture.add(sum));
  const std::shared_ptr<bool> passed = mark_stream(fixture, 0);
  sim::Fault fault = fault_above("host-corrupt:1", spares_headers ? 256 : 0);
  if (spares_headers) fault.corruption = sim::Corruption::one_bit;
  fixture.machine.inject(fault);
  fixture.pass(3 * fixture.options.transfer_timeout);
  REQUIRE(fixture.machine.statistics().damaged_stores > 0);
  CHECK_FALSE(*passed);

  // A rank whose header is lost seems not to have come. With pieces, its own wait ends first.
  const std::vector<Device> named = spares_headers || route == "pieces"
                                        ? final_error<TransferError>(fixture).devices()
                                        : final_error<Timeout>(fixture).devices();
  CHECK(std::count(named.begin(), named.end(), Device(1)) == 1);
}

TEST_CASE("calls over links do not depend on the host's copies", "[faults][communicator]") {
  CommunicatorFixture fixture;
  for (SimulatedCall* call : fixture.add_step()) fixture.queue(*call);
  fixture.machine.inject("host-corrupt");
  CHECK(fixture.finish() == "");
  CHECK(fixture.machine.statistics().damaged_stores > 0);
  CHECK(fixture.report()[Transport::staged].bytes == 0);
}

TEST_CASE("a GPU that fails under queued calls is unrecoverable", "[faults][communicator]") {
  const std::string fault = GENERATE("device-lost:1", "sticky");
  CAPTURE(fault);
  CommunicatorFixture fixture;
  for (SimulatedCall* call : fixture.add_step()) fixture.queue(*call);
  fixture.machine.inject(fault);
  CHECK_THROWS_AS(fixture.synchronize(1), Unrecoverable);
  CHECK_THROWS_AS(fixture.handle(0).check(), Unrecoverable);
}

}  // namespace dp::test
