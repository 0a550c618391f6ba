#include "cuda_driver.hpp"
#include "dp/detail/driver/handles.hpp"
#include "guards.hpp"
#include "kernels.hpp"

namespace dp::detail::gpu {
namespace {

class CudaSliceClock final : public SliceClock {
 public:
  CudaSliceClock(Driver& driver, Device gpu, Memory memory, const char* call)
      : driver_(driver),
        gpu_(gpu),
        memory_(std::move(memory)),
        stream_(make_stream(driver, gpu, call)),
        state_(new (memory_.data()) SliceClockState{}) {}
  ~CudaSliceClock() override { stop(); }

  std::optional<Duration> start() override {
    if ((state_->wanted == 0 || age() > longest_launch / 2) && !launch().ok()) return {};
    const std::uint64_t before = state_->nanoseconds;
    const Status ticked = poll_for(driver_, longest_launch / 2, [&] {
      const bool ticks = state_->running == launches_ && state_->nanoseconds != before;
      return Status::cuda(ticks ? 0 : cuda_code::not_ready, "cudaLaunchKernel");
    });
    return ticked.ok() ? read() : std::nullopt;
  }

  std::optional<Duration> read() override {
    const std::chrono::nanoseconds time(state_->nanoseconds);
    return age() < longest_launch ? std::optional<Duration>(time) : std::nullopt;
  }

  void stop() noexcept override { state_->wanted = 0; }

 private:
  Duration age() const { return driver_.now() - launched_; }

  Status launch() {
    state_->wanted = ++launches_;
    launched_ = driver_.now();
    const Status status = launch_for(longest_launch);
    // A GPU takes new work during a slice only while some kernel is waiting behind another.
    return status.ok() ? launch_for(Duration::zero()) : status;
  }

  Status launch_for(std::chrono::nanoseconds limit) {
    SliceClockArguments arguments{state_, launches_, static_cast<std::uint64_t>(limit.count())};
    void* argument = &arguments;
    return call_on(gpu_, "cudaLaunchKernel", [&] {
      return cudaLaunchKernel(slice_clock_kernel(), dim3(1), dim3(1), &argument, 0,
                              native(stream_.get()));
    });
  }

  Driver& driver_;
  Device gpu_;
  Memory memory_;  // Its free waits for the kernel.
  OwnedStream stream_;
  volatile SliceClockState* state_;
  std::uint64_t launches_ = 0;
  Duration launched_{};
};

}  // namespace

std::unique_ptr<SliceClock> CudaDriver::slice_clock(Device gpu, const char* call) {
  Memory memory = Memory::try_allocate(*this, Device::host(), sizeof(SliceClockState), call);
  if (!memory) return nullptr;
  return std::make_unique<CudaSliceClock>(*this, gpu, std::move(memory), call);
}

}  // namespace dp::detail::gpu
