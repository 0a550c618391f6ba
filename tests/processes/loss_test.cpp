// Processes that die, stop or leave, and the others' way on.

#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "processes/job.hpp"
#include "support/cases.hpp"

namespace dp::test {
namespace {

std::string rank_and_pid(const Job& job, int rank) {
  return "rank " + std::to_string(rank) + " (pid " + std::to_string(job.pid(rank)) + ")";
}

/// Whether a process has dp's shared memory mapped or open.
bool has_shared_memory(pid_t pid) {
  const std::string process = "/proc/" + std::to_string(pid);
  std::ifstream maps(process + "/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/memfd:dp ") != std::string::npos) return true;
  }
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(process + "/fd")) {
    if (std::filesystem::read_symlink(entry, error).string().find("/memfd:dp ") == 0) return true;
  }
  return false;
}

/// Sums until a rank is lost, shrinks, and checks what it is told about the calls before.
Communicator sum_until_loss_and_shrink(const RankProcess& self, const Communicator& comm) {
  std::vector<std::function<bool()>> results;
  const auto lost = self.expect_error<RankLost>("has died", [&] {
    for (int step = 0;; ++step) {
      const std::array counts{few_floats, some_floats, many_floats};
      results.push_back(self.queue_sum(comm, counts.at(step % 3), step));
      if (step % 4 == 3) comm.synchronize();
      if (step == 3) self.say("running " + std::to_string(comm.size()));
    }
  });
  self.say("lost pid " + std::to_string(lost.pid()));
  const auto [next, survivors, completed] = comm.shrink();
  self.expect(survivors.at(next.rank()) == comm.rank() && completed <= results.size());
  self.expect(std::count(survivors.begin(), survivors.end(), lost.rank()) == 0);
  for (std::size_t call = 0; call < completed; ++call) self.expect(results.at(call)());
  // All survivors were told the same number.
  const TensorView told = self.floats(1, [n = completed](std::size_t) { return float(n); });
  next.all_reduce(told, Reduction::max);
  next.synchronize();
  self.expect(self.holds(told, [n = completed](std::size_t) { return float(n); }));
  return next;
}

TEST_CASE("The others shrink and go on when a process is killed at any moment", "[processes]") {
  const auto seed = GENERATE(range(std::uint64_t{0}, 3 * seed_count()));
  std::mt19937_64 random(seed);
  const auto victim = static_cast<int>(seed % 4);
  JobSetup setup;
  setup.machine.seed = 4 * seed;
  const bool by_copies = GENERATE(false, true);
  Job job(setup, [by_copies](RankProcess& self) {
    use_small_buffers(self.options);
    if (by_copies) self.options.transports = {Transport::staged};
    self.options.copy_engines = by_copies;
    const Communicator next = sum_until_loss_and_shrink(self, self.join());
    self.make_every_call(next, many_floats);
    const auto is_right = self.queue_sum(next, many_floats, 0);
    next.synchronize();
    self.expect(is_right() && next.report().last_route == (by_copies ? "copies" : "nccl"));
    // Neither NCCL nor a link is blamed for the death.
    self.expect(next.size() == 3 && next.report().fallback_count == 0);
    self.expect(next.report()[Transport::nccl].bytes > 0 || by_copies);
  });
  for (int rank = 0; rank < 4; ++rank) job.await(rank, "running");
  std::this_thread::sleep_for(std::chrono::microseconds(random() % 50000));
  job.signal(victim, SIGKILL);
  job.finish();
  for (int rank = 0; rank < 4; ++rank) {
    if (rank == victim) continue;
    job.await(rank, "log: dp::Communicator: " + rank_and_pid(job, victim) + " has died");
    job.await(rank, "lost pid " + std::to_string(job.pid(victim)));
  }
}

