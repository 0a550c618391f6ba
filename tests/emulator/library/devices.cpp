// Device numbers. Each one leads to the real device 0, under a bus id and a UUID of its own.

#include "devices.hpp"

#include <algorithm>
#include <cstdio>
#include <map>

#include "errors.hpp"
#include "locked.hpp"
#include "settings.hpp"

namespace dp::emulator {
namespace {

thread_local int current = 0;

struct Owners {
  std::map<const void*, int> by_handle;
};

}  // namespace

bool is_device(int device) { return device >= 0 && device < settings().devices; }

int current_device() { return current; }

void set_owner(const void* handle, int device) { Locked<Owners>()->by_handle[handle] = device; }

int owner_of(const void* handle) {
  const Locked<Owners> owners;
  const auto found = owners->by_handle.find(handle);
  return found == owners->by_handle.end() ? current : found->second;
}

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  const cudaError_t status = DP_RUNTIME(cudaGetDeviceCount)(count);
  if (status == cudaSuccess) *count = settings().devices;
  return status;
}

cudaError_t cudaSetDevice(int device) {
  if (!is_device(device)) return fail(cudaErrorInvalidDevice);
  current = device;
  return DP_RUNTIME(cudaSetDevice)(0);
}

cudaError_t cudaGetDevice(int* device) {
  const cudaError_t status = DP_RUNTIME(cudaGetDevice)(device);
  if (status == cudaSuccess) *device = current;
  return status;
}

cudaError_t cudaInitDevice(int device, unsigned device_flags, unsigned flags) {
  if (!is_device(device)) return fail(cudaErrorInvalidDevice);
  return DP_RUNTIME(cudaInitDevice)(0, device_flags, flags);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!is_device(device)) return fail(cudaErrorInvalidDevice);
  if (const cudaError_t error = DP_RUNTIME(cudaGetDeviceProperties)(properties, 0)) return error;
  properties->pciBusID += device;
  properties->uuid.bytes[15] = static_cast<char>(properties->uuid.bytes[15] + device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (!is_device(device)) return fail(cudaErrorInvalidDevice);
  const cudaError_t status = DP_RUNTIME(cudaDeviceGetAttribute)(value, attribute, 0);
  if (status == cudaSuccess && attribute == cudaDevAttrPciBusId) *value += device;
  // The kernels of so many ranks, which wait for each other, would not all fit otherwise.
  if (status == cudaSuccess && attribute == cudaDevAttrMultiProcessorCount &&
      settings().devices > 8)
    *value = std::max(*value / settings().devices, 1);
  return status;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  cudaDeviceProp gpu{};
  if (const cudaError_t error = cudaGetDeviceProperties(&gpu, device)) return error;
  std::snprintf(text, size, "%04X:%02X:%02X.0", gpu.pciDomainID, gpu.pciBusID, gpu.pciDeviceID);
  return cudaSuccess;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  return DP_DRIVER(cuDevicePrimaryCtxGetState)(0, flags, active);
}

}  // extern "C"
}  // namespace dp::emulator
