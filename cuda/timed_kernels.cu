// The kernels that run for a given time.

#include "kernels.hpp"

namespace dp::detail::gpu {
namespace {

constexpr int burn_chains = 8;

__device__ std::uint64_t wall_nanoseconds() {
  std::uint64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__global__ void burn_for(const BurnArguments arguments) {
  float values[burn_chains];
#pragma unroll
  for (int i = 0; i < burn_chains; ++i) values[i] = 1e-4F * (threadIdx.x * burn_chains + i);
  // x * x - 1.9 is chaotic and bounded, so the bits keep flipping, which is what draws power.
  for (const std::uint64_t start = wall_nanoseconds();
       wall_nanoseconds() - start < arguments.nanoseconds;) {
#pragma unroll 16
    for (int round = 0; round < 1024; ++round) {
#pragma unroll
      for (int i = 0; i < burn_chains; ++i) values[i] = fmaf(values[i], values[i], -1.9F);
    }
  }
  if (arguments.sink == nullptr) return;
#pragma unroll
  for (int i = 0; i < burn_chains; ++i) arguments.sink[i] = values[i];
}

__global__ void count_slices(const SliceClockArguments arguments) {
  // A step takes microseconds, and another program's time slice milliseconds.
  constexpr std::uint64_t longest_step = 100'000;
  volatile SliceClockState& state = *arguments.state;
  const std::uint64_t start = wall_nanoseconds();
  state.running = arguments.launch;
  for (std::uint64_t last = start, own = state.nanoseconds;
       state.wanted == arguments.launch && last - start < arguments.limit_nanoseconds;) {
    const std::uint64_t now = wall_nanoseconds();
    if (now - last < longest_step) own += now - last;
    state.nanoseconds = own;
    last = now;
  }
}

}  // namespace

const void* slice_clock_kernel() noexcept { return reinterpret_cast<const void*>(&count_slices); }
const void* burn_kernel() noexcept { return reinterpret_cast<const void*>(&burn_for); }

}  // namespace dp::detail::gpu
