#include <nccl.h>

#include <future>

#include "model.hpp"

static void check(ncclResult_t result) {
  if (result != ncclSuccess) throw std::runtime_error(ncclGetErrorString(result));
}

void one_thread_with_nccl(const std::vector<Gpu>& gpus, const std::vector<int>& devices,
                          int steps) {
  const int n = static_cast<int>(gpus.size());
  std::vector<ncclComm_t> comms(n);
  check(ncclCommInitAll(comms.data(), n, devices.data()));

  check(ncclGroupStart());
  for (int i = 0; i < n; ++i) {
    for (const Layer& l : gpus[i].layers) {
      check(ncclBcast(l.weights, l.count, ncclFloat, 0, comms[i], gpus[i].stream));
    }
  }
  check(ncclGroupEnd());

  for (int step = 0; step < steps; ++step) {
    for (int i = 0; i < n; ++i) backward(gpus[i], i, step);
    check(ncclGroupStart());
    for (int i = 0; i < n; ++i) {
      for (const Layer& l : gpus[i].layers) {
        check(ncclAllReduce(l.gradients, l.gradients, l.count, ncclFloat, ncclSum, comms[i],
                            gpus[i].stream));
      }
    }
    check(ncclGroupEnd());
  }
  for (const Gpu& gpu : gpus) check(cudaStreamSynchronize(gpu.stream));
  for (ncclComm_t comm : comms) check(ncclCommDestroy(comm));
}

static void train(ncclComm_t comm, const Gpu& gpu, int rank, int steps) {
  check(cudaSetDevice(gpu.device));
  check(ncclGroupStart());
  for (const Layer& l : gpu.layers) {
    check(ncclBcast(l.weights, l.count, ncclFloat, 0, comm, gpu.stream));
  }
  check(ncclGroupEnd());

  for (int step = 0; step < steps; ++step) {
    backward(gpu, rank, step);
    check(ncclGroupStart());
    for (const Layer& l : gpu.layers) {
      check(ncclAllReduce(l.gradients, l.gradients, l.count, ncclFloat, ncclSum, comm, gpu.stream));
    }
    check(ncclGroupEnd());
  }
  check(cudaStreamSynchronize(gpu.stream));
}

void threads_with_nccl(const std::vector<Gpu>& gpus, const std::vector<int>& devices, int steps) {
  const int n = static_cast<int>(gpus.size());
  std::vector<ncclComm_t> comms(n);
  check(ncclCommInitAll(comms.data(), n, devices.data()));
  std::vector<std::future<void>> threads(n);
  for (int i = 0; i < n; ++i) {
    threads[i] = std::async(std::launch::async, [&, i] { train(comms[i], gpus[i], i, steps); });
  }
  for (std::future<void>& thread : threads) thread.get();
  for (ncclComm_t comm : comms) check(ncclCommDestroy(comm));
}
