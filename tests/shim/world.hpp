#pragma once

// The shim on a simulated machine, beside a mock of the real NCCL.

#include <atomic>
#include <catch2/catch_test_macros.hpp>
#include <functional>
#include <future>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "dp/sim.hpp"
#include "shim/shim.hpp"
#include "shim/unique_id.hpp"
#include "support/waiting.hpp"

namespace dp::test {

using detail::shim::Comm;
using detail::shim::DataCall;
using detail::shim::Result;
using detail::shim::Shim;
using Op = detail::CollectiveKind;
using Numbers = std::vector<std::int32_t>;
namespace code = detail::nccl_code;

inline constexpr int nccl_int32 = 2;
inline constexpr int nccl_max = 2;

/// A process with the shim in it. It uses none of Catch2's macros, so a forked rank may have one.
class ShimProcess : public detail::shim::Host {
 public:
  explicit ShimProcess(const sim::Machine& own) : machine(own) {
    settings.backend = machine.backend();
    settings.transports = {all_transports.begin(), all_transports.end()};
    settings.bucket_bytes = 8 << 10;
    settings.log = nullptr;
    settings.caller_timeout = std::chrono::seconds(30);
  }

  Options options() override { return settings; }
  bool single_process() override { return local; }
  bool stream_mode() override { return streams; }
  std::string job_folder() override { return folder; }
  void log(std::string_view) override { ++logged; }
  std::optional<Device> current_device() override { return Device(device); }
  void set_device(Device next) noexcept override { device = next.ordinal(); }
  bool reaches_pageable(Device) override { return false; }
  void* find_real(const char* name) override {
    const auto found = real.find(name);
    return found == real.end() ? nullptr : found->second;
  }

  /// As under dp run, with boxes that are small enough for short buffers to take every route.
  void use_stream_mode() {
    streams = true;
    settings.staging_bytes = 1 << 20;
  }

  /// As an exported function calls it.
  Result enter(const std::function<Result()>& body) { return shim.enter("test", body); }
  Result group(const std::function<void()>& body) {
    enter([&] { return shim.group_start(); });
    body();
    return enter([&] { return shim.group_end(); });
  }
  Result call(Comm comm, const DataCall& transfer, Stream stream = nullptr) {
    return shim.transfer("test", comm, stream, transfer);
  }
  Result init(Comm* comm, const std::string& id, int rank, int ranks, bool blocking = true) {
    return enter([&] { return shim.init_rank({comm, rank, ranks, id, {}, nullptr, blocking}); });
  }
  Result finalize(Comm comm) {
    return enter([&] { return shim.finalize(comm); });
  }
  Result destroy(Comm comm, bool abort = false) {
    return enter([&] { return shim.destroy(comm, abort); });
  }
  std::string last_error() { return shim.last_error(nullptr); }
  Report report(Comm comm) { return shim.member(comm).clique->report(); }

  /// `count` numbers on that GPU that run up from `first`.
  std::int32_t* numbers_on(Device gpu, std::size_t count, std::int32_t first,
                           sim::Memory kind = sim::Memory::device) const {
    auto* const data = static_cast<std::int32_t*>(machine.allocate(gpu, 4 * count, kind));
    std::iota(data, data + count, first);
    return data;
  }

  static inline thread_local int device = 0;

  sim::Machine machine;
  Options settings;
  bool local = false;
  bool streams = false;
  std::string folder;
  std::atomic<int> logged{0};
  std::map<std::string, void*> real;
  Shim shim{*this};
};

class World final : public ShimProcess {
 public:
  /// One exists at a time, since the mock's functions have no argument to find it by.
  explicit World(const char* preset = "k80-x4", std::uint64_t seed = 1)
      : ShimProcess(sim::Machine(preset, seed)) {
    current = this;
  }
  ~World() override { CHECK(machine.violations() == std::vector<std::string>{}); }

