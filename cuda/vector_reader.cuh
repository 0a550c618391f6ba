#pragma once

#include <cstdint>

#include "kernels.hpp"

namespace dp::detail::gpu {

template <class T>
__device__ __forceinline__ T load_at(std::uint64_t address) {
  return __ldg(reinterpret_cast<const T*>(address));
}

template <class T>
__device__ __forceinline__ void store_at(std::uint64_t address, T value) {
  *reinterpret_cast<T*>(address) = value;
}

/// `tile` counts from the launch's first.
template <class Record>
__device__ __forceinline__ Record record_of_tile(const TiledArguments& arguments, unsigned tile) {
  const auto* records = static_cast<const Record*>(arguments.records);
  const std::uint32_t* index = arguments.tile_records + (tile >> arguments.index_shift);
  unsigned low = __ldg(index);
  unsigned high = arguments.index_shift == 0 ? low : __ldg(index + 1);
  while (low < high) {
    const unsigned middle = high - (high - low) / 2;
    if (records[middle].first_tile <= tile) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return records[low];
}

/// Splits bytes of any alignment into a head, a body of 16-byte vectors and a tail of less than 32
/// bytes. The body is read with aligned loads, none of which leaves the bytes.
class VectorReader {
 public:
  /// The head is `head` bytes, or `head + step` if the first load would start too early. The step
  /// is a multiple of 16.
  __device__ VectorReader(std::uint64_t address, std::uint64_t bytes, unsigned head, unsigned step)
      : shift_(static_cast<unsigned>(address + head) % 16) {
    if (head < shift_) head += step;
    head_ = bytes < head ? static_cast<unsigned>(bytes) : head;
    first_load_ = address + head - shift_;
    const unsigned outside = head + (16 - shift_) % 16;
    vectors_ = bytes > outside ? (bytes - outside) / 16 : 0;
  }

  __device__ unsigned head() const { return head_; }
  /// The number of the tail's first byte.
  __device__ std::uint64_t tail() const { return head_ + vectors_ * 16; }

  /// Calls `use(i, vector)` for this thread's vectors of a tile, where i counts from the tile's
  /// first. All loads are issued before the first use.
  template <class Use>
  __device__ __forceinline__ void read_tile(unsigned tile, const Use& use) const {
    const std::uint64_t first = std::uint64_t{tile} * tile_vectors;
    if (first >= vectors_) return;
    const auto count =
        static_cast<unsigned>(vectors_ - first < tile_vectors ? vectors_ - first : tile_vectors);
    const uint4* source = reinterpret_cast<const uint4*>(first_load_) + first;
    if (shift_ == 0) {
      read<uint4>(count, use, [source](unsigned i) { return __ldg(source + i); });
    } else if (shift_ == 8) {
      // Packed models are mostly this far out of step, after an int64 scalar.
      const uint2* halves = reinterpret_cast<const uint2*>(source) + 1;
      read<uint4>(count, use, [halves](unsigned i) {
        const uint2 low = __ldg(halves + 2 * i);
        const uint2 high = __ldg(halves + 2 * i + 1);
        return make_uint4(low.x, low.y, high.x, high.y);
      });
    } else {
      // The next vector is the neighbour's load too, so it comes from the cache.
      read<Pair>(
          count, [&](unsigned i, const Pair& pair) { use(i, shifted(pair)); },
          [source](unsigned i) {
            return Pair{__ldg(source + i), __ldg(source + i + 1)};
          });
    }
  }

 private:
  struct Pair {
    uint4 low;
    uint4 high;
  };

  template <class Value, class Use, class Load>
  __device__ __forceinline__ static void read(unsigned count, const Use& use, const Load& load) {
    Value values[thread_vectors];
#pragma unroll
    for (unsigned k = 0; k < thread_vectors; ++k) {
      // Past the end a thread loads the last vector again, which costs less than a branch.
      values[k] = load(min(threadIdx.x + k * block_threads, count - 1));
    }
#pragma unroll
    for (unsigned k = 0; k < thread_vectors; ++k) {
      const unsigned i = threadIdx.x + k * block_threads;
      if (i < count) use(i, values[k]);
    }
  }

  /// The 16 bytes that start `shift_` bytes into a pair. Selects keep the words in registers.
  __device__ __forceinline__ uint4 shifted(const Pair& pair) const {
    unsigned w[8] = {pair.low.x,  pair.low.y,  pair.low.z,  pair.low.w,
                     pair.high.x, pair.high.y, pair.high.z, pair.high.w};
#pragma unroll
    for (unsigned i = 0; i < 6; ++i) w[i] = (shift_ & 8) != 0 ? w[i + 2] : w[i];
#pragma unroll
    for (unsigned i = 0; i < 5; ++i) w[i] = (shift_ & 4) != 0 ? w[i + 1] : w[i];
    const unsigned bits = shift_ % 4 * 8;
    return make_uint4(__funnelshift_r(w[0], w[1], bits), __funnelshift_r(w[1], w[2], bits),
                      __funnelshift_r(w[2], w[3], bits), __funnelshift_r(w[3], w[4], bits));
  }

  unsigned shift_;
  unsigned head_;
  std::uint64_t first_load_;
  std::uint64_t vectors_;
};

}  // namespace dp::detail::gpu
