#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace dp::bench {

/// Test data, as a function of a byte's position. Read as any dtype it holds ordinary numbers.
/// Each element is zero in all shares but one, so the shares add up to the whole without rounding.
struct Pattern {
  std::uint64_t start = 0;  ///< The position of the first byte.
  int share = 0;            ///< Negative for bytes that no share holds.
  int shares = 1;
};

struct Span {
  unsigned char* data;
  std::uint64_t bytes;
  std::uint64_t position;
};

/// On the default stream: writes the pattern, or with `wrong` adds the bytes that differ to it.
cudaError_t launch_pattern(const Span* spans, unsigned count, std::uint64_t largest,
                           Pattern pattern, unsigned long long* wrong);

/// Reads memory that is aligned to 16 bytes and holds the pattern, and writes nothing.
cudaError_t launch_read(void* data, std::uint64_t bytes, cudaStream_t stream);

/// cub::DeviceMemcpy::Batched, with its arguments.
cudaError_t cub_batched(void* temporary, std::size_t& temporary_bytes, void** from, void** to,
                        std::uint32_t* sizes, std::uint32_t count, cudaStream_t stream);

}  // namespace dp::bench
