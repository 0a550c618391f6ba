#pragma once

#include <array>
#include <cstdint>

#include "dp/detail/protocol/memory.hpp"

namespace dp::detail::protocol {

/// What the vector with this number adds to a checksum: each word times an odd weight. One wrong
/// word always changes the sum, and other damage does but for a chance of about 2^-31.
DP_DETAIL_HOST_DEVICE inline std::uint64_t checksum_at(Vector vector, std::uint32_t number) {
  std::uint32_t weight = hash32(number) | 1;
  std::uint64_t sum = 0;
  for (const std::uint32_t word : recast<std::array<std::uint32_t, 4>>(vector)) {
    sum += std::uint64_t{word} * weight;
    weight *= 0x2c1b3c6dU;
  }
  return sum;
}

/// More would spill registers, and gain no bandwidth.
inline constexpr unsigned batch_size = 4;

/// The vectors that a thread has in hand: those `stride` apart from `first`, as far as they lie
/// before `end`. It loads all before it uses any, or it would wait out each load's latency alone.
template <unsigned Size>
struct Batch {
  unsigned first;
  unsigned stride;
  unsigned end;
  std::array<Vector, Size> vectors{};

  DP_DETAIL_HOST_DEVICE unsigned number(unsigned k) const { return first + k * stride; }
  /// Where it lies in an array. Unlike its number, the compiler knows that this does not wrap.
  template <class T>
  DP_DETAIL_HOST_DEVICE T* at(T* array, unsigned k) const {
    return array + first + std::size_t{k} * stride;
  }
  DP_DETAIL_HOST_DEVICE bool has(unsigned k) const { return k == 0 || number(k) < end; }

  /// Calls `use(k)` for each of them.
  template <class Use>
  DP_DETAIL_HOST_DEVICE void each(Use use) const {
    DP_DETAIL_UNROLLED
    for (unsigned k = 0; k < Size; ++k) {
      if (!has(k)) break;
      use(k);
    }
  }
  /// Calls `use(number, vector)` from only one place in the code, for a `use` that is long.
  template <class Use>
  DP_DETAIL_HOST_DEVICE void in_turn(Use use) {
    DP_DETAIL_ROLLED
    for (unsigned k = 0; k < Size; ++k) {
      // The rotation keeps the vectors in registers.
      Vector vector = vectors[0];
      if (has(k)) use(number(k), vector);
      for (unsigned next = 1; next < Size; ++next) vectors[next - 1] = vectors[next];
      vectors[Size - 1] = vector;
    }
  }

  // These four do as the Block's do, on an array.
  template <class Block>
  DP_DETAIL_HOST_DEVICE void read(Block& block, const Vector* from) {
    each([&](unsigned k) { vectors[k] = block.read(at(from, k)); });
  }
  template <class Block>
  DP_DETAIL_HOST_DEVICE void load(Block& block, const Vector* from) {
    each([&](unsigned k) { vectors[k] = block.load(at(from, k)); });
  }
  template <class Block>
  DP_DETAIL_HOST_DEVICE void write(Block& block, Vector* to) const {
    each([&](unsigned k) { block.write(at(to, k), vectors[k]); });
  }
  template <class Block>
  DP_DETAIL_HOST_DEVICE void store(Block& block, Vector* to) const {
    each([&](unsigned k) { block.store(at(to, k), vectors[k]); });
  }

  /// `offset` is added to their numbers.
  DP_DETAIL_HOST_DEVICE std::uint64_t checksum(std::uint32_t offset = 0) const {
    std::uint64_t sum = 0;
    each([&](unsigned k) { sum += checksum_at(vectors[k], offset + number(k)); });
    return sum;
  }
};

/// Calls `use` with each Batch of the vectors from `first` up to `end`, in steps of `stride`.
template <unsigned Size = batch_size, class Use>
DP_DETAIL_HOST_DEVICE void in_batches(std::uint64_t first, std::uint64_t end, unsigned stride,
                                      Use use) {
  Batch<Size> batch{static_cast<unsigned>(first), stride, static_cast<unsigned>(end)};
  DP_DETAIL_ROLLED
  for (; batch.first < batch.end; batch.first += Size * stride) use(batch);
}

}  // namespace dp::detail::protocol
