// The shim in stream mode, in jobs of real processes.

#include <catch2/generators/catch_generators.hpp>
#include <csignal>
#include <cstring>

#include "dp/detail/driver/sharing.hpp"
#include "processes/job.hpp"
#include "shim/world.hpp"

namespace dp::test {
namespace {

/// One of a Job's processes, with the shim in it. Its real NCCL makes ids that the simulator takes,
/// and communicators that do nothing.
class ShimRank final : public ShimProcess {
 public:
  explicit ShimRank(const RankProcess& process) : ShimProcess(process.machine), self(process) {
    use_stream_mode();
    settings.log = process.options.log;
    device = process.device.ordinal();
    current = this;
    real["ncclGetUniqueId"] = reinterpret_cast<void*>(+[](detail::shim::UniqueId* id) {
      detail::Driver& driver = *current->settings.backend.driver();
      const detail::Status status = detail::sharing_of(driver).make_nccl_id(id->bytes);
      // As in NCCL's, its later bytes tell it from any other.
      std::memcpy(&id->bytes[100], CommunicatorId::make().name.data(), 16);
      return status.code;
    });
    real["ncclCommInitRank"] =
        reinterpret_cast<void*>(+[](Comm* made, int, detail::shim::UniqueId, int) {
          *made = reinterpret_cast<Comm>(current);
          return 0;
        });
    real["ncclCommDestroy"] = reinterpret_cast<void*>(+[](Comm) { return 0; });
  }

  /// Rank 0's.
  std::string shared_id() {
    std::vector<detail::shim::UniqueId> ids(self.size + 1);
    if (self.rank == 0) enter([&] { return shim.unique_id(&ids.back()); });
    self.all_gather(&ids.back(), ids.data(), sizeof ids[0]);
    return detail::shim::bytes_of(ids.data());
  }
  Comm join() {
    Comm comm = nullptr;
    require(init(&comm, shared_id(), self.rank, self.size));
    return comm;
  }
  void require(Result result) {
    if (result != 0) throw std::runtime_error(last_error());
  }
  /// Of 1000 times each rank's number in the job. There are enough for several pieces.
  std::int32_t sum(Comm comm) {
    constexpr int count = 3000;
    std::int32_t* const data = numbers_on(self.device, count, 1000 * self.rank);
    require(call(comm, sum_of(data, count)));
    require(finalize(comm));
    self.expect(numbers_at(data, count) ==
                series(count, data[0], shim.member(comm).clique->size()));
    return data[0];
  }

