#include "checksum.cuh"
#include "dp/detail/values/arithmetic.hpp"
#include "dp/detail/values/projection.hpp"
#include "vector_reader.cuh"

namespace dp::detail::gpu {
namespace {

/// Each thread takes this many bytes in a row, and a block's threads follow each other.
constexpr unsigned thread_bytes = tile_bytes / block_threads;
static_assert(thread_bytes == least_projected_bytes && most_projected_bytes <= tile_bytes);

template <class T>
__global__ void __launch_bounds__(block_threads) project_tiles(const TiledArguments arguments) {
  constexpr unsigned count = thread_bytes / sizeof(T);
  const SummedRecord range = record_of_tile<SummedRecord>(arguments, blockIdx.x);
  const std::uint64_t at =
      std::uint64_t{blockIdx.x - range.first_tile} * tile_bytes + threadIdx.x * thread_bytes;
  const std::uint64_t address =
      range.from + ((range.flags & from_scratch) != 0 ? arguments.scratch : 0) + at;
  const std::uint64_t first = (range.position + at) / sizeof(T);

  Projection own;
  const auto add = [&](T element, unsigned i) {
    own.add(static_cast<Accumulator<T>>(element), first + i);
  };
  if (at + thread_bytes <= range.bytes && address % 16 == 0) {
    uint4 vectors[thread_vectors];
#pragma unroll
    for (unsigned k = 0; k < thread_vectors; ++k) vectors[k] = load_at<uint4>(address + 16 * k);
    T elements[count];
    memcpy(elements, vectors, sizeof elements);
#pragma unroll
    for (unsigned i = 0; i < count; ++i) add(elements[i], i);
  } else {
    for (unsigned i = 0; i < count && at + i * sizeof(T) < range.bytes; ++i) {
      add(reinterpret_cast<const T*>(address)[i], i);
    }
  }

  const auto threads = static_cast<unsigned>(arguments.block_bytes / thread_bytes);
  for (unsigned gap = 1; gap < min(threads, warp_threads); gap *= 2) {
    own.sum += __shfl_xor_sync(~0U, own.sum, gap);
    own.squares += __shfl_xor_sync(~0U, own.squares, gap);
  }
  __shared__ double2 warps[block_threads / warp_threads];
  if (threadIdx.x % warp_threads == 0) warps[threadIdx.x / warp_threads] = {own.sum, own.squares};
  __syncthreads();
  if (threadIdx.x % threads != 0 || at >= range.bytes) return;
  for (unsigned warp = 1; warp < threads / warp_threads; ++warp) {
    own.sum += warps[threadIdx.x / warp_threads + warp].x;
    own.squares += warps[threadIdx.x / warp_threads + warp].y;
  }
  reinterpret_cast<Projection*>(arguments.results + range.word)[at / arguments.block_bytes] = own;
}

template <class T>
const void* projection_for() {
  return reinterpret_cast<const void*>(&project_tiles<T>);
}

}  // namespace

const void* project_kernel(DType dtype) noexcept {
  switch (dtype) {
    case DType::float16:
      return projection_for<Float16>();
    case DType::bfloat16:
      return projection_for<BFloat16>();
    case DType::float32:
      return projection_for<float>();
    case DType::float64:
      return projection_for<double>();
    default:
      return nullptr;
  }
}

}  // namespace dp::detail::gpu
