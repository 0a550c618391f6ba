// Work that is already queued falls back by itself.

#include <mutex>
#include <thread>

#include "faults/communicator/fixture.hpp"

namespace dp::test {
namespace {

using sim::Corruption;

/// A fault, and the fallbacks that it causes.
struct Outage {
  std::string fault;
  std::string fallbacks;
  Corruption corruption = Corruption::junk;
};

std::vector<Outage> nccl_outages() {
  return {{"nccl-op", "nccl-error"},
          {"nccl-async", "nccl-error"},
          {"nccl-hang", "nccl-timeout"},
          {"nccl-corrupt", "nccl-corrupt"},
          {"nccl-wrong-sum", "nccl-corrupt"}};
}

std::vector<Outage> link_outages() {
  const std::string fallbacks = "peer-corrupt 0-1, nccl-unsafe";
  return {{"peer-corrupt:0-1", fallbacks},
          {"peer-corrupt:0-1", fallbacks, Corruption::one_bit},
          {"peer-corrupt:0-1", fallbacks, Corruption::nothing_written},
          {"peer-hang:0-1", fallbacks}};
}

sim::Fault fault_of(const Outage& outage, std::uint64_t spared_calls) {
  sim::Fault fault = fault_after(outage.fault, spared_calls);
  fault.corruption = outage.corruption;
  return fault;
}

void queue_steps(CommunicatorFixture& fixture, int count) {
  const std::vector<SimulatedCall*> step = fixture.add_step();
  for (int i = 0; i < count; ++i) {
    for (SimulatedCall* call : step) fixture.queue(*call);
  }
}

std::uint64_t stores_between_0_and_1(const sim::Machine& machine) {
  const sim::Statistics statistics = machine.statistics();
  return statistics.link_bytes[0][1] + statistics.link_bytes[1][0];
}

}  // namespace

TEST_CASE("a healthy machine causes no fallback in any order of stores", "[faults][communicator]") {
  CommunicatorFixture fixture(GENERATE(range(0, 20)));
  queue_steps(fixture, 2);
  CHECK(fixture.finish() == "");
  CHECK(fixture.fallbacks() == "");
  CHECK(fixture.report()[Transport::nccl].bytes > 0);
  CHECK(fixture.report()[Transport::p2p].bytes > 0);
  CHECK(fixture.report()[Transport::staged].bytes == 0);
}

TEST_CASE("50 queued calls survive NCCL's failure", "[faults][communicator]") {
  const Outage outage = GENERATE(from_range(nccl_outages()));
  CAPTURE(outage.fault);
  CommunicatorFixture fixture;
  fixture.handle(0);
  fixture.machine.inject(fault_of(outage, 4));
  queue_steps(fixture, 10);
  CHECK(fixture.finish() == "");
  CHECK(fixture.fallbacks() == outage.fallbacks);
  CHECK(fixture.log_lines_with("going on without NCCL") == 1);
  // An abort's frees could keep one rank from the call that another's kernel waits for.
  CHECK(fixture.machine.statistics().communicators.live == fixture.ranks);
  CHECK(fixture.report().operations == 50);

  // NCCL may have hung on a link, so that leaves only the host.
  CHECK((fixture.report()[Transport::staged].bytes > 0) == (outage.fault == "nccl-hang"));
  fixture.queue(fixture.add(fixture.sum_by("nccl")));
  CHECK(fixture.report().last_route == "pieces");
  CHECK(fixture.finish() == "");
}

TEST_CASE("50 queued calls survive a link's failure", "[faults][communicator]") {
  const Outage outage = GENERATE(from_range(link_outages()));
  // Sparing the signals leaves the damage for a checksum to find.
  const std::uint64_t spared_bytes = GENERATE(0, 96);
  CAPTURE(outage.fault, outage.corruption, spared_bytes);
  CommunicatorFixture fixture;
  queue_steps(fixture, 10);
  sim::Fault fault = fault_of(outage, 20);
  fault.above_bytes = spared_bytes;
  fixture.machine.inject(fault);
  CHECK(fixture.finish() == "");
  CHECK(fixture.fallbacks() == outage.fallbacks);
  CHECK(fixture.report()[Transport::staged].bytes > 0);

  const std::uint64_t on_link = stores_between_0_and_1(fixture.machine);
  const std::uint64_t on_others = fixture.report()[Transport::p2p].bytes;
  fixture.queue(fixture.add(fixture.sum_by("pieces")));
  CHECK(fixture.finish() == "");
  CHECK(stores_between_0_and_1(fixture.machine) == on_link);
  CHECK(fixture.report()[Transport::p2p].bytes > on_others);
}

TEST_CASE("a refused piece comes again in any order of stores", "[faults][communicator]") {
  CommunicatorFixture fixture(GENERATE(range(0, 30)));
  fixture.queue(fixture.add(fixture.sum_by("pieces")));
  fixture.machine.inject(fault_above("peer-corrupt:0-1", 96));
  CHECK(fixture.finish() == "");
  CHECK(fixture.fallbacks() == "peer-corrupt 0-1, nccl-unsafe");
}

TEST_CASE("no rank commits NCCL's result if it is wrong on one", "[faults][communicator]") {
  CommunicatorFixture fixture(GENERATE(range(0, 5)));
  fixture.handle(0);
  fixture.machine.inject("nccl-corrupt:2");
  fixture.queue(fixture.add({SimulatedCall::Kind::broadcast, {{DType::uint8, 4000}}}));
  CHECK(fixture.finish() == "");
  CHECK(fixture.fallbacks() == "nccl-corrupt");
  CHECK(fixture.report()[Transport::nccl].bytes == 0);
}

TEST_CASE("a wrong sum takes NCCL out of use in every kind of reduction",
          "[faults][communicator]") {
  using Kind = SimulatedCall::Kind;
  const Kind kind = GENERATE(Kind::all_reduce, Kind::reduce, Kind::reduce_scatter);
  const bool in_place = GENERATE(true, false);
  CommunicatorFixture fixture;
  fixture.handle(0);
  fixture.machine.inject("nccl-wrong-sum");
  const std::int64_t elements = kind == Kind::reduce_scatter ? 300 : 1000;
  SimulatedCall& call =
      fixture.add({kind, {{DType::float32, elements}}, 0, Reduction::sum, in_place});
  INFO(call.text());
  fixture.queue(call);
  CHECK(fixture.finish() == "");
  CHECK(fixture.fallbacks() == "nccl-corrupt");
}

TEST_CASE("a graph survives a failure with no new capture", "[faults][communicator]") {
  const Outage outage = GENERATE(from_range(link_outages()), from_range(nccl_outages()));
  CAPTURE(outage.fault, outage.corruption);
  CommunicatorFixture fixture;
  const std::vector<SimulatedCall*> step = fixture.add_step();
  std::vector<sim::Graph> graphs;
  for (int rank = 0; rank < fixture.ranks; ++rank) graphs.push_back(fixture.capture(step, rank));
  const auto replay = [&](int count) {
    for (int i = 0; i < count * fixture.ranks; ++i)
      fixture.replay(graphs[i % fixture.ranks], step, i % fixture.ranks);
    CHECK(fixture.finish() == "");
  };
  replay(1);
  CHECK(fixture.report()[Transport::staged].bytes == 0);

  // A graph never uses NCCL, so only a link's failure concerns it.
  const bool of_link = mentions(outage.fault, "peer");
  fixture.machine.inject(fault_of(outage, of_link ? 20 : 0));
  replay(of_link ? 10 : 1);
  CHECK(fixture.fallbacks() == (of_link ? outage.fallbacks : ""));
  CHECK((fixture.report()[Transport::staged].bytes > 0) == of_link);
  CHECK(fixture.report()[Transport::nccl].bytes == 0);

  const std::uint64_t on_link = stores_between_0_and_1(fixture.machine);
  replay(1);
  CHECK((stores_between_0_and_1(fixture.machine) == on_link) == of_link);
}

TEST_CASE("some ranks may replay the calls that others make directly", "[faults][communicator]") {
  const std::string route = GENERATE("packets", "pieces", "nccl");
  const int replaying = GENERATE(1, 2);
  CAPTURE(route, replaying);
  CommunicatorFixture fixture;
  SimulatedCall& call = fixture.add(fixture.sum_by(route));
  for (int rank = 0; rank < fixture.ranks; ++rank) {
    const sim::Graph graph = fixture.capture({&call}, rank);
    for (int i = 0; i < 5; ++i)
      rank < replaying ? fixture.replay(graph, {&call}, rank) : fixture.queue(call, rank);
  }
  CHECK(fixture.finish() == "");
  CHECK(fixture.fallbacks() == (route == "nccl" ? "nccl-unsafe" : ""));
  CHECK(fixture.replicator().report()[Transport::nccl].available);
}

TEST_CASE("ranks with a thread each survive a failure", "[faults][communicator][threads]") {
  const Outage outage = GENERATE(from_range(nccl_outages()), link_outages().front());
  CAPTURE(outage.fault);
  CommunicatorFixture fixture;
  fixture.handle(0);
  fixture.machine.inject(fault_of(outage, 2));
  const std::vector<SimulatedCall*> step = fixture.add_step();
  std::mutex runs;
  std::array<std::string, CommunicatorFixture::ranks> errors;
  const auto drive = [&](int rank) {
    const Stream stream = fixture.streams[rank];
    for (std::size_t i = 0; i < 4 * step.size(); ++i) {
      SimulatedCall& call = *step[i % step.size()];
      std::unique_lock lock(runs);
      call.queue_inputs(rank, stream);
      lock.unlock();
      call.queue_call(fixture.handle(rank), stream);
      lock.lock();
      call.queue_saving(rank, stream);
    }
    fixture.synchronize(rank);
  };
  std::vector<std::thread> threads;
  for (int rank = 0; rank < fixture.ranks; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        drive(rank);
      } catch (const Error& error) {
        errors.at(rank) = error.what();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const std::string& error : errors) REQUIRE(error == "");
  CHECK(fixture.wrong_results() == "");
  CHECK(!fixture.report()[Transport::nccl].available);
}

TEST_CASE("what a Communicator catches is out of use for Replicators", "[faults][communicator]") {
  const auto [fault, route, fallbacks] = GENERATE(table<std::string, std::string, std::string>({
      {"peer-corrupt:0-1", "pieces", "peer-corrupt 0-1, nccl-unsafe"},
      {"nccl-corrupt", "nccl", "nccl-corrupt"},
  }));
  const bool exists = GENERATE(true, false);
  CAPTURE(fault, exists);
  CommunicatorFixture fixture;
  if (exists) fixture.replicator();
  fixture.handle(0);
  fixture.machine.inject(fault);
  fixture.queue(fixture.add(fixture.sum_by(route)));
  REQUIRE(fixture.finish() == "");
  fixture.machine.clear_faults();

  CHECK(fixture.run() == "p2p");
  CHECK(fixture.FaultFixture::fallbacks() == fallbacks);
}

TEST_CASE("what a Replicator catches is out of use for calls and graphs",
          "[faults][communicator]") {
  const auto [fault, fallbacks] = GENERATE(table<std::string, std::string>({
      {"peer-corrupt:0-1", "nccl-corrupt, peer-corrupt 0-1"},
      {"nccl-corrupt", "nccl-corrupt"},
  }));
  CAPTURE(fault);
  CommunicatorFixture fixture;
  fixture.run();
  SimulatedCall& call = fixture.add(fixture.sum_by("nccl"));
  std::vector<sim::Graph> graphs;
  for (int rank = 0; rank < fixture.ranks; ++rank) graphs.push_back(fixture.capture({&call}, rank));
  fixture.machine.inject(fault);
  fixture.run();
  fixture.machine.clear_faults();
  CHECK(fixture.fallbacks() == fallbacks);

  const std::uint64_t on_link = stores_between_0_and_1(fixture.machine);
  for (int rank = 0; rank < fixture.ranks; ++rank) fixture.replay(graphs[rank], {&call}, rank);
  fixture.queue(call);
  CHECK(fixture.finish() == "");
  CHECK(fixture.fallbacks() == "");
  CHECK(fixture.report()[Transport::nccl].bytes == 0);
  CHECK((stores_between_0_and_1(fixture.machine) == on_link) == mentions(fault, "peer"));
}

TEST_CASE("repeatable sums have the same bits whatever fails", "[faults][communicator]") {
  const Outage outage = GENERATE(Outage{"peer-slow", ""}, from_range(link_outages()),
                                 Outage{"nccl-hang", "nccl-timeout"});
  CAPTURE(outage.fault, outage.corruption);
  CommunicatorFixture fixture;
  fixture.options.repeatable = true;
  fixture.handle(0);
  fixture.machine.inject(fault_of(outage, mentions(outage.fault, "peer") ? 10 : 0));
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    for (const std::int64_t elements : {40, 500, 2000}) {
      SimulatedCall::Arguments sum{SimulatedCall::Kind::all_reduce, {{dtype, elements}}};
      sum.rounds = true;
      fixture.queue(fixture.add(sum));
      CHECK(fixture.report().last_route != "nccl");
    }
    fixture.queue(fixture.add({SimulatedCall::Kind::broadcast, {{DType::uint8, 4000}}}));
  }
  CHECK(fixture.finish() == "");
  CHECK(fixture.fallbacks() == outage.fallbacks);
}

}  // namespace dp::test
