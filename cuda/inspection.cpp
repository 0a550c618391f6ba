#include <unistd.h>

#include <array>
#include <filesystem>

#include "cuda_driver.hpp"
#include "guards.hpp"
#include "nvml.hpp"

namespace dp::detail::gpu {
namespace {

int nvml_number(const char* name, nvmlDevice_t device) {
  unsigned value = 0;
  return nvml().ok(name, device, &value) ? static_cast<int>(value) : 0;
}

template <class... Arguments>
std::string nvml_text(const char* name, Arguments... arguments) {
  std::array<char, 128> text{};
  return nvml().ok(name, arguments..., text.data(), unsigned{text.size() - 1}) ? text.data() : "";
}

std::string explain_nvml(nvmlReturn_t result) {
  const char* (*describe)(nvmlReturn_t) = nullptr;
  const std::string text = "NVML gave error " + std::to_string(result);
  return nvml().library.find("nvmlErrorString", describe) ? text + ": " + describe(result) : text;
}

void read_card_processes(const Nvml& api, nvmlDevice_t device, Card& card) {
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

template <class... Arguments>
std::optional<std::uint64_t> nvml_count(const char* name, Arguments... arguments) {
  unsigned long long count = 0;
  return nvml().ok(name, arguments..., &count) ? std::optional<std::uint64_t>(count) : std::nullopt;
}

void read_card_errors(const Nvml& api, nvmlDevice_t device, Card& card) {
  if (unsigned replays = 0; api.ok("nvmlDeviceGetPcieReplayCounter", device, &replays))
    card.pcie_replays = replays;
  const auto ecc = [&](nvmlMemoryErrorType_t type) {
    return nvml_count("nvmlDeviceGetTotalEccErrors", device, type, NVML_VOLATILE_ECC);
  };
  card.ecc_corrected = ecc(NVML_MEMORY_ERROR_TYPE_CORRECTED);
  card.ecc_uncorrected = ecc(NVML_MEMORY_ERROR_TYPE_UNCORRECTED);
  unsigned rows = 0;
  unsigned pending = 0;
  unsigned failed = 0;
  card.repair_due = api.ok("nvmlDeviceGetRemappedRows", device, &rows, &rows, &pending, &failed) &&
                    (pending != 0 || failed != 0);
}

void read_card_throttling(nvmlDevice_t device, Card& card) {
  // The names of these bits differ between versions of the header.
  constexpr std::uint64_t hardware = 0x8;
  constexpr std::uint64_t heat = 0x20 | 0x40;
  constexpr std::uint64_t power_brake = 0x80;
  const std::uint64_t reasons =
      nvml_count("nvmlDeviceGetCurrentClocksThrottleReasons", device).value_or(0);
  if ((reasons & heat) != 0) card.throttled_by.emplace_back("heat");
  if ((reasons & power_brake) != 0) card.throttled_by.emplace_back("the supply's power brake");
  if ((reasons & hardware) != 0 && card.throttled_by.empty())
    card.throttled_by.emplace_back("a hardware slowdown");
}

void read_card_nvlinks(const Nvml& api, nvmlDevice_t device, Card& card) {
  for (const unsigned link : active_nvlinks(api, device)) {
    ++card.nvlinks;
    for (const auto counter : {NVML_NVLINK_ERROR_DL_REPLAY, NVML_NVLINK_ERROR_DL_RECOVERY,
                               NVML_NVLINK_ERROR_DL_CRC_FLIT, NVML_NVLINK_ERROR_DL_CRC_DATA}) {
      if (const auto count = nvml_count("nvmlDeviceGetNvLinkErrorCounter", device, link, counter))
        card.nvlink_errors = card.nvlink_errors.value_or(0) + *count;
    }
  }
  enum class State : std::uint8_t { unsupported, not_started, in_progress, completed };
  struct Fabric {  // Headers before CUDA 12 lack it.
    std::array<char, 16> cluster;
    nvmlReturn_t status;
    unsigned clique;
    State state;
  } fabric{};
  if (!api.ok("nvmlDeviceGetGpuFabricInfo", device, &fabric) || fabric.state == State::unsupported)
    return;
  if (fabric.state != State::completed) {
    card.fabric_problem = "has not finished joining it";
  } else if (fabric.status != NVML_SUCCESS) {
    card.fabric_problem = "could not join it: " + explain_nvml(fabric.status);
  }
}

Card read_card(const Nvml& api, unsigned index) {
  Card card;
  nvmlDevice_t device{};
  if (const nvmlReturn_t result = api.call("nvmlDeviceGetHandleByIndex_v2", index, &device)) {
    // A scheduler withholds the GPUs of other jobs in this way.
    if (result != NVML_ERROR_NO_PERMISSION) card.problem = explain_nvml(result);
    return card;
  }
  card.name = nvml_text("nvmlDeviceGetName", device);
  if (nvmlPciInfo_t pci{}; api.ok("nvmlDeviceGetPciInfo_v3", device, &pci)) card.bus_id = pci.busId;
  unsigned mig = 0;
  unsigned pending = 0;
  card.mig = api.ok("nvmlDeviceGetMigMode", device, &mig, &pending) && mig != 0;
  card.exclusive = nvml_number("nvmlDeviceGetComputeMode", device) != NVML_COMPUTEMODE_DEFAULT;
  card.width = nvml_number("nvmlDeviceGetCurrPcieLinkWidth", device);
  card.max_width = nvml_number("nvmlDeviceGetMaxPcieLinkWidth", device);
  card.generation = nvml_number("nvmlDeviceGetCurrPcieLinkGeneration", device);
  card.max_generation = nvml_number("nvmlDeviceGetMaxPcieLinkGeneration", device);
  if (nvmlBAR1Memory_t bar{}; api.ok("nvmlDeviceGetBAR1MemoryInfo", device, &bar)) {
    card.bar1_bytes = bar.bar1Total;
    card.bar1_used = bar.bar1Used;
  }
  card.power_limit_watts = nvml_number("nvmlDeviceGetEnforcedPowerLimit", device) / 1000;
  read_card_processes(api, device, card);
  read_card_errors(api, device, card);
  read_card_throttling(device, card);
  read_card_nvlinks(api, device, card);
  return card;
}

/// The file that holds a symbol, with links followed, since the real name holds the version.
std::string library_of(const void* symbol) {
  const std::string file = SharedLibrary::file_of(symbol);
  std::error_code error;
  const std::filesystem::path real = std::filesystem::canonical(file, error);
  return error ? file : real.string();
}

}  // namespace

CardList CudaDriver::cards() {
  CardList list;
  if (const Libcuda* api = libcuda()) {
    list.driver_path = library_of(reinterpret_cast<const void*>(api->count_devices));
  }
  list.runtime_path = library_of(dlsym(RTLD_DEFAULT, "cudaRuntimeGetVersion"));
  const Nvml& api = nvml();
  if (api.started != NVML_SUCCESS) {
    list.problem = api.library ? explain_nvml(api.started) : "libnvidia-ml.so.1 cannot be loaded";
    return list;
  }
  list.driver_release = nvml_text("nvmlSystemGetDriverVersion");
  unsigned count = 0;
  if (const nvmlReturn_t result = api.call("nvmlDeviceGetCount_v2", &count)) {
    list.problem = explain_nvml(result);
  }
  for (unsigned index = 0; index < count; ++index) list.cards.push_back(read_card(api, index));
  return list;
}

}  // namespace dp::detail::gpu
