#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "bench_top.hpp"
#include "held_stream.hpp"

namespace dp::gpu_test {
namespace {

Location location_of(const void* address) {
  Location location;
  must(real_driver().locate(address, location));
  return location;
}

/// Calls a function of the driver API, which the tests do not link.
template <class... Arguments>
bool libcuda_call(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<CUresult (*)(Arguments...)>(dlsym(library, name))(arguments...) ==
         CUDA_SUCCESS;
}

}  // namespace

TEST_CASE("The driver locates device, pinned, managed and pageable memory", "[gpu]") {
  BenchTop top;
  const std::byte* block = top.allocate(1000);
  const Location plain = location_of(block + 999);
  CHECK(plain.kind == MemoryKind::device);
  CHECK(plain.device == top.device);
  CHECK(plain.begin == number_of(block));
  CHECK(plain.end >= number_of(block + 1000));
  CHECK(plain.end < number_of(block + 2000));

  void* pinned = nullptr;
  must(top.driver.allocate(Device::host(), 1000, pinned));
  CHECK(number_of(pinned) % 256 == 0);
  CHECK(location_of(pinned).kind == MemoryKind::pinned);
  CHECK(location_of(pinned).end >= number_of(pinned) + 1000);
  must(top.driver.release(Device::host(), pinned, 10s));

  void* managed = nullptr;
  REQUIRE(cudaMallocManaged(&managed, 1000, cudaMemAttachGlobal) == cudaSuccess);
  CHECK(location_of(managed).kind == MemoryKind::managed);
  CHECK(cudaFree(managed) == cudaSuccess);

  for (const void* address : std::initializer_list<const void*>{&top, nullptr}) {
    CHECK(location_of(address).kind == MemoryKind::pageable);
    CHECK(location_of(address).end == 0);
  }
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE("The driver tells pool memory from cudaMalloc's", "[gpu]") {
  BenchTop top;
  void* pooled = nullptr;
  if (cudaMallocAsync(&pooled, 1000, top.queue.stream) != cudaSuccess) {
    cudaGetLastError();
    SKIP("the GPU has no memory pools");
  }
  top.finish();
  const Location location = location_of(pooled);
  CHECK(location.kind == MemoryKind::device_only);
  CHECK(location.device == top.device);
  CHECK(location.begin <= number_of(pooled));
  CHECK(location.end >= number_of(pooled) + 1000);
  CHECK(cudaFreeAsync(pooled, top.queue.stream) == cudaSuccess);
}

TEST_CASE("The driver gives mapped memory its whole reserved range", "[gpu]") {
  gpu_count();
  const BenchTop top(0);
  constexpr std::size_t size = std::size_t{2} << 20;
  constexpr unsigned long long no_flags = 0;
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
  CUmemGenericAllocationHandle memory = 0;
  if (!libcuda_call("cuMemCreate", &memory, size, &properties, no_flags)) {
    SKIP("the GPU has no virtual memory API");
  }
  CUdeviceptr range = 0;
  REQUIRE(libcuda_call("cuMemAddressReserve", &range, 3 * size, size, CUdeviceptr{}, no_flags));
  REQUIRE(libcuda_call("cuMemMap", range + size, size, std::size_t{}, memory, no_flags));
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  REQUIRE(libcuda_call("cuMemSetAccess", range + size, size, &access, std::size_t{1}));

  const Location location = location_of(resolve(range + size, false, nullptr));
  CHECK(location.kind == MemoryKind::device_only);
  CHECK(location.device == top.device);
  CHECK(location.begin == range);
  CHECK(location.end == range + 3 * size);

  CHECK(libcuda_call("cuMemUnmap", range + size, size));
  CHECK(libcuda_call("cuMemRelease", memory));
  CHECK(libcuda_call("cuMemAddressFree", range, 3 * size));
}

TEST_CASE("A release does not wait beyond its patience for a busy GPU", "[gpu]") {
  BenchTop top;
  void* block = nullptr;
  must(top.driver.allocate(top.device, 64 << 20, block));
  {
    const HeldStream held(top.queue.stream);
    CHECK(top.driver.release(top.device, block, 20ms).pending());
  }
  must(settle([block] {
    const bool freed = location_of(block).kind == MemoryKind::pageable;
    return Status::cuda(freed ? 0 : cuda_code::not_ready, "cudaFree");
  }));
}

TEST_CASE("An event orders a copy between two GPUs", "[gpu]") {
  BenchTop target;
  BenchTop source(0);
  const Bytes bytes = random_bytes(100'001, 7);
  const std::byte* from = source.upload(bytes);
  std::byte* to = target.allocate(bytes.size());
  Driver& driver = source.driver;
  Event event = nullptr;
  must(driver.create_event(source.device, event));
  {
    const HeldStream held(source.queue.stream);
    must(driver.record(source.queue, event));
    must(driver.wait(target.queue, event));
    CHECK(driver.query_event(source.device, event).pending());
    CHECK(driver.query_stream(target.queue).pending());
  }
  must(driver.copy(target.queue, target.device, to, source.device, from, bytes.size()));
  CHECK((target.download(to, bytes.size()) == bytes));
  CHECK(driver.query_event(source.device, event).ok());
  driver.destroy_event(source.device, event);
}

}  // namespace dp::gpu_test
