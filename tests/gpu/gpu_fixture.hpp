#pragma once

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <cstring>
#include <random>
#include <vector>

#include "dp/backend.hpp"
#include "dp/detail/driver/driver.hpp"

namespace dp::gpu_test {

using namespace detail;
using namespace std::chrono_literals;
using Bytes = std::vector<std::byte>;
using Words = std::vector<std::uint64_t>;

inline Driver& real_driver() { return *Backend().driver(); }

inline void must(Status status) {
  if (!status.ok()) FAIL(explain(real_driver(), status));
}

/// Polls until the result is no longer pending, or the time is up.
template <class Poll>
Status settle(const Poll& poll, Duration limit = 60s) {
  Driver& driver = real_driver();
  const Duration since = driver.now();
  for (;;) {
    const Status status = poll();
    if (!status.pending() || driver.now() >= since + limit) return status;
    driver.pause(since, since + limit);
  }
}

/// Skips the test if there are none.
inline int gpu_count() {
  int count = 0;
  if (!real_driver().count_devices(count).ok() || count == 0) SKIP("no GPU");
  return count;
}

inline Bytes random_bytes(std::size_t size, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Bytes bytes(size + 8);
  for (std::size_t at = 0; at < size; at += 8) {
    const std::uint64_t word = random();
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  bytes.resize(size);
  return bytes;
}

inline std::uintptr_t number_of(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address);
}

inline Region plain_at(std::uintptr_t address) { return {address, false, nullptr, 0}; }

/// A GPU with a stream, and memory that lasts as long as the object. By default it is the last
/// GPU, which on a machine with several is not the thread's current one.
class GpuFixture {
 public:
  explicit GpuFixture(Device gpu = gpu_count() - 1) : device(gpu), queue{gpu, nullptr} {
    must(driver.open(device));
    must(driver.create_stream(device, queue.stream, false));
  }
  GpuFixture(const GpuFixture&) = delete;
  GpuFixture& operator=(const GpuFixture&) = delete;
  ~GpuFixture() {
    for (void* block : blocks_) static_cast<void>(driver.release(device, block, 10s));
    driver.destroy_stream(queue);
  }

  /// Exactly this size, so that a memory checker sees any access past the end.
  std::byte* allocate(std::uint64_t bytes) {
    must(driver.allocate(device, bytes, blocks_.emplace_back()));
    return static_cast<std::byte*>(blocks_.back());
  }
  void write(void* to, const Bytes& bytes) {
    must(driver.copy(queue, device, to, Device::host(), bytes.data(), bytes.size()));
    finish();
  }
  std::byte* upload(const Bytes& bytes) {
    std::byte* block = allocate(bytes.size());
    write(block, bytes);
    return block;
  }
  Bytes download(const void* from, std::size_t size) {
    Bytes bytes(size);
    must(driver.copy(queue, Device::host(), bytes.data(), device, from, size));
    finish();
    return bytes;
  }
  void finish() {
    must(settle([this] { return driver.query_stream(queue); }));
  }

  /// Each returns the first `words` result words, which start at 0.
  Words move(const std::vector<Move>& moves, void* scratch = nullptr, std::size_t words = 0) {
    return launch(moves, words, [&](void* table, const TableEntry& entry) {
      return driver.move(queue, table, entry, scratch);
    });
  }
  Words project(const std::vector<Move>& ranges, DType dtype, std::uint64_t block,
                std::size_t words) {
    return launch(ranges, words, [&](void* table, const TableEntry& entry) {
      return driver.project(queue, table, entry, nullptr, dtype, block);
    });
  }
  std::uint64_t checksum(const void* data, std::uint64_t bytes, std::uint64_t position = 0) {
    return move({{plain_at(number_of(data)), {}, bytes, {0, position}}}, nullptr, 1)[0];
  }

  Driver& driver = real_driver();
  Device device;
  Queue queue;

 private:
  /// The arguments start off alignment, as an earlier launch's might leave them.
  template <class Launch>
  Words launch(const std::vector<Move>& moves, std::size_t count, Launch call) {
    Bytes table(count * sizeof(std::uint64_t) + 3);
    const TableEntry entry = driver.encode_moves(moves, table);
    std::byte* on_gpu = upload(table);
    must(call(on_gpu, entry));
    const Bytes results = download(on_gpu, table.size());
    Words words(count);
    std::copy_n(results.begin(), count * sizeof(std::uint64_t),
                reinterpret_cast<std::byte*>(words.data()));
    return words;
  }

  std::vector<void*> blocks_;
};

}  // namespace dp::gpu_test
