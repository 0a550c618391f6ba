#pragma once

/// Marks a function that the kernels and the host share.
#ifdef __CUDACC__
#define DP_DETAIL_HOST_DEVICE __host__ __device__
#else
#define DP_DETAIL_HOST_DEVICE
#endif
