#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "data.hpp"
#include "gpu.hpp"
#include "shared_library.hpp"
#include "table.hpp"

#if __has_include(<cublas_v2.h>)
#include <cublas_v2.h>
#endif

namespace dp::bench {

#ifdef CUBLAS_VER_MAJOR

/// cuBLAS multiplies a float16 matrix by the identity, so the result can be checked exactly.
class MatrixProducts {
 public:
  MatrixProducts(Device device, Stream stream) : device_(device), stream_(stream) {
    // It is loaded only now, so that the other benchmarks run without it.
    const std::string file = "libcublas.so." + std::to_string(CUBLAS_VER_MAJOR);
    const detail::gpu::SharedLibrary library(file.c_str());
    decltype(&cublasCreate_v2) create = nullptr;
    decltype(&cublasDestroy_v2) destroy = nullptr;
    decltype(&cublasSetStream_v2) set_stream = nullptr;
    if (!library.find("cublasCreate_v2", create) || !library.find("cublasDestroy_v2", destroy) ||
        !library.find("cublasSetStream_v2", set_stream) ||
        !library.find("cublasSgemmEx", multiply_)) {
      throw Skip(file + " could not be loaded");
    }
    matrices_ = arena_.flat_on_each({device, device, device}, matrix_bytes, DType::float16);
    std::vector<std::uint16_t> identity(matrix_bytes / 2);
    for (std::size_t i = 0; i < identity.size(); i += order + 1) identity[i] = 0x3c00;
    must(cudaMemcpy(matrices_[1].data(), identity.data(), matrix_bytes, cudaMemcpyHostToDevice),
         "cudaMemcpy");
    for (std::shared_ptr<CUevent_st>& owner : events_) {
      cudaEvent_t event = nullptr;
      must(cudaEventCreate(&event), "cudaEventCreate");
      owner.reset(event, cudaEventDestroy);
    }
    cublasHandle_t handle = nullptr;
    require(create(&handle));
    handle_.reset(handle, destroy);
    require(set_stream(handle, stream));
  }

  Expectation expectation() const { return Expectation::copy({matrices_[0]}, {matrices_[2]}); }

  void enqueue(int times) const {
    const float one = 1;
    const float zero = 0;
    use(device_);
    must(cudaEventRecord(events_[0].get(), stream_), "cudaEventRecord");
    for (int time = 0; time < times; ++time) {
      require(multiply_(handle_.get(), CUBLAS_OP_N, CUBLAS_OP_N, order, order, order, &one,
                        matrices_[0].data(), CUDA_R_16F, order, matrices_[1].data(), CUDA_R_16F,
                        order, &zero, matrices_[2].data(), CUDA_R_16F, order));
    }
    must(cudaEventRecord(events_[1].get(), stream_), "cudaEventRecord");
  }

  /// The GPU's time for the latest enqueue(), which must have finished.
  double microseconds() const {
    float milliseconds = 0;
    must(cudaEventElapsedTime(&milliseconds, events_[0].get(), events_[1].get()),
         "cudaEventElapsedTime");
    return 1e3 * milliseconds;
  }

 private:
  static constexpr int order = 4096;
  static constexpr std::uint64_t matrix_bytes = std::uint64_t{2} * order * order;

  static void require(cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    throw std::runtime_error("cuBLAS gave status " + std::to_string(status));
  }

  Device device_;
  Stream stream_;
  TensorArena arena_;
  TensorList matrices_;
  std::array<std::shared_ptr<CUevent_st>, 2> events_;
  std::shared_ptr<cublasContext> handle_;
  decltype(&cublasSgemmEx) multiply_ = nullptr;
};

#else

struct MatrixProducts {
  MatrixProducts(Device /*device*/, Stream /*stream*/) {
    throw Skip("this was built without cuBLAS's header");
  }
  static Expectation expectation() { return Expectation::copy({}, {}); }
  void enqueue(int /*times*/) const {}
  static double microseconds() { return 0; }
};

#endif

}  // namespace dp::bench
