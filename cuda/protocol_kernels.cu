#include "dp/detail/protocol/kernels.hpp"
#include "protocol_kernels.hpp"

namespace dp::detail::gpu {
namespace {

using protocol::Kernel;
using protocol::Vector;

/// What dp/detail/protocol/kernels.hpp asks of a block.
template <unsigned Threads>
struct GpuBlock {
  static constexpr unsigned quick_tries = 64;

  __device__ static unsigned index() { return blockIdx.x; }
  __device__ static unsigned thread() { return threadIdx.x; }
  __device__ static unsigned threads() { return Threads; }
  __device__ static unsigned warp_threads() { return 32; }
  __device__ static void sync() { __syncthreads(); }
  __device__ static bool any(bool condition) { return __syncthreads_or(condition) != 0; }

  template <class T>
  __device__ static T warp_sum(T value) {
    for (unsigned distance = warp_threads() / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(0xffffffffU, value, distance);
    }
    return value;
  }
  /// In halves, since shared memory adds 64 bits only in a loop that the warps contend for.
  __device__ static void add(std::uint64_t& sum, unsigned long long part) {
    part = warp_sum(part);
    if (thread() % warp_threads() != 0) return;
    auto* const halves = reinterpret_cast<unsigned*>(&sum);
    const unsigned before = atomicAdd(halves, static_cast<unsigned>(part));
    atomicAdd(halves + 1, static_cast<unsigned>((part + before) >> 32));
  }
  __device__ static void merge(std::uint32_t& bits, std::uint32_t more) { atomicOr(&bits, more); }
  __device__ static void raise(std::uint32_t& most, std::uint32_t value) {
    atomicMax(&most, value);
  }
  __device__ static unsigned lowest(std::uint32_t bits) {
    return __ffs(static_cast<int>(bits)) - 1;
  }
  __device__ static unsigned ones(std::uint32_t bits) { return __popc(bits); }

  /// Otherwise any store might change shared memory, and all that is there would be read again.
  template <class T>
  __device__ static T* global(T* address) {
    __builtin_assume(__isGlobal(address));
    return address;
  }
  template <class T>
  __device__ static T read(const T* from) {
    return *global(from);
  }
  template <class T>
  __device__ static void write(T* to, T value) {
    *global(to) = value;
  }
  __device__ static Vector read_once(const Vector* from) {
    return recast<Vector>(__ldcs(reinterpret_cast<const ulonglong2*>(from)));
  }
  __device__ static void write_once(Vector* to, Vector vector) {
    __stcs(reinterpret_cast<ulonglong2*>(to), recast<ulonglong2>(vector));
  }
  __device__ static bool try_lock(std::uint32_t* word) { return atomicExch(global(word), 1) == 0; }
  __device__ static std::uint64_t fetch_add(std::uint64_t* word, unsigned long long amount) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(global(word)), amount);
  }

  // Volatile accesses pass the SM's cache by, and are relaxed ones at the system's scope.
  __device__ static std::uint64_t load(const std::uint64_t* from) {
    return *static_cast<const volatile std::uint64_t*>(global(from));
  }
  __device__ static void store(std::uint64_t* to, std::uint64_t value) {
    *static_cast<volatile std::uint64_t*>(global(to)) = value;
  }
  __device__ static Vector load(const Vector* from) {
    Vector vector;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(vector.low), "=l"(vector.high)
                 : "l"(__cvta_generic_to_global(from)));
    return vector;
  }
  __device__ static void store(Vector* to, Vector vector) {
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)),
                 "l"(vector.low), "l"(vector.high));
  }
  // These are the lightest fences that each architecture has.
  __device__ static void release() {
#if __CUDA_ARCH__ >= 700
    asm volatile("fence.acq_rel.sys;" ::: "memory");
#else
    __threadfence_system();
#endif
  }
  __device__ static void acquire() {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12080
    asm volatile("fence.acquire.sys;" ::: "memory");
#else
    release();
#endif
  }

  __device__ static std::uint64_t now() {
    std::uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
  }
  /// The loads from the host pace a wait well enough.
  __device__ static void pause(std::uint64_t /*until*/, bool /*on_host*/) {}
  __device__ static void trap() { __trap(); }
  __device__ static void near_end() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
  }
};

// Without this attribute, a pointer to the arguments gives every thread a copy in local memory.
#if __CUDA_ARCH__ >= 700 && CUDART_VERSION >= 11070
#define DP_GRID_CONSTANT __grid_constant__
#define DP_COPIES_ARGUMENTS 0
#else
#define DP_GRID_CONSTANT
#define DP_COPIES_ARGUMENTS 1
#endif

template <Kernel Which, unsigned Capacity>
__global__ void __launch_bounds__(protocol_threads(Which), Which == Kernel::exchange ? 2 : 1)
    run_protocol(DP_GRID_CONSTANT const protocol::LaunchOf<Capacity> given) {
  __shared__ protocol::Shared shared;
#if __CUDA_ARCH__ >= 900
  // It may have been launched before the stream's previous kernel has ended.
  if constexpr (Which == Kernel::packets) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
#if DP_COPIES_ARGUMENTS
  __shared__ protocol::LaunchOf<Capacity> launch;
  if (threadIdx.x == 0) launch.arguments = given.arguments;
  if (threadIdx.x < given.arguments.segment_count) {
    launch.segments[threadIdx.x] = given.segments[Capacity == 1 ? 0 : threadIdx.x];
  }
  __syncthreads();
#else
  const protocol::LaunchOf<Capacity>& launch = given;
#endif
  __builtin_assume(launch.arguments.segment_count <= Capacity);
  GpuBlock<protocol_threads(Which)> block;
  protocol::run_kernel<Which>(block, shared, launch.arguments, launch.segments.data());
}

template <Kernel Which, unsigned Capacity = protocol::most_segments>
const void* address_of() {
  static_assert(Capacity <= protocol_threads(Which));
  return reinterpret_cast<const void*>(&run_protocol<Which, Capacity>);
}

}  // namespace

const void* protocol_kernel(Kernel which, unsigned segments) noexcept {
  switch (which) {
    case Kernel::packets:
      return segments <= 1 ? address_of<Kernel::packets, 1>() : address_of<Kernel::packets>();
    case Kernel::pieces:
      return address_of<Kernel::pieces>();
    case Kernel::pack:
      return address_of<Kernel::pack>();
    case Kernel::guard:
      return address_of<Kernel::guard>();
    case Kernel::network:
      return address_of<Kernel::network>();
    case Kernel::copies:
      return address_of<Kernel::copies>();
    case Kernel::local:
      return address_of<Kernel::local>();
    default:
      return address_of<Kernel::exchange>();
  }
}

}  // namespace dp::detail::gpu
