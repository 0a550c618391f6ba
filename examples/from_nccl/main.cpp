// Runs two training loops as they were written for NCCL (before.cpp) and as they are with dp
// (after.cpp), and checks that all four leave the same bytes.

#include <nccl.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "model.hpp"

namespace {

/// 0, 1, 2 and so on, whose sums are exact in any order. They are pinned, since a copy from other
/// memory may block the thread that NCCL is waiting for.
const float* whole_numbers() {
  static const float* const numbers = [] {
    constexpr std::size_t count = 1 << 20;
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, count * sizeof(float), cudaHostAllocPortable));
    std::iota(static_cast<float*>(memory), static_cast<float*>(memory) + count, 0.0F);
    return static_cast<float*>(memory);
  }();
  return numbers;
}

void write(const Gpu& gpu, float* to, std::size_t count, int first) {
  check(cudaSetDevice(gpu.device));
  check(cudaMemcpyAsync(to, whole_numbers() + first, count * sizeof(float), cudaMemcpyDefault,
                        gpu.stream));
}

Gpu make_gpu(int device) {
  Gpu gpu{device, nullptr, {}};
  check(cudaSetDevice(device));
  check(cudaStreamCreateWithFlags(&gpu.stream, cudaStreamNonBlocking));
  for (const std::size_t count : {9408, 64, 64, 400000, 256, 1000}) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, 2 * count * sizeof(float)));
    gpu.layers.push_back({static_cast<float*>(memory), static_cast<float*>(memory) + count, count});
  }
  return gpu;
}

/// Every weight and gradient after the loop.
template <class Loop>
std::vector<float> outcome(Loop loop, const std::vector<Gpu>& gpus,
                           const std::vector<int>& devices) {
  int first = 0;
  for (const Gpu& gpu : gpus) {
    for (const Layer& l : gpu.layers) write(gpu, l.weights, 2 * l.count, ++first);
  }
  loop(gpus, devices, 3);
  std::vector<float> all;
  for (const Gpu& gpu : gpus) {
    for (const Layer& l : gpu.layers) {
      all.resize(all.size() + 2 * l.count);
      check(cudaMemcpy(&all[all.size() - 2 * l.count], l.weights, 2 * l.count * sizeof(float),
                       cudaMemcpyDefault));
    }
  }
  return all;
}

int compare(const std::vector<int>& devices) {
  std::vector<Gpu> gpus;
  for (const int device : devices) gpus.push_back(make_gpu(device));
  const auto report = [&](const char* name, auto before, auto after) {
    const std::vector<float> a = outcome(before, gpus, devices);
    const std::vector<float> b = outcome(after, gpus, devices);
    const bool same = std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
    std::printf("%s, %zu ranks: NCCL and dp leave %s bytes\n", name, gpus.size(),
                same ? "the same" : "DIFFERENT");
    return same ? 0 : 1;
  };
  const int failures = report("one thread", one_thread_with_nccl, one_thread_with_dp);
  return failures + report("a thread per GPU", threads_with_nccl, threads_with_dp);
}

}  // namespace

void backward(const Gpu& gpu, int rank, int step) {
  for (const Layer& l : gpu.layers) write(gpu, l.gradients, l.count, 10 * step + rank);
}

int main() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) {
    std::puts("This example needs a GPU.");
    return 77;
  }
  std::vector<int> devices(count);
  std::iota(devices.begin(), devices.end(), 0);
  // From 2.30 on, NCCL can be told to run several ranks on one GPU.
  int version = 0;
  if (count == 1 && ncclGetVersion(&version) == ncclSuccess && version >= 23000 &&
      std::getenv("NCCL_MULTI_RANK_GPU_ENABLE") != nullptr) {
    devices.resize(2);
  }
  try {
    return compare(devices);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "from_nccl: %s\n", error.what());
    return 1;
  }
}
