#include "dp/detail/values/checksum_term.hpp"
#include "kernels.hpp"
#include "vector_reader.cuh"

namespace dp::detail::gpu {
namespace {

constexpr unsigned warp_threads = 32;

__device__ std::uint64_t join(unsigned low, unsigned high) {
  return std::uint64_t{high} << 32 | low;
}

/// The term of the word at byte `at`, read byte by byte and padded with zeros.
__device__ std::uint64_t edge_term(const RangeRecord& range, std::uint64_t at) {
  std::uint64_t word = 0;
#pragma unroll
  for (unsigned i = 0; i < 8; ++i) {
    if (at + i < range.bytes) {
      word |= std::uint64_t{load_at<unsigned char>(range.address + at + i)} << (8 * i);
    }
  }
  return checksum_term(word, range.first_word + at / 8);
}

/// Adds every thread's value to `total`, with one atomic for the block.
__device__ void add_up(unsigned long long value, std::uint64_t* total) {
  __shared__ unsigned long long warp_sums[block_threads / warp_threads];
#pragma unroll
  for (unsigned gap = warp_threads / 2; gap > 0; gap /= 2) {
    value += __shfl_down_sync(~0U, value, gap);
  }
  if (threadIdx.x % warp_threads == 0) warp_sums[threadIdx.x / warp_threads] = value;
  __syncthreads();
  if (threadIdx.x != 0) return;
#pragma unroll
  for (unsigned warp = 1; warp < block_threads / warp_threads; ++warp) value += warp_sums[warp];
  atomicAdd(reinterpret_cast<unsigned long long*>(total), value);
}

__global__ void __launch_bounds__(block_threads) checksum_tiles(const TiledArguments arguments) {
  RangeRecord range = record_of_block<RangeRecord>(arguments);
  if ((range.flags & from_scratch) != 0) range.address += arguments.scratch;
  const unsigned tile = blockIdx.x - range.first_tile;
  const std::uint64_t start = std::uint64_t{tile} * tile_bytes;
  // Words count from the range's start, so the head is none or two of them.
  const VectorReader reader(range.address, range.bytes, 0, 16);

  std::uint64_t sum = 0;
  const std::uint64_t first_word = range.first_word + (reader.head() + start) / 8;
  reader.read_tile(tile, [&sum, first_word](unsigned i, uint4 vector) {
    sum += checksum_term(join(vector.x, vector.y), first_word + 2 * i);
    sum += checksum_term(join(vector.z, vector.w), first_word + 2 * i + 1);
  });

  const unsigned at = threadIdx.x * 8;
  if (tile == 0 && at < reader.head()) sum += edge_term(range, at);
  if (start + tile_bytes >= range.bytes && reader.tail() + at < range.bytes) {
    sum += edge_term(range, reader.tail() + at);
  }
  add_up(sum, arguments.sum);
}

}  // namespace

const void* checksum_kernel() noexcept { return reinterpret_cast<const void*>(&checksum_tiles); }

}  // namespace dp::detail::gpu
