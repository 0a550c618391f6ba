#include "support/gpu/footprint.hpp"

#include <dlfcn.h>
#include <nvml.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <ostream>
#include <sstream>
#include <string>

#include "support/gpu/runtime.hpp"
#include "support/platform.hpp"

namespace dp::test {
namespace {

template <class Function, class... Arguments>
bool ask_nvml(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  void* const function = library ? dlsym(library, name) : nullptr;
  return function && reinterpret_cast<Function*>(function)(arguments...) == NVML_SUCCESS;
}
#define DP_ASK_NVML(name, ...) ask_nvml<decltype(name)>(#name, __VA_ARGS__)

/// 0 if NVML does not list this process.
std::int64_t own_device_bytes() {
  static const bool started = DP_ASK_NVML(nvmlInitWithFlags, 0U);
  unsigned gpus = 0;
  if (!started || !DP_ASK_NVML(nvmlDeviceGetCount_v2, &gpus)) return 0;
  std::int64_t bytes = 0;
  for (unsigned index = 0; index < gpus; ++index) {
    nvmlDevice_t gpu = nullptr;
    std::array<nvmlProcessInfo_t, 256> processes{};
    unsigned count = processes.size();
    if (!DP_ASK_NVML(nvmlDeviceGetHandleByIndex_v2, index, &gpu) ||
        !DP_ASK_NVML(nvmlDeviceGetComputeRunningProcesses_v3, gpu, &count, processes.data())) {
      continue;
    }
    for (unsigned i = 0; i < count; ++i) {
      // An unknown amount has every bit set.
      const auto used = static_cast<std::int64_t>(processes[i].usedGpuMemory);
      if (processes[i].pid == static_cast<unsigned>(getpid()) && used > 0) bytes += used;
    }
  }
  return bytes;
}

std::int64_t all_device_bytes() {
  std::int64_t bytes = 0;
  for (int gpu = 0; gpu < real_gpu_count(); ++gpu) {
    const CurrentGpu current(gpu);
    std::size_t unused = 0;
    std::size_t total = 0;
    throw_on(cudaMemGetInfo(&unused, &total), "cudaMemGetInfo");
    bytes += static_cast<std::int64_t>(total - unused);
  }
  return bytes;
}

std::int64_t shared_mapping_bytes() {
  std::int64_t bytes = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
    char dash = 0;
    std::string rights;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> rights;
    if (rights == "rw-s") bytes += static_cast<std::int64_t>(end - begin);
  }
  return bytes;
}

std::int64_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

}  // namespace

Footprint footprint() {
  const std::int64_t own = own_device_bytes();
  return {own > 0 ? own : all_device_bytes(), own > 0, shared_mapping_bytes(),
          entries_in("/proc/self/task"), entries_in("/proc/self/fd")};
}

std::ostream& operator<<(std::ostream& out, const Footprint& held) {
  return out << held.device_bytes << (held.own_device_bytes ? " own" : " shared")
             << " device bytes, " << held.pinned_bytes << " pinned bytes, " << held.threads
             << " threads, " << held.descriptors << " descriptors";
}

}  // namespace dp::test
