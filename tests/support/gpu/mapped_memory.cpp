#include "support/gpu/mapped_memory.hpp"

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace dp::test {
namespace {

// Linking the driver would keep the tests from starting on a machine without one.
template <class Function, class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = library ? dlsym(library, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("the driver has no ") + name);
  const CUresult result = reinterpret_cast<Function*>(function)(arguments...);
  if (result != CUDA_SUCCESS) throw std::runtime_error(name + (" gave " + std::to_string(result)));
}
#define DP_CALL_DRIVER(name, ...) call_driver<decltype(name)>(#name, __VA_ARGS__)

}  // namespace

bool can_map_memory(Device device) {
  int count = 0;
  DP_CALL_DRIVER(cuDeviceGetCount, &count);
  if (device.ordinal() >= count) return false;
  int supported = 0;
  DP_CALL_DRIVER(cuDeviceGetAttribute, &supported,
                 CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED, device.ordinal());
  return supported != 0;
}

std::shared_ptr<std::byte> map_memory(Device device, std::uint64_t bytes) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device.ordinal();
  std::size_t page = 0;
  DP_CALL_DRIVER(cuMemGetAllocationGranularity, &page, &properties,
                 CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  const std::size_t size = (bytes + page - 1) / page * page;

  CUmemGenericAllocationHandle handle = 0;
  CUdeviceptr address = 0;
  CUmemAccessDesc access{};
  access.location = properties.location;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  DP_CALL_DRIVER(cuMemCreate, &handle, size, &properties, 0U);
  DP_CALL_DRIVER(cuMemAddressReserve, &address, size, 0U, 0U, 0U);
  DP_CALL_DRIVER(cuMemMap, address, size, 0U, handle, 0U);
  DP_CALL_DRIVER(cuMemSetAccess, address, size, &access, 1U);
  return {reinterpret_cast<std::byte*>(address), [=](std::byte*) {
            DP_CALL_DRIVER(cuMemUnmap, address, size);
            DP_CALL_DRIVER(cuMemRelease, handle);
            DP_CALL_DRIVER(cuMemAddressFree, address, size);
          }};
}

}  // namespace dp::test