  /// The mock's groups put their work on its streams when they end. Its communicators are the
  /// addresses of `real_devices`.
  void install_real() {
    real["ncclGroupStart"] = reinterpret_cast<void*>(+[] { return current->note("start"); });
    real["ncclGroupEnd"] = reinterpret_cast<void*>(+[] {
      for (const auto& work : std::exchange(current->real_work, {})) work();
      return current->note("end");
    });
    real["ncclCommCuDevice"] = reinterpret_cast<void*>(+[](Comm comm, int* ordinal) {
      *ordinal = *reinterpret_cast<int*>(comm);
      return 0;
    });
    real["ncclCommUserRank"] = real["ncclCommCuDevice"];
    real["ncclCommCount"] = reinterpret_cast<void*>(+[](Comm, int* count) {
      *count = 8;
      return 0;
    });
    real["ncclCommInitAll"] = reinterpret_cast<void*>(+[](Comm* comms, int count, int* gpus) {
      for (int rank = 0; rank < count; ++rank) comms[rank] = current->real_comm(gpus[rank]);
      return current->note("init");
    });
    real["ncclCommDestroy"] =
        reinterpret_cast<void*>(+[](Comm) { return current->note("destroy"); });
  }
  Comm real_comm(int rank) { return reinterpret_cast<Comm>(&real_devices.at(rank)); }
  Result note(const std::string& event) {
    real_calls += (real_calls.empty() ? "" : " ") + event;
    return 0;
  }

  /// A call to the mock, which notes it as `name` and the rank.
  Result call_real(int rank, const std::string& name, const DataCall& transfer) {
    const auto make = [this, event = name + std::to_string(rank)] { return note(event); };
    return enter([&] { return shim.order_real(real_comm(rank), nullptr, make, &transfer); });
  }

  std::vector<Comm> init_all(int count = 4) {
    std::vector<Comm> comms(count);
    REQUIRE(enter([&] { return shim.init_all(comms.data(), count, nullptr); }) == 0);
    return comms;
  }

  /// One group on this thread.
  Result for_all(int ranks, const std::function<void(int)>& body) {
    return group([&] {
      for (int rank = 0; rank < ranks; ++rank) body(rank);
    });
  }
  static std::vector<Result> on_threads(int ranks, const std::function<Result(int)>& body) {
    std::vector<std::future<Result>> threads(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      threads[rank] = std::async(std::launch::async, body, rank);
    }
    std::vector<Result> results(ranks);
    for (int rank = 0; rank < ranks; ++rank) results[rank] = threads[rank].get();
    return results;
  }

  /// For each rank, `count` numbers that run up from 1000 times the rank.
  std::vector<std::int32_t*> numbers(int ranks, std::size_t count,
                                     sim::Memory kind = sim::Memory::device) const {
    std::vector<std::int32_t*> all(ranks);
    for (int rank = 0; rank < ranks; ++rank) all[rank] = numbers_on(rank, count, 1000 * rank, kind);
    return all;
  }

  static inline World* current = nullptr;

  std::vector<int> real_devices{0, 1, 2, 3};
  std::vector<std::function<void()>> real_work;
  std::string real_calls;
};

inline DataCall sum_of(std::int32_t* data, std::size_t count = 1) {
  return {Op::all_reduce, data, data, count, nccl_int32};
}
inline DataCall send_of(std::int32_t* data, int peer, std::size_t count = 1) {
  return {Op::send, data, nullptr, count, nccl_int32, 0, peer};
}
inline DataCall receive_of(std::int32_t* data, int peer, std::size_t count = 1) {
  return {Op::receive, nullptr, data, count, nccl_int32, 0, peer};
}

inline Numbers numbers_at(const std::int32_t* data, std::size_t count) {
  return {data, data + count};
}

inline Numbers series(std::size_t count, std::int32_t first, std::int32_t step = 1) {
  Numbers numbers(count);
  for (std::int32_t& number : numbers) number = std::exchange(first, first + step);
  return numbers;
}

inline bool mentions(const std::string& text, const char* words) {
  UNSCOPED_INFO(text);
  return text.find(words) != std::string::npos;
}

}  // namespace dp::test
