#pragma once

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "dp/detail/driver/driver.hpp"
#include "dp/sim.hpp"

namespace sim_test {

using namespace std::chrono_literals;
using dp::Device;
using dp::Duration;
using dp::detail::Communicators;
using dp::detail::Event;
using dp::detail::NcclCall;
using dp::detail::NcclOperation;
using dp::detail::Queue;
using dp::detail::Status;
using dp::sim::Fault;
using dp::sim::FaultKind;
using dp::sim::Memory;

inline constexpr Device host = Device::host();

inline dp::sim::Description seeded(const char* name, std::uint64_t seed) {
  dp::sim::Description description = dp::sim::preset(name);
  description.seed = seed;
  return description;
}

inline bool all_are(const std::uint8_t* data, std::size_t bytes, int value) {
  return std::all_of(data, data + bytes, [value](std::uint8_t byte) { return byte == value; });
}

/// A machine with every GPU open and one stream on each, driven through its Driver.
struct DriverFixture {
  explicit DriverFixture(const char* name, std::uint64_t seed = 0)
      : DriverFixture(seeded(name, seed)) {}
  explicit DriverFixture(dp::sim::Description description)
      : machine(std::move(description)), driver(*machine.backend().driver()) {
    for (const Device gpu : machine.devices()) {
      REQUIRE(driver.open(gpu).ok());
      queues.push_back(new_queue(gpu));
    }
  }

  Queue new_queue(Device gpu) {
    Queue queue{gpu};
    REQUIRE(driver.create_stream(gpu, queue.stream, false).ok());
    return queue;
  }

  std::uint8_t* filled(Device device, std::size_t bytes, int value, Memory kind = Memory::device) {
    if (device.is_host() && kind == Memory::device) kind = Memory::pinned;
    void* data = machine.allocate(device, bytes, kind);
    return static_cast<std::uint8_t*>(std::memset(data, value, bytes));
  }

  Event recorded(Queue queue) {
    Event event = nullptr;
    REQUIRE(driver.create_event(queue.device, event).ok());
    REQUIRE(driver.record(queue, event).ok());
    return event;
  }

  /// Polls as dp does, until the answer is no longer pending or `limit` has passed.
  template <class Poll>
  Status await(Poll poll, Duration limit = 10min) {
    const Duration since = driver.now();
    for (;;) {
      const Status status = poll();
      if (!status.pending() || driver.now() >= since + limit) return status;
      driver.pause(since, since + limit);
    }
  }
  Status finish(Queue queue, Duration limit = 10min) {
    return await([&] { return driver.query_stream(queue); }, limit);
  }

  /// Queues a copy of sevens over zeros, on the source's stream, and gives the target.
  std::uint8_t* send(int from, int to, std::size_t bytes = 64) {
    std::uint8_t* target = filled(to, bytes, 0);
    REQUIRE(driver.copy(queues[from], to, target, from, filled(from, bytes, 7), bytes).ok());
    return target;
  }
  bool delivers(int from, int to, std::size_t bytes = 64) {
    const std::uint8_t* target = send(from, to, bytes);
    return finish(queues[from]).ok() && all_are(target, bytes, 7);
  }

  Status start_nccl(const dp::DeviceList& ranks) {
    REQUIRE(driver.load_nccl("").problem.empty());
    const Status status = driver.connect(ranks, nccl);
    return status.pending() ? await([&] { return nccl->poll(); }) : status;
  }
  Status issue(const std::vector<NcclOperation>& group) {
    const Status status = nccl->launch(group);
    return status.pending() ? await([&] { return nccl->poll(); }) : status;
  }
  Status abort() {
    nccl->begin_abort();
    return await([&] { return nccl->poll_abort(); });
  }

  /// Whether the only violation so far has these words.
  bool broke(const std::string& words) const {
    const std::vector<std::string> all = machine.violations();
    return all.size() == 1 && all[0].find(words) != std::string::npos;
  }
  bool clean() const { return machine.violations().empty(); }

  dp::sim::Machine machine;
  dp::detail::Driver& driver;
  std::vector<Queue> queues;
  std::unique_ptr<Communicators> nccl;
};

}  // namespace sim_test