TEST_CASE("A second process may die while the others shrink", "[processes]") {
  const auto seed = GENERATE(range(std::uint64_t{0}, 3 * seed_count()));
  Job job({}, [](RankProcess& self) {
    use_small_buffers(self.options);
    Communicator comm = self.join();
    while (comm.size() > 2) {
      self.expect_error<RankLost>("has died", [&] {
        for (self.say("running");; comm.synchronize()) comm.barrier();
      });
      self.say("shrinking");
      comm = comm.shrink().communicator;
    }
    self.make_every_call(comm, some_floats);
    self.expect(comm.report().ranks == std::vector<Device>{2, 3});
  });
  for (int rank = 0; rank < 4; ++rank) job.await(rank, "running");
  job.signal(0, SIGKILL);
  job.await(1, "shrinking");
  std::this_thread::sleep_for(
      std::chrono::microseconds(std::mt19937_64(seed)() % (1000 << seed % 8)));
  job.signal(1, SIGKILL);
  job.finish();
}

TEST_CASE("A death is seen without a call, although a forked child lives on", "[processes]") {
  Job job({2}, [](RankProcess& self) {
    use_small_buffers(self.options);
    const Communicator comm = self.join();
    self.expect(has_shared_memory(getpid()));
    if (self.rank == 1 && fork() == 0) {
      self.expect(!has_shared_memory(getpid()));
      self.expect_error<NoDevice>("fork", [&] { comm.barrier(); });
      self.say("child lives");
      self.await_release();
      _exit(0);
    }
    self.say("ready");
    if (self.rank == 1) pause();
    self.expect_error<RankLost>("has died", [&] {
      for (;; std::this_thread::yield()) comm.check();
    });
  });
  job.await(0, "ready");
  job.await(1, "child lives");
  job.signal(1, SIGKILL);
  job.finish();
  job.release(1);
}

TEST_CASE("A stopped process is named, and the others wait for it", "[processes]") {
  const auto seed = GENERATE(range(std::uint64_t{0}, seed_count()));
  Job job({}, [](RankProcess& self) {
    use_small_buffers(self.options);
    const Communicator comm = self.join();
    self.say("running");
    if (self.rank != 2) self.await_release();
    for (int step = 0; step < 6; ++step) {
      const auto is_right = self.queue_sum(comm, step % 2 == 0 ? many_floats : some_floats, step);
      comm.synchronize();
      self.expect(is_right());
    }
    self.expect(comm.report()[Transport::nccl].bytes > 0);
    self.expect(!self.fell_back(comm, Fallback::Cause::nccl_timeout));
  });
  job.await(2, "running");
  std::this_thread::sleep_for(std::chrono::microseconds(std::mt19937_64(seed)() % 20000));
  job.signal(2, SIGSTOP);
  for (const int rank : {0, 1, 3}) job.release(rank);
  for (const int rank : {0, 1, 3}) job.await(rank, rank_and_pid(job, 2) + " is stopped");
  job.signal(2, SIGCONT);
  job.finish();
}

TEST_CASE("Shrinking leaves out a process that stays away", "[processes]") {
  Job job({3}, [](RankProcess& self) {
    use_small_buffers(self.options);
    self.options.caller_timeout = std::chrono::seconds(3);
    const Communicator comm = self.join();
    if (self.rank == 1) {
      self.await_release();
      self.expect_error<Timeout>("gone on without rank 1", [&] { comm.shrink(); });
      return;
    }
    const Communicator::Shrunk shrunk = comm.shrink();
    self.expect(shrunk.survivors == std::vector{0, 2} && shrunk.completed == 0);
    self.make_every_call(shrunk.communicator, few_floats);
    self.say("went on");
  });
  job.await(0, "for rank 1 (pid " + std::to_string(job.pid(1)) + ") to call shrink()");
  job.await(0, "went on");
  job.release(1);
  job.finish();
}

TEST_CASE("A process may leave after its last call, and is missed only in a later one",
          "[processes]") {
  const bool destroys_handle = GENERATE(true, false);
  Job job({3}, [&](RankProcess& self) {
    use_small_buffers(self.options);
    const Communicator comm = self.join();
    self.make_every_call(comm, few_floats);
    if (self.rank == 2 && !destroys_handle) std::exit(0);
    if (self.rank == 2) return;
    self.await_release();
    comm.check();
    self.say("still fine");
    self.await_release();
    const auto lost = self.expect_error<RankLost>("has exited or destroyed its handle", [&] {
      comm.barrier();
      comm.synchronize();
    });
    self.expect(lost.rank() == 2 && comm.shrink().completed == 8);
  });
  job.await_end(2);
  for (const int rank : {0, 1}) job.release(rank);
  for (const int rank : {0, 1}) job.await(rank, "still fine");
  for (const int rank : {0, 1}) job.release(rank);
  job.finish();
}

