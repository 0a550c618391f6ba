#pragma once

// The names that the manual's snippets leave to the reader.

#include <cassert>
#include <catch2/catch_test_macros.hpp>
#include <iostream>
#include <vector>

#include "dp/dlpack.hpp"
#include "dp/dp.hpp"
#include "dp/sim.hpp"
#include "support/checked_operation.hpp"

#if DP_TEST_CUDA
#include <nccl.h>
#endif

namespace manual {

using namespace dp::test;
using dp::DType;

struct Network {
  void visit_tensors(dp::Visitor& visit);
};

struct Layer {
  float* gradients;
  std::size_t count;
};

struct Gpu {
  int device;
  dp::Stream stream;
  std::vector<Layer> layers;
};

extern dp::TensorView source, batch, output;
extern dp::TensorList targets, gradients, tensors, batches;
extern dp::Stream stream;
extern dp::Streams streams;
extern float* pointer;
extern void* address;
extern std::vector<float> values;
extern std::vector<int> devices;
extern Network model;
extern dp::sim::Machine machine;
extern Gpu gpu;
extern std::vector<Gpu> gpus;
extern dp::Rank rank;
extern int n, steps;
extern DLManagedTensorVersioned* managed;

#if DP_TEST_CUDA
extern ncclComm_t comm;
extern std::vector<ncclComm_t> comms;
#endif

void train();
void update(const dp::TensorView& weights, const dp::TensorView& gradient, dp::Stream on);
void forward_and_backward(Network& replica, const dp::TensorView& part);
void optimizer_step(Network& network);
template <class Which>
void backward(const Gpu& on, const Which& which, int step);

}  // namespace manual
