#include <algorithm>

#include "kernels.hpp"

namespace dp::bench {
namespace {

constexpr unsigned threads = 256;
constexpr unsigned reads_per_thread = 4;

__device__ unsigned scramble(std::uint64_t x) {
  x *= 0x9e3779b97f4a7c15U;
  return static_cast<unsigned>(((x ^ (x >> 29)) * 0xbf58476d1ce4e5b9U) >> 40);
}

__global__ void pattern_kernel(const Span* spans, Pattern pattern, unsigned long long* wrong) {
  const Span span = spans[blockIdx.x];
  unsigned long long differing = 0;
  for (std::uint64_t i = blockIdx.y * threads + threadIdx.x; i < span.bytes;
       i += gridDim.y * threads) {
    // A top byte of 0x3X makes a small normal number in every floating-point format.
    unsigned byte = 0x30 | (scramble(pattern.start + span.position + i) & 0xf);
    if (pattern.share < 0) {
      byte = 0xff;
    } else if (pattern.shares > 1 &&
               static_cast<int>(scramble(i / 16) % pattern.shares) != pattern.share) {
      byte = 0;
    }
    if (wrong == nullptr) {
      span.data[i] = static_cast<unsigned char>(byte);
    } else {
      differing += span.data[i] != byte;
    }
  }
  if (differing != 0) atomicAdd(wrong, differing);
}

__global__ void read_kernel(uint4* data, std::uint64_t count) {
  const std::uint64_t first = std::uint64_t{blockIdx.x} * threads * reads_per_thread + threadIdx.x;
  unsigned bits = 0;
#pragma unroll
  for (unsigned k = 0; k < reads_per_thread; ++k) {
    const uint4 word = first + k * threads < count ? data[first + k * threads] : uint4{};
    bits |= word.x | word.y | word.z | word.w;
  }
  // Never true of the pattern, but it keeps the compiler from dropping the loads.
  if (bits == 0x80808080U) data->x = 0;
}

}  // namespace

cudaError_t launch_pattern(const Span* spans, unsigned count, std::uint64_t largest,
                           Pattern pattern, unsigned long long* wrong) {
  const std::uint64_t most = std::max(1U, std::min(4096U, (1U << 20) / count));
  const auto columns = static_cast<unsigned>(std::min(largest / (32 * threads) + 1, most));
  pattern_kernel<<<dim3(count, columns), threads>>>(spans, pattern, wrong);
  return cudaGetLastError();
}

cudaError_t launch_read(void* data, std::uint64_t bytes, cudaStream_t stream) {
  const std::uint64_t count = bytes / sizeof(uint4);
  const auto blocks = static_cast<unsigned>(count / (threads * reads_per_thread) + 1);
  read_kernel<<<blocks, threads, 0, stream>>>(static_cast<uint4*>(data), count);
  return cudaGetLastError();
}

}  // namespace dp::bench
