#include <array>

#include "background_call.hpp"
#include "contexts.hpp"
#include "cuda_driver.hpp"
#include "guards.hpp"
#include "numa.hpp"

namespace dp::detail::gpu {
namespace {

Status allocate_here(Device device, std::uint64_t bytes, void*& address) {
  if (!device.is_host()) return Status::cuda(cudaMalloc(&address, bytes), "cudaMalloc");
  return Status::cuda(cudaHostAlloc(&address, bytes, cudaHostAllocPortable), "cudaHostAlloc");
}

Status current_device(int& ordinal) {
  if (inherited_cuda()) return Status::cuda(cuda_code::not_initialised, "cudaGetDevice");
  const LastErrorGuard last_error;
  return Status::cuda(cudaGetDevice(&ordinal), "cudaGetDevice");
}

Status free_now(Device device, void* address) {
  if (device.is_host()) return call_on(device, "cudaFreeHost", cudaFreeHost, address);
  return call_on(device, "cudaFree", cudaFree, address);
}

/// Makes one call, which does not fail on unknown addresses. It names the owner by the driver's
/// number, which may not be the runtime's.
Status classify(const Libcuda& api, const void* address, Location& location) {
  std::array<CUpointer_attribute, 6> questions{
      CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
      CU_POINTER_ATTRIBUTE_CONTEXT,     CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
      CU_POINTER_ATTRIBUTE_RANGE_SIZE,  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  unsigned type = 0;
  unsigned managed = 0;
  CUcontext context = nullptr;
  CUdeviceptr begin = 0;
  std::size_t size = 0;
  int ordinal = 0;
  std::array<void*, 6> answers{&type,  &managed, static_cast<void*>(&context),
                               &begin, &size,    &ordinal};
  if (const CUresult error =
          api.pointer_attributes(static_cast<unsigned>(questions.size()), questions.data(),
                                 answers.data(), reinterpret_cast<CUdeviceptr>(address))) {
    return Status::cuda(error, "cuPointerGetAttributes");
  }
  if (managed != 0) {
    location.kind = MemoryKind::managed;
  } else if (type == CU_MEMORYTYPE_DEVICE) {
    // Pools and mappings belong to a device, and to no context.
    location.kind = context != nullptr ? MemoryKind::device : MemoryKind::device_only;
    location.device = ordinal;
  } else if (type == CU_MEMORYTYPE_HOST) {
    location.kind = MemoryKind::pinned;
  } else {
    return {};
  }
  location.begin = begin;
  location.end = begin + size;
  return {};
}

/// Whether the runtime shows the driver's GPUs, as it does unless a layer above it, such as one
/// that virtualises them, presents others.
bool same_numbering(const Libcuda& api) {
  static const bool same = [&api] {
    int by_driver = 0;
    int by_runtime = 0;
    return api.count_devices(&by_driver) == CUDA_SUCCESS &&
           cudaGetDeviceCount(&by_runtime) == cudaSuccess && by_driver == by_runtime;
  }();
  return same;
}

Status find_owner(const void* address, Location& location) {
  cudaPointerAttributes attributes{};
  const cudaError_t error = cudaPointerGetAttributes(&attributes, address);
  if (error == cudaSuccess) location.device = attributes.device;
  return Status::cuda(error, "cudaPointerGetAttributes");
}

}  // namespace

Status CudaDriver::allocate(Device device, std::uint64_t bytes, void*& address) {
  address = nullptr;
  if (device.is_host() && !first_opened()) {
    // Pinned memory needs a context. Unless dp has opened one, the thread that frees the memory
    // would make another on its own default GPU.
    int ordinal = 0;
    Status status = current_device(ordinal);
    if (status.ok()) status = open(ordinal);
    if (!status.ok()) return status;
  }
  return sparing_last_error(
      [&] { return on_device(device, [&] { return allocate_here(device, bytes, address); }); });
}

Status CudaDriver::release(Device device, void* address, Duration timeout) noexcept {
  if (address == nullptr) return {};
  return free_within(device, device.is_host() ? "cudaFreeHost" : "cudaFree", timeout,
                     [=] { return free_now(device, address); });
}

bool CudaDriver::free_is_stalled(Device device) noexcept {
  return !inherited_cuda() && stalled_frees_.concern(device);
}

Status CudaDriver::locate(const void* address, Location& location) {
  location = {};
  if (inherited_cuda()) return Status::cuda(cuda_code::not_initialised, "cuPointerGetAttributes");
  const Libcuda* api = libcuda();
  if (api == nullptr) return no_libcuda;
  if (const Status status = classify(*api, address, location); !status.ok()) return status;
  if (location.kind != MemoryKind::device && location.kind != MemoryKind::device_only) return {};

  // This runs once per tensor, and asking the runtime as well doubles its cost.
  if (same_numbering(*api)) return {};
  return on_device(Device::host(), [&] { return find_owner(address, location); });
}

bool CudaDriver::is_mapped(Device gpu, const void* address) {
  cudaPointerAttributes attributes{};
  const Status status = sparing_last_error([&] {
    return call_on(gpu, "cudaPointerGetAttributes", cudaPointerGetAttributes, &attributes, address);
  });
  return status.ok() && attributes.devicePointer != nullptr;
}

int CudaDriver::numa_node([[maybe_unused]] Device gpu) {
  int node = -1;
#if CUDART_VERSION >= 12020
  // An older driver refuses the question.
  if (Libnuma::get() == nullptr || !sparing_last_error([&] {
                                      return call_on(gpu, "cudaDeviceGetAttribute",
                                                     cudaDeviceGetAttribute, &node,
                                                     cudaDevAttrHostNumaId, gpu.ordinal());
                                    }).ok()) {
    return -1;
  }
#endif
  return node;
}

void CudaDriver::on_numa_node(int node, const std::function<void()>& job) {
  const PreferredNode preferred(node < 0 ? nullptr : Libnuma::get(), node);
  job();
}

Status CudaDriver::copy(Queue queue, Device to_device, void* to, Device from_device,
                        const void* from, std::uint64_t bytes) {
  const bool local = to_device == queue.device && from_device == queue.device;
  if (local || to_device.is_host() || from_device.is_host()) {
    return call_on(queue.device, "cudaMemcpyAsync", cudaMemcpyAsync, to, from, bytes,
                   cudaMemcpyDefault, native(queue.stream));
  }
  return call_on(queue.device, "cudaMemcpyPeerAsync", cudaMemcpyPeerAsync, to, to_device.ordinal(),
                 from, from_device.ordinal(), bytes, native(queue.stream));
}

}  // namespace dp::detail::gpu
