#include <cub/version.cuh>
#if CUB_VERSION >= 200100
#include <cub/device/device_memcpy.cuh>
#endif

#include "kernels.hpp"

namespace dp::bench {

#if CUB_VERSION >= 200100
cudaError_t cub_batched(void* temporary, std::size_t& temporary_bytes, void** from, void** to,
                        std::uint32_t* sizes, std::uint32_t count, cudaStream_t stream) {
  return cub::DeviceMemcpy::Batched(temporary, temporary_bytes, from, to, sizes, count, stream);
}
#else
cudaError_t cub_batched(void*, std::size_t&, void**, void**, std::uint32_t*, std::uint32_t,
                        cudaStream_t) {
  return cudaErrorNotSupported;
}
#endif

}  // namespace dp::bench
