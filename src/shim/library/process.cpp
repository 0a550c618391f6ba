#include "shim/library/process.hpp"

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "guards.hpp"
#include "nccl_library.hpp"
#include "values/job_variables.hpp"
#include "values/settings.hpp"

namespace dp::detail::shim {
namespace {

class CudaHost final : public Host {
 public:
  Options options() override { return {}; }

  bool single_process() override {
    const Setting setting("DP_NCCL_LOCAL", "on or off");
    return setting && setting.flag();
  }

  bool stream_mode() override {
    const Setting setting("DP_NCCL_MODE", "blocking or stream");
    if (setting && !setting.is("blocking") && !setting.is("stream")) setting.refuse("is no mode");
    return setting.is("stream");
  }

  std::string job_folder() override {
    const char* folder = std::getenv(job_folder_variable);
    return folder != nullptr ? folder : "";
  }

  /// Most programs never destroy their communicators. A handler that is registered after CUDA's
  /// runs before it, while the kernels' counters can still be read.
  void write_records_at_exit() override {
    [[maybe_unused]] static const int registered = std::atexit([] {
      if (JobRecord::any_in_this_process()) process_shim().write_records();
    });
  }

  /// Does not go through Options, whose own errors it must be able to report.
  void log(std::string_view message) override {
    if (Setting("DP_LOG", "").is_off()) return;
    std::fprintf(stderr, "dp: %.*s\n", static_cast<int>(message.size()), message.data());
  }

  std::optional<Device> current_device() override {
    const gpu::LastErrorGuard last_error;
    int ordinal = 0;
    if (cudaGetDevice(&ordinal) != cudaSuccess) return std::nullopt;
    return Device(ordinal);
  }

  void set_device(Device device) noexcept override {
    const gpu::LastErrorGuard last_error;
    cudaSetDevice(device.ordinal());
  }

  bool reaches_pageable(Device device) override {
    const gpu::LastErrorGuard last_error;
    int reaches = 0;
    cudaDeviceGetAttribute(&reaches, cudaDevAttrPageableMemoryAccess, device.ordinal());
    return reaches != 0;
  }

  /// By handle: a search by name alone would find the shim itself.
  void* find_real(const char* name) override {
    gpu::SharedLibrary library = library_;
    std::string problem;
    if (!library) library = gpu::open_nccl(Setting("DP_NCCL_PATH", "").text(), problem);
    if (library) library_ = library;
    void* function = nullptr;
    library.find(name, function);
    return function;
  }

 private:
  std::atomic<gpu::SharedLibrary> library_{gpu::SharedLibrary()};
};

struct Process {
  CudaHost host;
  Shim shim{host};
};

}  // namespace

Shim& process_shim() noexcept {
  alignas(Process) static std::array<std::byte, sizeof(Process)> storage;
  static Process* const process = new (storage.data()) Process;
  return process->shim;
}

}  // namespace dp::detail::shim
