#include "checksum.cuh"
#include "vector_reader.cuh"

namespace dp::detail::gpu {
namespace {

/// The head and the tail are each shorter than this.
constexpr unsigned edge_threads = 32;

/// This thread's part. `tile` counts from the range's first.
__device__ __forceinline__ std::uint64_t checksum_of_tile(const SummedRecord& range,
                                                          unsigned tile) {
  const std::uint64_t start = std::uint64_t{tile} * tile_bytes;
  const VectorReader reader(range.from, range.bytes, static_cast<unsigned>(0 - range.position) % 16,
                            16);

  // A thread's vectors lie whole rows apart, so they share their columns.
  static_assert(block_threads * 4 % checksum_columns == 0);
  const std::uint64_t body = range.position + reader.head() + start;
  const uint4 columns = column_weights(body + threadIdx.x * 16);
  std::uint64_t sum = 0;
  reader.read_tile(tile, [&](unsigned i, uint4 vector) {
    sum += checksum_in_row(vector, body + i * 16, columns);
  });

  const bool in_head = threadIdx.x < edge_threads;
  const std::uint64_t edge = in_head ? threadIdx.x : reader.tail() + (threadIdx.x - edge_threads);
  if (in_head ? tile == 0 && edge < reader.head()
              : start + tile_bytes >= range.bytes && edge < range.bytes) {
    sum += checksum_of(load_at<unsigned char>(range.from + edge), range.position + edge);
  }
  return sum;
}

// With fewer blocks on a multiprocessor its memory is not kept busy. Turing has threads for four.
#if __CUDA_ARCH__ == 750
constexpr int resident_blocks = 4;
#else
constexpr int resident_blocks = 5;
#endif

__global__ void __launch_bounds__(block_threads, resident_blocks)
    checksum_tiles(const TiledArguments arguments) {
  unsigned tile = blockIdx.x * checksum_block_tiles;
  const unsigned end = min(tile + checksum_block_tiles, static_cast<unsigned>(arguments.tiles));
  while (tile < end) {
    SummedRecord range = record_of_tile<SummedRecord>(arguments, tile);
    if ((range.flags & from_scratch) != 0) range.from += arguments.scratch;
    std::uint64_t sum = 0;
#pragma unroll 1
    do {
      sum += checksum_of_tile(range, tile - range.first_tile);
    } while (++tile < end && std::uint64_t{tile - range.first_tile} * tile_bytes < range.bytes);
    add_up(sum, arguments.results + range.word);
  }
}

}  // namespace

const void* checksum_kernel() noexcept { return reinterpret_cast<const void*>(&checksum_tiles); }

}  // namespace dp::detail::gpu
