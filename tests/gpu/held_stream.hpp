#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <thread>

#include "bench_top.hpp"

namespace dp::gpu_test {

/// Keeps a stream busy for as long as it lives, but for ten seconds at most.
class HeldStream {
 public:
  explicit HeldStream(Stream stream) : stream_(stream) {
    REQUIRE(cudaLaunchHostFunc(stream, hold, &released_) == cudaSuccess);
  }
  HeldStream(const HeldStream&) = delete;
  HeldStream& operator=(const HeldStream&) = delete;
  ~HeldStream() {
    released_ = true;
    cudaStreamSynchronize(stream_);
  }

 private:
  static void hold(void* flag) {
    const auto limit = std::chrono::steady_clock::now() + 10s;
    while (!*static_cast<std::atomic<bool>*>(flag) && std::chrono::steady_clock::now() < limit) {
      std::this_thread::sleep_for(1ms);
    }
  }

  Stream stream_;
  std::atomic<bool> released_{false};
};

}  // namespace dp::gpu_test
