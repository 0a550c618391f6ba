#include <nvml.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <gsl/util>

#include "burn_kernel.hpp"
#include "cuda_driver.hpp"
#include "guards.hpp"
#include "symbols.hpp"

namespace dp::detail::gpu {
namespace {

/// Calls NVML by name, since any of its functions may be missing or unsupported.
class NvmlCalls {
 public:
  explicit NvmlCalls(void* library) : library_(library) {}

  template <class... Arguments>
  nvmlReturn_t call(const char* name, Arguments... arguments) const {
    nvmlReturn_t (*function)(Arguments...) = nullptr;
    if (!find_symbol(library_, name, function)) return NVML_ERROR_FUNCTION_NOT_FOUND;
    return function(arguments...);
  }
  template <class... Arguments>
  bool ok(const char* name, Arguments... arguments) const {
    return call(name, arguments...) == NVML_SUCCESS;
  }
  int number(const char* name, nvmlDevice_t device) const {
    unsigned value = 0;
    return ok(name, device, &value) ? static_cast<int>(value) : 0;
  }
  template <class... Arguments>
  std::string text(const char* name, Arguments... arguments) const {
    std::array<char, 128> buffer{};
    return ok(name, arguments..., buffer.data(), unsigned{buffer.size() - 1}) ? buffer.data() : "";
  }
  std::string explain(nvmlReturn_t result) const {
    const char* (*describe)(nvmlReturn_t) = nullptr;
    return "NVML gave error " + std::to_string(result) +
           (find_symbol(library_, "nvmlErrorString", describe)
                ? std::string(": ") + describe(result)
                : "");
  }

 private:
  void* library_;
};

void read_card_processes(const NvmlCalls& api, nvmlDevice_t device, Card& card) {
  struct Process {  // The layout of versions 2 and 3, which old headers lack.
    unsigned pid;
    unsigned long long bytes;
    std::array<unsigned, 2> instances;
  };
  for (const std::string kind : {"Compute", "Graphics"}) {
    const std::string name = "nvmlDeviceGet" + kind + "RunningProcesses_v";
    std::vector<Process> list(1024);
    unsigned count = 512;
    if (!api.ok((name + "3").c_str(), device, &count, list.data())) {
      count = 512;
      if (!api.ok((name + "2").c_str(), device, &count, list.data())) continue;
    }
    card.processes_known = true;
    for (unsigned i = 0; i < count; ++i) {
      if (list[i].pid == static_cast<unsigned>(::getpid())) continue;
      card.processes.push_back(list[i].pid);
      if (list[i].bytes != ~0ULL) card.process_bytes += list[i].bytes;
    }
  }
}

Card read_card(const NvmlCalls& api, unsigned index) {
  Card card;
  nvmlDevice_t device{};
  if (const nvmlReturn_t result = api.call("nvmlDeviceGetHandleByIndex_v2", index, &device)) {
    // A scheduler withholds the GPUs of other jobs in this way.
    if (result != NVML_ERROR_NO_PERMISSION) card.problem = api.explain(result);
    return card;
  }
  card.name = api.text("nvmlDeviceGetName", device);
  if (nvmlPciInfo_t pci{}; api.ok("nvmlDeviceGetPciInfo_v3", device, &pci)) card.bus_id = pci.busId;
  unsigned mig = 0;
  unsigned pending = 0;
  card.mig = api.ok("nvmlDeviceGetMigMode", device, &mig, &pending) && mig != 0;
  card.exclusive = api.number("nvmlDeviceGetComputeMode", device) != NVML_COMPUTEMODE_DEFAULT;
  card.width = api.number("nvmlDeviceGetCurrPcieLinkWidth", device);
  card.max_width = api.number("nvmlDeviceGetMaxPcieLinkWidth", device);
  if (nvmlBAR1Memory_t bar{}; api.ok("nvmlDeviceGetBAR1MemoryInfo", device, &bar)) {
    card.bar1_bytes = bar.bar1Total;
    card.bar1_used = bar.bar1Used;
  }
  card.power_limit_watts = api.number("nvmlDeviceGetEnforcedPowerLimit", device) / 1000;
  read_card_processes(api, device, card);
  return card;
}

/// With links followed, since the real name holds the version.
std::string library_of(const void* symbol) {
  Dl_info home{};
  if (symbol == nullptr || dladdr(symbol, &home) == 0 || home.dli_fname == nullptr) return "";
  std::error_code error;
  const std::filesystem::path real = std::filesystem::canonical(home.dli_fname, error);
  return error ? home.dli_fname : real.string();
}

}  // namespace

bool CudaDriver::was_forked() { return forked(); }

CardList CudaDriver::cards() {
  CardList list;
  if (const Libcuda* api = libcuda()) {
    list.driver_path = library_of(reinterpret_cast<const void*>(api->count_devices));
  }
  list.runtime_path = library_of(dlsym(RTLD_DEFAULT, "cudaRuntimeGetVersion"));
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    list.problem = "libnvidia-ml.so.1 cannot be loaded";
    return list;
  }
  const NvmlCalls api(library);
  if (const nvmlReturn_t result = api.call("nvmlInit_v2")) {
    list.problem = api.explain(result);
    return list;
  }
  const auto shut_down = gsl::finally([&api] { api.call("nvmlShutdown"); });
  list.driver_release = api.text("nvmlSystemGetDriverVersion");
  unsigned count = 0;
  if (const nvmlReturn_t result = api.call("nvmlDeviceGetCount_v2", &count)) {
    list.problem = api.explain(result);
  }
  for (unsigned index = 0; index < count; ++index) list.cards.push_back(read_card(api, index));
  return list;
}

Status CudaDriver::burn(Queue queue, Duration time) {
  return on_device(queue.device, [&] {
    int processors = 0;
    if (const cudaError_t error = cudaDeviceGetAttribute(
            &processors, cudaDevAttrMultiProcessorCount, queue.device.ordinal())) {
      return Status::cuda(error, "cudaDeviceGetAttribute");
    }
    // Enough to fill the arithmetic units, and few enough to leave room for a transfer's kernels.
    BurnArguments arguments{static_cast<std::uint64_t>(time.count()), nullptr};
    void* argument = &arguments;
    return Status::cuda(cudaLaunchKernel(burn_kernel(), dim3(2 * processors), dim3(256), &argument,
                                         0, native(queue.stream)),
                        "cudaLaunchKernel");
  });
}

}  // namespace dp::detail::gpu
