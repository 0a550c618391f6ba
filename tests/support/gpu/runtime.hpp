#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

#include "dp/device.hpp"

namespace dp::test {

inline void throw_on(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(call) + " gave " + cudaGetErrorName(status));
}

/// Makes a GPU current for a scope. The host leaves the current one.
class CurrentGpu {
 public:
  explicit CurrentGpu(Device device) {
    throw_on(cudaGetDevice(&previous_), "cudaGetDevice");
    if (!device.is_host()) throw_on(cudaSetDevice(device.ordinal()), "cudaSetDevice");
  }
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu() { cudaSetDevice(previous_); }

 private:
  int previous_ = 0;
};

}  // namespace dp::test