  static inline ShimRank* current = nullptr;
  const RankProcess& self;
};

}  // namespace

TEST_CASE("The shim takes a process per GPU, whatever NCCL can do", "[processes][nccl]") {
  const std::string fault = GENERATE("", "nccl-init", "nccl-missing");
  run_job({3}, [&](const RankProcess& self) {
    if (!fault.empty()) self.machine.inject(fault);
    ShimRank rank(self);
    if (fault == "nccl-missing") rank.real.clear();
    const Comm comm = rank.join();
    self.expect(rank.sum(comm) == 3000);
    const Report report = rank.report(comm);
    self.expect(report[Transport::p2p].bytes > 0);
    self.expect(report.fallback_count == (fault.empty() ? 0 : 1));
    rank.require(rank.destroy(comm));
    self.expect(rank.logged == 0 && self.machine.statistics().device_bytes.live == 0);
  });
}

TEST_CASE("The shim waits for a late rank, also where NCCL cannot look for it",
          "[processes][nccl]") {
  const bool broken = GENERATE(false, true);
  Job job({2}, [&](const RankProcess& self) {
    if (broken) self.machine.inject("nccl-init");
    ShimRank rank(self);
    const std::string id = rank.shared_id();
    Comm comm = nullptr;
    if (self.rank == 1) self.await_release();
    rank.init(&comm, id, self.rank, 2, false);
    if (self.rank == 0) {
      // Until it tries NCCL, the init asks nothing of the machine.
      self.expect(eventually([&] { return self.machine.statistics().driver_calls > 0; }));
      self.say("looking");
    }
    self.expect(rank.sum(comm) == 1000 && rank.report(comm).last_route == "pieces");
  });
  job.await(0, "looking");
  job.release(1);
  job.finish();
}

TEST_CASE("The shim splits a job, also after a revoke", "[processes][nccl]") {
  const bool revoked = GENERATE(false, true);
  run_job({4}, [&](const RankProcess& self) {
    ShimRank rank(self);
    const Comm comm = rank.join();
    if (revoked) rank.require(rank.enter([&] { return rank.shim.revoke(comm); }));
    Comm part = nullptr;
    const int color = self.rank == 0 ? -1 : self.rank % 2;
    rank.require(rank.enter([&] { return rank.shim.split(comm, color, -self.rank, &part); }));
    if (self.rank == 0) return self.expect(part == nullptr);
    self.expect(rank.shim.member(part).rank == (self.rank == 1 ? 1 : 0));
    self.expect(rank.sum(part) == (color == 1 ? 4000 : 2000));
  });
}

TEST_CASE("Two splits in one group keep their order", "[processes][nccl]") {
  run_job({3}, [](const RankProcess& self) {
    ShimRank rank(self);
    const Comm comm = rank.join();
    std::array<Comm, 2> parts{};
    rank.require(rank.group([&] {
      for (const int i : {0, 1})
        rank.enter([&] { return rank.shim.split(comm, self.rank > i ? 1 : 0, 0, &parts[i]); });
    }));
    self.expect(rank.sum(parts[0]) == (self.rank > 0 ? 3000 : 0));
    self.expect(rank.sum(parts[1]) == (self.rank > 1 ? 2000 : 1000));
  });
}

TEST_CASE("An abort from another thread ends a split or a destroy that waits",
          "[processes][nccl]") {
  const bool splits = GENERATE(false, true);
  Job job({2}, [&](const RankProcess& self) {
    ShimRank rank(self);
    const Comm comm = rank.join();
    if (self.rank == 1) return self.await_release();
    if (!splits) rank.call(comm, sum_of(rank.numbers_on(self.device, 1, 0)));
    auto waiting = std::async(std::launch::async, [&] {
      Comm part = nullptr;
      return splits ? rank.enter([&] { return rank.shim.split(comm, 0, 0, &part); })
                    : rank.destroy(comm);
    });
    self.expect(waiting.wait_for(std::chrono::milliseconds(200)) == std::future_status::timeout);
    rank.require(rank.destroy(comm, true));
    self.expect(waiting.wait_for(std::chrono::seconds(20)) == std::future_status::ready);
    self.expect((waiting.get() != 0) == splits);
    self.say("ended");
  });
  job.await(0, "ended");
  job.release(1);
  job.finish();
}

TEST_CASE("Through the shim a death is an error only for calls, and the others shrink",
          "[processes][nccl]") {
  Job job({3}, [](const RankProcess& self) {
    ShimRank rank(self);
    const Comm comm = rank.join();
    self.say("sum " + std::to_string(rank.sum(comm)));
    self.await_release();
    self.expect(rank.shim.async_error(comm) == 0);
    rank.call(comm, sum_of(rank.numbers_on(self.device, 1, 0)));
    self.expect(rank.finalize(comm) == code::remote_error);
    self.expect(rank.shim.async_error(comm) == code::remote_error);
    self.expect(rank.last_error().find("rank 0 (pid") != std::string::npos);
    const int lost = 0;
    Comm rest = nullptr;
    rank.require(rank.enter([&] {
      return rank.shim.shrink(comm, {&lost, 1}, &rest, detail::shim::shrink_abort).value();
    }));
    self.expect(rank.sum(rest) == 3000);
  });
  for (int rank = 0; rank < 3; ++rank) job.await(rank, "sum 3000");
  job.signal(0, SIGKILL);
  job.await_end(0);
  job.release(1);
  job.release(2);
  job.finish();
}

TEST_CASE("The shim takes several GPUs in each process", "[processes][nccl]") {
  run_job({2}, [](const RankProcess& self) {
    ShimRank rank(self);
    const std::string id = rank.shared_id();
    std::array<Comm, 2> comms{};
    std::array<std::int32_t*, 2> data{};
    rank.require(rank.group([&] {
      for (const int i : {0, 1}) {
        ShimRank::device = 2 * self.rank + i;
        data[i] = rank.numbers_on(ShimRank::device, 3000, 1000 * ShimRank::device);
        rank.init(&comms[i], id, ShimRank::device, 4);
      }
    }));
    rank.require(rank.group([&] {
      for (const int i : {0, 1}) rank.call(comms[i], sum_of(data[i], 3000));
    }));
    for (const int i : {0, 1}) {
      rank.require(rank.finalize(comms[i]));
      self.expect(numbers_at(data[i], 3000) == series(3000, 6000, 4));
      const Report report = rank.report(comms[i]);
      self.expect(report.fallback_count == 0 && report[Transport::staged].bytes == 0);
    }
  });
}

TEST_CASE("The shim finds ranks on other machines through NCCL", "[processes][nccl]") {
  JobSetup setup{3};
  setup.machines = "aba";
  run_job(setup, [](const RankProcess& self) {
    ShimRank rank(self);
    const Comm comm = rank.join();
    self.expect(rank.sum(comm) == 3000 && rank.report(comm).last_route == "network");

    std::int32_t* const cell = rank.numbers_on(self.device, 1, 1 + 5 * self.rank);
    constexpr int nccl_mean = 4;
    rank.require(rank.call(comm, {Op::all_reduce, cell, cell, 1, nccl_int32, nccl_mean}));
    rank.require(rank.finalize(comm));
    self.expect(*cell == 6);

    // Graphs and shrinks are left to the real communicator underneath.
    const Stream stream = self.machine.create_stream(self.device);
    self.expect(rank.shim.serves(comm, stream, sum_of(cell)));
    self.machine.set_capturing(self.device, stream, true);
    self.expect(!rank.shim.serves(comm, stream, sum_of(cell)));
    self.machine.set_capturing(self.device, stream, false);
    const int other = (self.rank + 1) % 3;
    self.expect(!rank.shim.shrink(comm, {&other, 1}, nullptr, 0));
    self.expect(rank.shim.member(comm).clique->existing_real_comm(self.rank) != nullptr);
    rank.require(rank.destroy(comm));
  });
}

}  // namespace dp::test
