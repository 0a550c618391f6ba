#pragma once

#include <cstring>

/// Marks a function that the kernels and the host share.
#ifdef __CUDACC__
#define DP_DETAIL_HOST_DEVICE __host__ __device__
#else
#define DP_DETAIL_HOST_DEVICE
#endif

/// These keep nvcc from unrolling the loop that follows, make it unroll it, and make it inline a
/// long function, whose call would move a kernel's objects from registers to local memory.
#ifdef __CUDA_ARCH__
#define DP_DETAIL_ROLLED _Pragma("unroll 1")
#define DP_DETAIL_UNROLLED _Pragma("unroll")
#define DP_DETAIL_INLINED __forceinline__
#else
#define DP_DETAIL_ROLLED
#define DP_DETAIL_UNROLLED
#define DP_DETAIL_INLINED
#endif

/// Moves the code behind a condition out of the usual path, which a short kernel spends much of its
/// time fetching.
#define DP_DETAIL_RARELY(condition) (__builtin_expect(static_cast<long>(condition), 0) != 0)

namespace dp::detail {

/// The same bits as another type.
template <class To, class From>
DP_DETAIL_HOST_DEVICE To recast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace dp::detail
