#include <atomic>
#include <catch2/catch_approx.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <thread>

#include "dp/replicator.hpp"
#include "driver_fixture.hpp"

namespace sim_test {
namespace {

double in_microseconds(Duration span) { return static_cast<double>(span.count()) / 1e3; }

dp::sim::Description with_free_calls(dp::sim::Description description) {
  description.speeds.host_call = description.speeds.host_launch = {};
  return description;
}

dp::sim::Description timed(const char* preset) {
  dp::sim::Description description = dp::sim::preset(preset);
  description.schedule = dp::sim::Schedule::timed;
  description.move_bytes = false;
  return description;
}

/// Microseconds until all the work that `queue` starts is done.
template <class Work>
double time_of(DriverFixture& w, Work queue) {
  const Duration start = w.machine.now();
  queue();
  REQUIRE(w.machine.drain());
  return in_microseconds(w.machine.now() - start);
}

void queue_copy(DriverFixture& w, Queue queue, Device from, Device to, std::uint64_t bytes) {
  REQUIRE(w.driver
              .copy(queue, to, w.machine.allocate(to, bytes), from, w.machine.allocate(from, bytes),
                    bytes)
              .ok());
}

double time_of_nccl_broadcast(DriverFixture& w, std::uint64_t bytes) {
  std::vector<NcclOperation> group;
  for (int rank = 0; rank < w.machine.gpu_count(); ++rank) {
    void* data = w.machine.allocate(rank, bytes);
    group.push_back({rank,
                     w.queues[rank].stream,
                     {dp::detail::CollectiveKind::broadcast, 0, bytes},
                     data,
                     data});
  }
  return time_of(w, [&] { REQUIRE(w.issue(group).ok()); });
}

}  // namespace

TEST_CASE("A lone copy takes its modelled time in either schedule", "[sim]") {
  dp::sim::Description description = dp::sim::preset("k80-x4");
  description.schedule = GENERATE(dp::sim::Schedule::random, dp::sim::Schedule::timed);
  const int slowdown = GENERATE(1, 20);
  DriverFixture w(with_free_calls(description));
  REQUIRE(w.driver.enable_peer(0, 1).ok());
  if (slowdown > 1) w.machine.inject("peer-slow:0-1");
  CHECK(w.delivers(0, 1, 120000));
  CHECK(w.machine.model().time({0, 1}, 120000) >= 18us);
  CHECK(in_microseconds(w.machine.now()) == Catch::Approx(18 * slowdown).margin(1.1));
}

TEST_CASE("Timed transfers share an uplink, and need no real bytes", "[sim]") {
  dp::sim::Description description = dp::sim::preset("k80-x4");
  description.schedule = dp::sim::Schedule::timed;
  description.move_bytes = false;
  DriverFixture w(with_free_calls(description));
  constexpr std::uint64_t unit = 1'200'000'000;  // 0.1 s of one uplink.
  void* pinned = w.machine.allocate(host, 2 * unit);
  for (const int gpu : {0, 1, 2}) {
    const std::uint64_t bytes = gpu == 1 ? 2 * unit : unit;
    REQUIRE(w.driver.copy(w.queues[gpu], host, pinned, gpu, w.machine.allocate(gpu, bytes), bytes)
                .ok());
  }
  for (const auto& [gpu, end] : {std::pair{2, 100008}, {0, 200008}, {1, 300008}}) {
    REQUIRE(w.finish(w.queues[gpu]).ok());
    CHECK(in_microseconds(w.machine.now()) == Catch::Approx(end).margin(1));
  }
  CHECK(w.machine.statistics().to_host_bytes == 4 * unit);
}

TEST_CASE("Calls take the host's time, during which queued work runs", "[sim]") {
  DriverFixture w(timed("k80-x4"));
  const Duration start = w.machine.now();
  for (int i = 0; i < 100; ++i) queue_copy(w, w.queues[i % 4], i % 4, host, 1);
  CHECK(w.machine.now() - start == 400us);
  CHECK(w.machine.statistics().to_host_bytes >= 97);
  REQUIRE(w.driver.query_stream(w.queues[0]).ok());
  CHECK(w.machine.now() - start == 401us);
}

TEST_CASE("Copies from the host share its memory and the socket link", "[sim]") {
  dp::sim::Description description = with_free_calls(timed("dgx1"));
  description.speeds.host_memory = 40e9;
  DriverFixture w(description);
  const auto time_from = [&](int first) {
    return time_of(w, [&] {
      for (int gpu = first; gpu < first + 4; ++gpu)
        queue_copy(w, w.queues[gpu], host, gpu, 30'000'000);
    });
  };
  CHECK(time_from(0) == Catch::Approx(3008).margin(1));
  CHECK(time_from(4) == Catch::Approx(4008).margin(1));
  CHECK(w.machine.model().rates({{host, 4}, {host, 5}, {host, 6}})[0] == 12e9);
  CHECK_THROWS_AS(w.machine.model().rate({host, 0, false, 2}), dp::InvalidArgument);
}

TEST_CASE("Transfers share a slow link", "[sim]") {
  DriverFixture w(with_free_calls(timed("k80-x4")));
  REQUIRE(w.driver.enable_peer(0, 1).ok());
  w.machine.inject("peer-slow:0-1");
  const double time = time_of(w, [&] {
    for (int i = 0; i < 4; ++i) queue_copy(w, w.new_queue(0), 0, 1, 600'000);
  });
  CHECK(time == Catch::Approx(160 + 4000).margin(1));
}

TEST_CASE("NCCL's ring keeps to NVLinks, whatever the order of the ranks", "[sim]") {
  DriverFixture w(timed("dgx1"));
  REQUIRE(w.start_nccl(w.machine.devices()).ok());
  // In rank order, GPU 3 would reach GPU 4 through the host, and take 38 ms.
  CHECK(time_of_nccl_broadcast(w, 460'000'000) < 20'200);
  CHECK(time_of_nccl_broadcast(w, 1) > 100);
}

TEST_CASE("Slow host access holds up NCCL's kernels and spares copies", "[sim]") {
  dp::sim::Description description = timed("gtx1080ti-x2");
  description.nccl.p2p_disabled = true;
  DriverFixture w(description);
  REQUIRE(w.start_nccl(w.machine.devices()).ok());
  constexpr std::uint64_t bytes = 120'000'000;
  CHECK(time_of_nccl_broadcast(w, bytes) == Catch::Approx(10'000).epsilon(0.02));
  w.machine.inject("host-slow");
  CHECK(time_of_nccl_broadcast(w, bytes) == Catch::Approx(200'000).epsilon(0.02));
  CHECK(time_of(w, [&] { queue_copy(w, w.queues[0], 0, host, bytes); }) ==
        Catch::Approx(10'000).epsilon(0.02));
}

TEST_CASE("A machine that only keeps time runs a small reduction's kernels", "[sim]") {
  const dp::sim::Machine machine(timed("dgx1"));
  const dp::DeviceList gpus{0, 1};
  dp::Options options;
  options.backend = machine.backend();
  options.transports = {dp::Transport::p2p, dp::Transport::staged};
  options.prove = false;
  options.verify_every = 0;
  dp::TensorList tensors;
  for (const Device gpu : gpus) {
    void* data = std::memset(machine.allocate(gpu, 256), 0, 256);
    tensors.emplace_back(data, gpu, dp::DType::float32, dp::Shape{64});
  }
  dp::Replicator replicator(gpus, options);
  replicator.all_reduce(tensors, tensors);
  CHECK(replicator.report().last_route == "p2p kernels");
  CHECK(machine.violations().empty());
}

TEST_CASE("A wait on hung work reaches its deadline in a few polls", "[sim]") {
  DriverFixture w("k80-x4");
  REQUIRE(w.driver.enable_peer(0, 1).ok());
  w.machine.inject("peer-hang");
  w.send(0, 1);
  int polls = 0;
  CHECK(w.await([&] { return ++polls, w.driver.query_stream(w.queues[0]); }).pending());
  CHECK(w.machine.now() == 10min);
  CHECK(polls < 30);
  CHECK(w.delivers(2, 3));
  CHECK(w.machine.now() < 10min + 1ms);
}

TEST_CASE("The caller's long work passes in virtual time, beside other work", "[sim]") {
  DriverFixture w("k80-x4");
  std::uint8_t* byte = w.filled(0, 1, 0);
  const std::uint8_t nine = 9;
  w.machine.write(0, nullptr, byte, &nine, 1, 15min);
  CHECK(w.delivers(0, 1));
  CHECK(w.machine.now() < 1ms);
  CHECK(w.finish({0, nullptr}).pending());
  CHECK(*byte == 0);
  CHECK(w.finish({0, nullptr}).ok());
  CHECK(*byte == 9);
  CHECK(w.machine.now() == 15min);
}

TEST_CASE("A held stream keeps the clock from leaping", "[sim][threads]") {
  DriverFixture w("k80-x1");
  dp::sim::Hold hold = w.machine.hold(0, nullptr);
  std::thread releaser([&] {
    while (w.machine.now() < 5ms) std::this_thread::yield();
    hold.release();
  });
  const Status status = w.finish({0, nullptr});
  releaser.join();
  CHECK(status.ok());
  CHECK(w.machine.now() < 10min);
}

TEST_CASE("Threads can drive one machine at once", "[sim][threads]") {
  DriverFixture w("k80-x4");
  std::atomic<int> delivered{0};
  const auto work = [&](int gpu) {
    const std::uint8_t* source = w.filled(host, 32, gpu);
    for (int round = 0; round < 100; ++round) {
      w.driver.enter(dp::detail::Phase::operation, "copy");
      void* target = nullptr;
      const bool right = w.driver.allocate(gpu, 32, target).ok() &&
                         w.driver.copy(w.queues[gpu], gpu, target, host, source, 32).ok() &&
                         w.finish(w.queues[gpu], 1s).ok() && std::memcmp(target, source, 32) == 0;
      if (right && w.driver.release(gpu, target, 1s).ok()) ++delivered;
      w.driver.leave();
    }
  };
  std::vector<std::thread> threads;
  for (const int gpu : {0, 1, 2, 3}) threads.emplace_back(work, gpu);
  for (std::thread& thread : threads) thread.join();
  CHECK(delivered == 400);
  CHECK(w.clean());
}

}  // namespace sim_test
