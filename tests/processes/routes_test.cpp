// A Communicator's calls, routes and fallbacks, with a real process for each simulated GPU.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "dp/detail/links/link_table.hpp"
#include "processes/job.hpp"

namespace dp::test {
namespace {

using Cause = Fallback::Cause;

void make_every_call_at_every_size(const RankProcess& self, const Communicator& comm) {
  for (const std::size_t count : {few_floats, some_floats, many_floats})
    self.make_every_call(comm, count);
}

TEST_CASE("Processes make every call with default options", "[processes]") {
  run_job({}, [](const RankProcess& self) {
    const Communicator comm = self.join();
    self.expect(comm.rank() == self.rank && comm.size() == 4 && comm.device() == self.device);
    self.make_every_call(comm, 5000);
    const Report report = comm.report();
    self.expect(report.fallback_count == 0 && report.operations == 10);
    self.expect(report.ranks == std::vector<Device>{0, 1, 2, 3} && report.links.size() == 6);
    self.expect(report[Transport::nccl].available && report[Transport::nccl].bytes == 0);
    self.expect(report[Transport::p2p].bytes > 0 && report[Transport::staged].bytes == 0);
  });
}

TEST_CASE("Processes take every route, whatever GPUs each can see", "[processes]") {
  JobSetup setup;
  setup.masked = GENERATE(false, true);
  run_job(setup, [](RankProcess& self) {
    use_small_buffers(self.options);
    const Communicator comm = self.join();
    for (const auto& [count, route] :
         {std::pair(few_floats, "packets"), {some_floats, "pieces"}, {many_floats, "nccl"}}) {
      self.make_every_call(comm, count);
      const auto is_right = self.queue_sum(comm, count);
      comm.synchronize();
      self.expect(is_right() && comm.report().last_route == route);
    }
    const Report report = comm.report();
    self.expect(report.fallback_count == 0 && report.ranks == std::vector<Device>{0, 1, 2, 3});
    self.expect(report[Transport::nccl].bytes > 0 && report[Transport::staged].bytes == 0);
    self.expect(to_string(report.link(0, 1).value().link) == "PIX");
    self.expect(to_string(report.link(1, 2).value().link) == "PHB");
  });
}

TEST_CASE("Processes get the same figures, and make the same choice", "[processes]") {
  JobSetup setup{2, sim::preset("gtx1080ti-x2")};
  setup.machine.schedule = sim::Schedule::timed;
  const bool one_declines = GENERATE(false, true);
  run_job(setup, [one_declines](RankProcess& self) {
    self.options.bucket_bytes = 1 << 20;
    // These clocks keep to real time, of which a loaded machine may need much.
    self.options.measure_budget = std::chrono::minutes(one_declines && self.rank == 1 ? 0 : 10);
    const Communicator comm = self.join();
    const Report report = comm.report();
    // Beyond the first choice of links and five kinds at two sizes, the rows depend on the times.
    int fixed_rows = 0;
    for (const RouteMeasurement& row : report.measurements) {
      const std::string& first = row.times.at(0).route;
      if (!row.root &&
          (first == "pieces" || (first == "pieces over links" && row.bytes == 1 << 20)))
        ++fixed_rows;
    }
    self.expect(one_declines ? report.measurements.empty() : fixed_rows == 11);
    self.expect(report.operations == 0 && report[Transport::p2p].bytes == 0);
    std::string figures = report.links.at(0).bypassed ? "bypassed" : "";
    for (const RouteMeasurement& row : report.measurements)
      figures += row.chosen + std::to_string(row.times.at(0).seconds);
    const std::size_t own = std::hash<std::string>()(figures);
    std::array<std::size_t, 2> all{};
    self.all_gather(&own, all.data(), sizeof own);
    self.expect(all[0] == all[1]);

    const auto is_right = self.queue_sum(comm, 1 << 18);
    comm.synchronize();
    self.expect(is_right() && comm.report().fallback_count == 0);
  });
}

TEST_CASE("Processes take NCCL back together after an error", "[processes]") {
  const bool lasts = GENERATE(false, true);
  run_job({3}, [lasts](RankProcess& self) {
    use_small_buffers(self.options);
    const Communicator comm = self.join();
    const auto sum_until = [&](auto done) {
      // The ranks agree on both counts, and so make the same calls.
      for (int calls = 0; !done(comm.report()); ++calls) {
        self.expect(calls < 300);
        const auto is_right = self.queue_sum(comm, 4200);
        comm.synchronize();
        self.expect(is_right());
      }
    };
    if (self.rank == 1) self.machine.inject("nccl-op");
    sum_until([](const Report& report) { return report.fallback_count == 1; });
    if (!lasts) self.machine.clear_faults();
    // These clocks keep to real time, so the test ends the wait.
    detail::LinkTable::of(*self.options.backend.driver()).change_verdicts([](auto& verdicts) {
      verdicts.nccl.value().expires = Duration::zero();
    });
    sum_until(
        [](const Report& report) { return report.fallback_count + report.recovery_count == 2; });
    const std::uint64_t before = comm.report()[Transport::nccl].bytes;
    const auto is_right = self.queue_sum(comm, 4200);
    comm.synchronize();
    const Report report = comm.report();
    self.expect(is_right() && report.recovery_count == (lasts ? 0 : 1));
    self.expect((report[Transport::nccl].bytes > before) == !lasts);
  });
}

TEST_CASE("One process is a Communicator too, and several can share a GPU", "[processes]") {
  JobSetup setup{GENERATE(1, 3), sim::preset("k80-x1")};
  run_job(setup, [](RankProcess& self) {
    use_small_buffers(self.options);
    const Communicator comm = self.join();
    make_every_call_at_every_size(self, comm);
    self.expect(comm.report().fallback_count == 0 && comm.report()[Transport::staged].bytes == 0);
  });
}

TEST_CASE("Processes keep within the peer cap, and use the host beyond it", "[processes]") {
  run_job({10, sim::preset("pcie-x10")}, [](RankProcess& self) {
    use_small_buffers(self.options);
    const Communicator comm = self.join();
    self.make_every_call(comm, few_floats);
    const Report report = comm.report();
    self.expect(report[Transport::p2p].bytes > 0 && report[Transport::staged].bytes > 0);
    const std::uint64_t peers = self.machine.statistics().peers[self.rank].peak;
    self.expect(report.fallback_count == 0 && peers > 0 && peers <= 8);
  });
}

TEST_CASE("A fault that one process meets at the start is every process's fallback",
          "[processes]") {
  const auto fault =
      GENERATE(table<const char*, Cause>({{"nccl-missing", Cause::nccl_missing},
                                          {"small-shm", Cause::nccl_init},
                                          {"nccl-init-hang", Cause::nccl_init},
                                          {"nccl-op", Cause::nccl_error},
                                          {"nccl-corrupt", Cause::nccl_corrupt},
                                          {"peer-711", Cause::peer_refused},
                                          {"peer-corrupt:2-3", Cause::peer_corrupt}}));
  INFO(std::get<0>(fault));
  run_job({}, [&](RankProcess& self) {
    const auto [name, cause] = fault;
    use_small_buffers(self.options);
    if (std::string(name) == "nccl-init-hang") self.options.nccl_timeout = std::chrono::seconds(1);
    if (self.rank == 2) self.machine.inject(name);
    const Communicator comm = self.join();
    self.expect(self.fell_back(comm, cause));
    self.make_every_call(comm, many_floats);
    const Report report = comm.report();
    self.expect((report[Transport::nccl].bytes > 0) == (cause == Cause::peer_refused));
    self.expect((report[Transport::staged].bytes > 0) ==
                (cause == Cause::peer_refused || cause == Cause::peer_corrupt));
  });
}

TEST_CASE("A fault with calls queued ends in right values on every process", "[processes]") {
  const auto fault =
      GENERATE(table<const char*, Cause>({{"nccl-op@5", Cause::nccl_error},
                                          {"nccl-async@5", Cause::nccl_error},
                                          {"nccl-hang@5", Cause::nccl_timeout},
                                          {"nccl-corrupt@5", Cause::nccl_corrupt},
                                          {"peer-corrupt:1-2@5", Cause::peer_corrupt},
                                          {"peer-hang:1-2@5", Cause::peer_corrupt}}));
  INFO(std::get<0>(fault));
  run_job({}, [&](RankProcess& self) {
    const auto [name, cause] = fault;
    use_small_buffers(self.options);
    if (cause == Cause::nccl_timeout) self.options.transfer_timeout = std::chrono::seconds(3);
    if (self.rank == 1) self.machine.inject(name);
    const Communicator comm = self.join();
    std::vector<std::function<bool()>> results;
    for (int step = 0; step < 12; ++step)
      results.push_back(self.queue_sum(comm, step % 2 == 0 ? many_floats : some_floats, step));
    self.make_every_call(comm, many_floats);
    for (const auto& is_right : results) self.expect(is_right());
    // Every process has looked at its kernels' reports by the time that all are in the split.
    const Communicator later = comm.split(0).value();
    self.expect(self.fell_back(comm, cause) && !comm.report()[Transport::nccl].available);
    self.expect(self.fell_back(later, cause) && !later.report()[Transport::nccl].available);
  });
}

TEST_CASE("A graph that processes replay follows a fallback", "[processes]") {
  run_job({}, [](RankProcess& self) {
    use_small_buffers(self.options);
    const Communicator comm = self.join();
    const Stream stream = self.machine.create_stream(self.device);
    const TensorView tensor = self.floats(some_floats, [](std::size_t) { return 1.0F; });
    self.machine.begin_capture(self.device, stream);
    comm.all_reduce(tensor, stream);
    const sim::Graph graph = self.machine.end_capture(self.device, stream);
    for (int replay = 0; replay < 8; ++replay) {
      if (replay == 4) self.machine.inject("peer-corrupt:0-3");
      graph.launch(stream);
      comm.synchronize(stream);
    }
    self.expect(self.holds(tensor, [](std::size_t) { return 65536.0F; }));
    self.expect(comm.report().operations == 8 && comm.report()[Transport::staged].bytes > 0);
  });
}

TEST_CASE("Processes split by color and key", "[processes]") {
  run_job({}, [](RankProcess& self) {
    use_small_buffers(self.options);
    const Communicator comm = self.join();
    const auto half = comm.split(self.rank == 1 ? -1 : 7, -self.rank);
    self.expect(half.has_value() == (self.rank != 1));
    if (half) {
      self.expect(half->report().ranks == std::vector<Device>{3, 2, 0});
      self.expect(half->rank() == (self.rank == 0 ? 2 : 3 - self.rank));
      self.make_every_call(*half, many_floats);
    }
    self.make_every_call(comm, few_floats);
    self.expect_error<InvalidArgument>("a process each", [&] { Communicator::split({comm}, {0}); });
  });
}

TEST_CASE("Calls that do not match name the rank in every process", "[processes]") {
  run_job({}, [](RankProcess& self) {
    use_small_buffers(self.options);
    const Communicator comm = self.join();
    self.queue_sum(comm, self.rank == 2 ? 9 : 8);
    const auto error = self.expect_error<Mismatch>("of 9 float32", [&] { comm.synchronize(); });
    self.expect(error.rank() == 2);
  });
}

}  // namespace
}  // namespace dp::test
