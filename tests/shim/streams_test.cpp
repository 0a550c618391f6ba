// The shim in stream mode, with all ranks in one process.

#include <catch2/generators/catch_generators.hpp>
#include <cstring>

#include "shim/world.hpp"

namespace dp::test {
namespace {

constexpr int nccl_float = 7;

class StreamJob {
 public:
  explicit StreamJob(int count = 3, const char* fault = nullptr) : ranks(count) {
    world.use_stream_mode();
    if (fault != nullptr) world.machine.inject(fault);
    comms = world.init_all(ranks);
    for (int rank = 0; rank < ranks; ++rank) streams.push_back(world.machine.create_stream(rank));
  }

  Result call(int rank, const DataCall& transfer) {
    return world.call(comms[rank], transfer, streams[rank]);
  }
  /// Makes a group for each rank in turn, which only calls that return at once allow.
  void run(const std::function<void(int)>& calls) {
    for (int rank = 0; rank < ranks; ++rank) REQUIRE(world.group([&] { calls(rank); }) == 0);
    finish();
  }
  void finish() {
    for (const Comm comm : comms) REQUIRE(world.finalize(comm) == 0);
  }

  World world;
  int ranks;
  std::vector<Comm> comms;
  std::vector<Stream> streams;
};

}  // namespace

TEST_CASE("in stream mode a call returns before its stream has reached it", "[nccl]") {
  StreamJob job;
  const auto a = job.world.numbers(3, 5);
  sim::Hold hold = job.world.machine.hold(1, job.streams[1]);
  for (int rank = 0; rank < 3; ++rank) CHECK(job.call(rank, sum_of(a[rank], 5)) == 0);
  CHECK(numbers_at(a[0], 5) == series(5, 0));
  hold.release();
  job.finish();
  for (int rank = 0; rank < 3; ++rank) CHECK(numbers_at(a[rank], 5) == series(5, 3000, 3));
}

TEST_CASE("in stream mode a group that is only simulated moves nothing", "[nccl]") {
  StreamJob job;
  job.world.install_real();
  job.world.real["ncclGroupSimulateEnd"] = reinterpret_cast<void*>(+[](void*) { return 0; });
  const auto a = job.world.numbers(3, 5);
  REQUIRE(job.world.enter([&] { return job.world.shim.group_start(); }) == 0);
  for (int rank = 0; rank < 3; ++rank) CHECK(job.call(rank, sum_of(a[rank], 5)) == 0);
  CHECK(job.world.enter([&] { return job.world.shim.group_simulate_end(nullptr); }) == 0);
  job.run([&](int rank) { job.call(rank, sum_of(a[rank], 5)); });
  CHECK(numbers_at(a[0], 5) == series(5, 3000, 3));
}

TEST_CASE("in stream mode a group's like calls are one, unless they feed each other", "[nccl]") {
  StreamJob job;
  const auto a = job.world.numbers(3, 200);
  job.run([&](int rank) {
    for (std::int32_t* part = a[rank]; part < a[rank] + 200; part += 10)
      job.call(rank, sum_of(part, 10));
    job.call(rank, sum_of(a[rank], 5));
    job.call(rank, {Op::broadcast, a[rank], a[rank] + 5, 5, nccl_int32, 0, 2});
  });
  CHECK(job.world.report(job.comms[0]).operations == 3);
  CHECK(numbers_at(a[1] + 5, 5) == series(5, 9000, 9));
  CHECK(numbers_at(a[1] + 10, 190) == series(190, 3030, 3));
}

TEST_CASE("in stream mode a group that comes again moves what its buffers hold then", "[nccl]") {
  StreamJob job(2);
  constexpr int large = 1024;
  const auto big = job.world.numbers(2, large);
  const auto small = job.world.numbers(2, 20);
  const auto broadcasts = [&](int rank, int root) {
    job.call(rank, {Op::broadcast, big[rank], big[rank], large, nccl_int32, 0, root});
    for (std::int32_t* part = small[rank]; part < small[rank] + 20; part += 2)
      job.call(rank, {Op::broadcast, part, part, 2, nccl_int32, 0, root});
  };
  int first = 0;
  for (const int root : {0, 0, 0, 1, 0, 1, 1}) {
    first += 5000;
    std::iota(big[root], big[root] + large, first);
    std::iota(small[root], small[root] + 20, -first);
    job.run([&](int rank) { broadcasts(rank, root); });
    CHECK(numbers_at(big[1 - root], large) == series(large, first));
    CHECK(numbers_at(small[1 - root], 20) == series(20, -first));
  }
  job.world.machine.free(big[1]);
  CHECK(job.world.for_all(2, [&](int rank) { broadcasts(rank, 0); }) == code::invalid_argument);
}

TEST_CASE("a communicator's calls follow and hold back each stream of their group", "[nccl]") {
  StreamJob job(2);
  const sim::Machine& machine = job.world.machine;
  const auto a = job.world.numbers(2, 2);
  const Stream other = machine.create_stream(0);
  std::int32_t seen = 0;
  machine.enqueue(
      0, other, [&] { a[0][1] = 50; }, std::chrono::milliseconds(5));
  REQUIRE(job.world.for_all(2, [&](int rank) {
    job.call(rank, sum_of(a[rank]));
    job.world.call(job.comms[rank], sum_of(a[rank] + 1), rank == 0 ? other : job.streams[1]);
  }) == 0);
  machine.enqueue(0, other, [&] { seen = a[0][1]; });
  REQUIRE(machine.drain());
  CHECK(seen == 1051);
}

TEST_CASE("ranks on one GPU may name the same stream in one group", "[nccl]") {
  World world;
  world.use_stream_mode();
  std::vector<Comm> comms(2);
  const std::vector<int> devices{1, 1};
  REQUIRE(world.enter([&] { return world.shim.init_all(comms.data(), 2, devices.data()); }) == 0);
  std::int32_t* const a = world.numbers_on(1, 2, 20);
  REQUIRE(world.for_all(2, [&](int rank) { world.call(comms[rank], sum_of(a + rank)); }) == 0);
  REQUIRE(world.machine.drain());
  CHECK(numbers_at(a, 2) == Numbers{41, 41});
}

TEST_CASE("a group may have any number of messages, also empty ones and to oneself", "[nccl]") {
  StreamJob job;
  constexpr int count = 130;
  const auto a = job.world.numbers(3, count);
  const auto b = job.world.numbers(3, count + 1);
  // Rank 0 has twice as many as the others, and so cuts its launches elsewhere.
  job.run([&](int rank) {
    job.call(rank, receive_of(b[rank] + count, rank));
    for (int i = 0; i < count; ++i) {
      if (rank != 2) job.call(rank, send_of(a[rank] + i, 1 - rank));
      if (rank != 2) job.call(rank, receive_of(b[rank] + i, 1 - rank));
      if (rank == 0) job.call(0, send_of(nullptr, 2, 0));
      if (rank == 2) job.call(2, receive_of(nullptr, 0, 0));
    }
    job.call(rank, send_of(a[rank] + 7, rank));
  });
  CHECK(numbers_at(b[0], count) == series(count, 1000));
  CHECK(numbers_at(b[1], count) == series(count, 0));
  CHECK(b[2][count] == 2007);
  CHECK(job.call(1, send_of(a[1], 1)) == code::invalid_usage);
}

TEST_CASE("an empty receive waits for its send", "[nccl]") {
  StreamJob job(2);
  const sim::Machine& machine = job.world.machine;
  std::string order;
  machine.enqueue(
      0, job.streams[0], [&] { order += "first"; }, std::chrono::milliseconds(5));
  job.call(0, send_of(nullptr, 1, 0));
  job.call(1, receive_of(nullptr, 0, 0));
  machine.enqueue(1, job.streams[1], [&] { order += " second"; });
  REQUIRE(machine.drain());
  CHECK(order == "first second");
}

TEST_CASE("a scaled reduce-scatter may be in place, and larger than the scratch memory", "[nccl]") {
  StreamJob job;
  constexpr int count = 701;
  const auto a = job.world.numbers(3, 3 * count);
  job.run([&](int rank) {
    const int op = job.world.shim.owner_of_reductions(job.comms[rank])
                       ->add_reduction({{nullptr, 2}, nccl_int32});
    job.call(rank, {Op::reduce_scatter, a[rank], a[rank] + std::ptrdiff_t{rank} * count, count,
                    nccl_int32, op});
  });
  for (int rank = 0; rank < 3; ++rank) {
    const int first = rank * count;
    CHECK(numbers_at(a[rank] + first, count) == series(count, 6000 + 6 * first, 6));
  }
}

TEST_CASE("captured calls replay, also over a link that goes bad", "[nccl]") {
  StreamJob job(2);
  const sim::Machine& machine = job.world.machine;
  const auto a = job.world.numbers(2, 3000);
  std::vector<sim::Graph> graphs;
  for (int rank = 0; rank < 2; ++rank) {
    machine.begin_capture(rank, job.streams[rank]);
    CHECK(job.call(rank, sum_of(a[rank], 3000)) == 0);
    graphs.push_back(machine.end_capture(rank, job.streams[rank]));
  }
  for (int replay = 0; replay < 3; ++replay) {
    if (replay == 1) machine.inject("peer-corrupt:0-1");
    for (int rank = 0; rank < 2; ++rank) graphs[rank].launch(job.streams[rank]);
    REQUIRE(machine.drain());
  }
  CHECK(numbers_at(a[1], 3000) == series(3000, 4000, 8));
  CHECK(job.world.report(job.comms[0]).fallback_count > 0);
}

TEST_CASE("queued calls finish where NCCL fails", "[nccl]") {
  const std::string fault = GENERATE("nccl-missing", "nccl-init", "nccl-op", "nccl-hang");
  const bool later = fault == "nccl-op" || fault == "nccl-hang";
  StreamJob job(3, later ? nullptr : fault.c_str());
  if (later) job.world.machine.inject(fault);
  constexpr int count = 2000;
  std::vector<float*> data;
  for (std::int32_t* memory : job.world.numbers(3, count)) {
    data.push_back(reinterpret_cast<float*>(memory));
    std::fill_n(data.back(), count, 1.5F);
  }
  job.run([&](int rank) {
    for (int step = 0; step < 2; ++step)
      job.call(rank, {Op::all_reduce, data[rank], data[rank], count, nccl_float});
  });
  CHECK(std::vector(data[2], data[2] + count) == std::vector(count, 13.5F));
  CHECK(job.world.report(job.comms[0]).fallback_count == 1);
  CHECK(job.world.shim.async_error(job.comms[0]) == 0);
}

TEST_CASE("in stream mode a refused call queues nothing of its group", "[nccl]") {
  StreamJob job(2);
  const auto a = job.world.numbers(2, 4);
  const DataCall overrun = sum_of(a[1], 1 << 20);
  CHECK(job.world.for_all(2, [&](int rank) {
    job.call(rank, rank == 1 ? overrun : sum_of(a[0], 4));
  }) == code::invalid_argument);
  CHECK(job.world.for_all(2, [&](int rank) {
    job.world.call(job.comms[rank], sum_of(a[rank], 4), job.streams[0]);
  }) == code::invalid_argument);
  job.run([&](int rank) { job.call(rank, sum_of(a[rank], 4)); });
  CHECK(numbers_at(a[0], 4) == series(4, 1000, 2));
}

TEST_CASE("calls that do not match give an asynchronous error that names the rank", "[nccl]") {
  StreamJob job;
  const auto a = job.world.numbers(3, 4);
  for (int rank = 0; rank < 3; ++rank) job.call(rank, sum_of(a[rank], rank == 2 ? 3 : 4));
  CHECK(job.world.finalize(job.comms[0]) == code::invalid_usage);
  CHECK(job.world.shim.async_error(job.comms[1]) == code::invalid_usage);
  CHECK(mentions(job.world.last_error(), "rank 2"));
  for (const Comm comm : job.comms) CHECK(job.world.destroy(comm) == 0);
  CHECK(job.world.machine.statistics().device_bytes.live == 0);
}

TEST_CASE("an abort ends the rank's queued calls, and spares ranks that do not need it", "[nccl]") {
  StreamJob job;
  World& world = job.world;
  const auto a = world.numbers(3, 1);
  SECTION("with nothing queued") {
    job.call(1, send_of(a[1], 2));
    CHECK(world.destroy(job.comms[0], true) == 0);
    job.call(2, receive_of(a[2], 1));
    CHECK(world.finalize(job.comms[2]) == 0);
    CHECK(*a[2] == 1000);
  }
  SECTION("with a call that waits") {
    job.call(0, sum_of(a[0]));
    CHECK(world.destroy(job.comms[0], true) == 0);
    CHECK(world.machine.drain());
    CHECK(world.shim.async_error(job.comms[1]) == 0);
    CHECK(job.call(1, sum_of(a[1])) == code::remote_error);
    CHECK(world.shim.async_error(job.comms[1]) == code::remote_error);
  }
  SECTION("while another thread's group holds a call") {
    CHECK(world.group([&] {
      job.call(0, sum_of(a[0]));
      World::on_threads(1, [&](int) { return world.destroy(job.comms[0], true); });
    }) == code::invalid_usage);
    CHECK(world.machine.drain());
  }
}

TEST_CASE("calls block in stream mode where a Communicator cannot be had", "[nccl]") {
  World world;
  world.use_stream_mode();
  GENERATE(false, true) ? world.machine.inject("no-pinned")
                        : void(world.settings.max_busy_gpus = 2);
  const std::vector<Comm> comms = world.init_all();
  CHECK(world.logged == 1);
  const auto a = world.numbers(4, 1);
  REQUIRE(world.for_all(4, [&](int rank) { world.call(comms[rank], sum_of(a[rank])); }) == 0);
  CHECK(*a[3] == 6000);
}

}  // namespace dp::test
