#include "diagnosis/test_pattern.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "dp/detail/driver/check.hpp"
#include "dp/detail/values/hash.hpp"
#include "values/text.hpp"

namespace dp::detail::diagnosis {
namespace {

constexpr const char* pattern_call = "dp::diagnose";
constexpr std::uint64_t pattern_chunk = std::uint64_t{4} << 20;

/// All ranks hold the same small whole number, and one of them some more. In the half types the
/// sum stays below 256, and so exact, for 64 ranks.
float number_at(const TestPattern& pattern, std::uint64_t index) {
  const std::uint64_t bits = hash64(pattern.seed, index);
  const bool half = size_of(pattern.dtype) == 2;
  const auto shared = static_cast<int>(1 + (bits & (half ? 1 : 4095)));
  const auto extra = static_cast<int>(bits >> 12 & (half ? 63 : 4095));
  if (pattern.rank == TestPattern::summed)
    return static_cast<float>(pattern.ranks * shared + extra);
  const auto owner = static_cast<int>((bits >> 32) * pattern.ranks >> 32);
  return static_cast<float>(shared + (owner == pattern.rank ? extra : 0));
}

void store_number(DType dtype, float value, std::byte* to) {
  if (dtype == DType::float32) return static_cast<void>(std::memcpy(to, &value, sizeof value));
  if (dtype == DType::float64) {
    const double wide = value;
    return static_cast<void>(std::memcpy(to, &wide, sizeof wide));
  }
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  // The value is positive, normal and exact, so only the exponent's bias and the widths differ.
  const auto half = static_cast<std::uint16_t>(
      dtype == DType::bfloat16 ? bits >> 16 : (bits >> 13) - ((127U - 15U) << 10));
  std::memcpy(to, &half, sizeof half);
}

std::uint64_t chunk_bytes(const TestPattern& pattern, std::uint64_t start) {
  return std::min(pattern_chunk, pattern.bytes - start);
}

/// The result may be up to a word longer than the chunk.
std::vector<std::byte> expected_chunk(const TestPattern& pattern, std::uint64_t start) {
  const std::uint64_t bytes = chunk_bytes(pattern, start);
  std::vector<std::byte> chunk(bytes + sizeof(std::uint64_t));
  const bool copied = pattern.rank == TestPattern::copied;
  const std::uint64_t size = copied ? sizeof(std::uint64_t) : size_of(pattern.dtype);
  for (std::uint64_t at = 0, index = start / size; at < bytes; at += size, ++index) {
    if (copied) {
      const std::uint64_t word = hash64(pattern.seed, index);
      std::memcpy(&chunk[at], &word, sizeof word);
    } else {
      store_number(pattern.dtype, number_at(pattern, index), &chunk[at]);
    }
  }
  return chunk;
}

/// Copies a chunk that starts `at` bytes into the pattern, to or from the GPU.
void copy_chunk(const TestPattern& pattern, std::uint64_t at, std::byte* host, bool to_device,
                const Options& options) {
  Driver& driver = *options.backend.driver();
  const Queue queue{pattern.device, nullptr};
  const std::uint64_t bytes = chunk_bytes(pattern, at);
  std::byte* there = static_cast<std::byte*>(pattern.data) + at;
  check(driver,
        to_device ? driver.copy(queue, pattern.device, there, Device::host(), host, bytes)
                  : driver.copy(queue, Device::host(), host, pattern.device, there, bytes),
        pattern_call, pattern.device);
  drain_queue(driver, queue, options.transfer_timeout);
}

void write_pattern(const TestPattern& pattern, const Options& options) {
  for (std::uint64_t at = 0; at < pattern.bytes; at += pattern_chunk) {
    copy_chunk(pattern, at, expected_chunk(pattern, at).data(), true, options);
  }
}

void overwrite_pattern(const TestPattern& pattern, const Options& options) {
  std::vector<std::byte> junk(chunk_bytes(pattern, 0), std::byte{0xdb});
  for (std::uint64_t at = 0; at < pattern.bytes; at += pattern_chunk) {
    copy_chunk(pattern, at, junk.data(), true, options);
  }
}

std::uint64_t count_wrong_bytes(const TestPattern& pattern, const Options& options) {
  std::vector<std::byte> found;
  std::uint64_t wrong = 0;
  for (std::uint64_t at = 0; at < pattern.bytes; at += pattern_chunk) {
    found.resize(chunk_bytes(pattern, at));
    copy_chunk(pattern, at, found.data(), false, options);
    const std::vector<std::byte> expected = expected_chunk(pattern, at);
    if (std::memcmp(found.data(), expected.data(), found.size()) == 0) continue;
    for (std::size_t i = 0; i < found.size(); ++i) wrong += found[i] != expected[i] ? 1 : 0;
  }
  return wrong;
}

}  // namespace

bool is_summable(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32 ||
         dtype == DType::float64;
}

Tensor TestTensors::add(Side side, Device device, DType dtype, const Shape& shape, int content,
                        std::uint64_t key, int slices) {
  const Tensor& tensor =
      tensors_.emplace_back(Tensor::empty(device, dtype, shape, options_.backend));
  const std::uint64_t each = tensor.bytes() / slices;
  for (int slice = 0; slice < slices; ++slice) {
    (side == Side::input ? inputs_ : outputs_)
        .push_back({device, static_cast<std::byte*>(tensor.data()) + slice * each, each, dtype,
                    hash64(salt_, key + slice), content, ranks_});
  }
  return tensor;
}

void TestTensors::fill() const {
  for (const TestPattern& each : inputs_) write_pattern(each, options_);
  overwrite_outputs();
}

void TestTensors::overwrite_outputs() const {
  for (const TestPattern& each : outputs_) overwrite_pattern(each, options_);
}

std::uint64_t TestTensors::wrong_bytes() const {
  std::uint64_t wrong = 0;
  for (const TestPattern& each : outputs_) wrong += count_wrong_bytes(each, options_);
  return wrong;
}

void drain_queue(Driver& driver, Queue queue, Duration limit) {
  const Status status = poll_for(driver, limit, [&] { return driver.query_stream(queue); });
  if (status.pending()) {
    driver.process().poison(Unrecoverable(std::string(pattern_call) + ": work on " +
                                              to_string(queue.device) + " did not finish in " +
                                              seconds_text(limit) + ". " + restart_remedy,
                                          {queue.device}, 0));
    driver.process().throw_if_poisoned();
  }
  check(driver, status, pattern_call, queue.device);
}

}  // namespace dp::detail::diagnosis
