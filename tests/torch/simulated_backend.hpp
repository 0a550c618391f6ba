#pragma once

#include <cstdint>

#include "dp/sim.hpp"

// A LibTorch accelerator whose GPUs are those of a simulated machine. Its tensors have real device
// indices and streams, so autograd runs a thread per GPU as it does with CUDA. LibTorch's CPU
// kernels do the arithmetic. It refuses an operation across two GPUs, copies included.

namespace dp::test {

inline constexpr int simulated_gpus = 10;

/// Later tensors lie in this machine's memory. The first call makes it LibTorch's accelerator, and
/// must come before any backward pass.
void simulate_accelerator(const sim::Machine& machine);

/// The bytes that LibTorch's tensors hold on simulated GPUs.
std::int64_t simulated_tensor_bytes();

}  // namespace dp::test
