#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <stdexcept>
#include <vector>

// What the program has with NCCL and with dp alike: its own pointers and streams.

inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

struct Layer {
  float* weights;
  float* gradients;
  std::size_t count;
};

struct Gpu {
  int device;
  cudaStream_t stream;
  std::vector<Layer> layers;
};

/// Queues the work that leaves this step's gradients.
void backward(const Gpu& gpu, int rank, int step);

// Each of these broadcasts the weights, and then sums the gradients at every step.
void one_thread_with_nccl(const std::vector<Gpu>& gpus, const std::vector<int>& devices, int steps);
void one_thread_with_dp(const std::vector<Gpu>& gpus, const std::vector<int>& devices, int steps);
void threads_with_nccl(const std::vector<Gpu>& gpus, const std::vector<int>& devices, int steps);
void threads_with_dp(const std::vector<Gpu>& gpus, const std::vector<int>& devices, int steps);