TEST_CASE("The others go on when a process loses its GPU, or aborts", "[processes]") {
  const bool aborts = GENERATE(true, false);
  run_job({3}, [&](RankProcess& self) {
    use_small_buffers(self.options);
    const Communicator comm = self.join();
    self.make_every_call(comm, few_floats);
    // After a split, no rank is still waiting for those calls.
    comm.split(-1);
    const auto sum = [&] {
      self.queue_sum(comm, some_floats);
      comm.synchronize();
    };
    if (self.rank == 0 && aborts) return comm.abort("its loss is NaN");
    if (self.rank == 0) {
      self.machine.inject("device-lost");
      self.expect_error<Unrecoverable>("999", sum);
      return;
    }
    self.expect(aborts ? self.expect_error<Aborted>("aborted: its loss is NaN", sum).rank() == 0
                       : self.expect_error<RankLost>("has lost its GPU", sum).rank() == 0);
    const Communicator::Shrunk shrunk = comm.shrink();
    self.expect(shrunk.survivors == std::vector{1, 2} && shrunk.completed == 8);
    self.make_every_call(shrunk.communicator, some_floats);
  });
}

TEST_CASE("A process that exits in the middle of a call is lost, and NCCL is not blamed",
          "[processes]") {
  const std::size_t count = GENERATE(some_floats, 10 * many_floats);
  const int delay = GENERATE(1, 7, 23);
  run_job({3}, [&](RankProcess& self) {
    use_small_buffers(self.options);
    const Communicator comm = self.join();
    const auto lost = self.expect_error<RankLost>("has exited", [&] {
      for (int step = 0;; ++step) {
        self.queue_sum(comm, count);
        if (self.rank == 2 && step == 1) {
          std::thread([delay] {
            std::this_thread::sleep_for(std::chrono::milliseconds(delay));
            std::exit(0);
          }).detach();
        }
        comm.synchronize();
      }
    });
    self.expect(lost.rank() == 2 && comm.shrink().communicator.report()[Transport::nccl].available);
  });
}

TEST_CASE("A rank that finds its GPU lost in shrink() holds nobody up", "[processes]") {
  const bool aborts_first = GENERATE(true, false);
  Job job({3}, [&](RankProcess& self) {
    use_small_buffers(self.options);
    const Communicator comm = self.join();
    comm.split(-1);
    if (self.rank == 0) {
      if (aborts_first) comm.abort();
      self.machine.inject("device-lost");
      self.expect_error<Unrecoverable>("999", [&] { comm.shrink(); });
      return self.await_release();
    }
    self.expect_error<Error>(aborts_first ? "aborted" : "has lost its GPU", [&] {
      comm.barrier();
      comm.synchronize();
    });
    self.expect(comm.shrink().survivors == std::vector{1, 2});
  });
  job.await_end(1);
  job.release(0);
  job.finish();
}

TEST_CASE("Under masks, a link to avoid stays the same link in a smaller group", "[processes]") {
  JobSetup setup;
  setup.masked = true;
  Job job(setup, [](RankProcess& self) {
    use_small_buffers(self.options);
    self.options.avoid_links = {{2, 3}};
    const Communicator comm = self.join();
    const std::optional<Communicator> part = comm.split(self.rank == 0 ? -1 : 0);
    if (!part) return;
    for (const Communicator& each : {*part, comm.shrink().communicator}) {
      const Report report = each.report();
      self.expect(report.ranks == std::vector<Device>{1, 2, 3});
      self.expect(report.link(2, 3).value().state == LinkState::avoided);
    }
  });
  job.finish();
  CHECK(job.lines(0).find("avoids nothing") == std::string::npos);
}

TEST_CASE("Ranks in one process cannot shrink", "[processes]") {
  const sim::Machine machine("k80-x4");
  Options options;
  options.backend = machine.backend();
  use_small_buffers(options);
  const Communicator comm = Communicator::all({0}, options).front();
  CHECK_THROWS_AS(comm.shrink(), InvalidArgument);
  CHECK_NOTHROW(comm.check());
}

}  // namespace
}  // namespace dp::test
