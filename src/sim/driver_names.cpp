#include <array>

#include "sim_driver.hpp"

namespace dp::detail::simulation {
namespace {

struct CodeName {
  int code;
  const char* text;
};

constexpr std::array<CodeName, 22> cuda_names{{
    {0, "cudaSuccess: no error"},
    {1, "cudaErrorInvalidValue: invalid argument"},
    {2, "cudaErrorMemoryAllocation: out of memory"},
    {3, "cudaErrorInitializationError: initialization error"},
    {35, "cudaErrorInsufficientDriver: the driver is missing or older than the runtime"},
    {46, "cudaErrorDevicesUnavailable: the device is busy or unavailable"},
    {100, "cudaErrorNoDevice: no CUDA-capable device is detected"},
    {101, "cudaErrorInvalidDevice: invalid device ordinal"},
    {205, "cudaErrorMapBufferObjectFailed: mapping of buffer object failed"},
    {209, "cudaErrorNoKernelImageForDevice: no kernel image is available for the device"},
    {217, "cudaErrorPeerAccessUnsupported: peer access is not supported between these devices"},
    {304, "cudaErrorOperatingSystem: an operating system call failed"},
    {400, "cudaErrorInvalidResourceHandle: invalid resource handle"},
    {600, "cudaErrorNotReady: device not ready"},
    {700, "cudaErrorIllegalAddress: an illegal memory access was encountered"},
    {704, "cudaErrorPeerAccessAlreadyEnabled: peer access is already enabled"},
    {705, "cudaErrorPeerAccessNotEnabled: peer access has not been enabled"},
    {711, "cudaErrorTooManyPeers: peer mapping resources exhausted"},
    {802, "cudaErrorSystemNotReady: system not yet initialized"},
    {803, "cudaErrorSystemDriverMismatch: the kernel module and the driver library differ"},
    {900, "cudaErrorStreamCaptureUnsupported: not permitted while the stream is capturing"},
    {999, "cudaErrorUnknown: unknown error"},
}};

constexpr std::array<CodeName, 7> nccl_names{{
    {0, "ncclSuccess: no error"},
    {1, "ncclUnhandledCudaError: unhandled cuda error"},
    {2, "ncclSystemError: unhandled system error"},
    {3, "ncclInternalError: internal error"},
    {4, "ncclInvalidArgument: invalid argument"},
    {5, "ncclInvalidUsage: invalid usage"},
    {7, "ncclInProgress: operation in progress"},
}};

}  // namespace

std::string SimDriver::describe(Status status) {
  using Names = gsl::span<const CodeName>;
  for (const CodeName& name : status.api == Status::Api::cuda ? Names(cuda_names) : nccl_names) {
    if (name.code == status.code) return name.text;
  }
  return "unrecognized error code";
}

}  // namespace dp::detail::simulation
