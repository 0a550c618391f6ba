#include <type_traits>

#include "checksum.cuh"
#include "vector_reader.cuh"

namespace dp::detail::gpu {
namespace {

constexpr unsigned line_bytes = 128;
/// Threads below this one take a byte of the head each, and the others a byte of the tail.
constexpr unsigned first_tail_thread = line_bytes + 32;
static_assert(first_tail_thread + 32 <= block_threads);

/// Takes each value that a thread has loaded, with its offset in the move.
struct Copier {
  template <class T>
  __device__ __forceinline__ void put(std::uint64_t address, const T& value,
                                      std::uint64_t /*offset*/) {
    store_at(address, value);
  }
  __device__ void finish(std::uint64_t* /*results*/) const {}

  const MoveRecord& move;
};

struct SummingCopier {
  template <class T>
  __device__ __forceinline__ void put(std::uint64_t address, const T& value, std::uint64_t offset) {
    if (move.to != 0) store_at(address, value);
    if (move.word >= 0) sum += checksum_at(value, move.position + offset);
  }
  __device__ void finish(std::uint64_t* results) const {
    if (move.word >= 0) add_up(sum, results + move.word);
  }

  const SummedRecord& move;
  std::uint64_t sum = 0;
};

/// The body starts on a cache line of the target, so that warps store whole lines.
template <class Sink>
__device__ __forceinline__ void move_contiguous(Sink& sink, unsigned tile) {
  const MoveRecord& move = sink.move;
  const VectorReader reader(move.from, move.bytes, static_cast<unsigned>(0 - move.to) % line_bytes,
                            line_bytes);
  const std::uint64_t start = std::uint64_t{tile} * tile_bytes;

  const bool in_head = threadIdx.x < first_tail_thread;
  const std::uint64_t edge =
      in_head ? threadIdx.x : reader.tail() + (threadIdx.x - first_tail_thread);
  const bool has_edge = in_head ? tile == 0 && edge < reader.head()
                                : start + tile_bytes >= move.bytes && edge < move.bytes;
  // Loaded before the body and stored after it, so that the two latencies overlap.
  const unsigned char edge_byte = has_edge ? load_at<unsigned char>(move.from + edge) : 0;

  const std::uint64_t body = reader.head() + start;
  reader.read_tile(tile, [&](unsigned i, uint4 vector) {
    sink.put(move.to + body + i * 16, vector, body + i * 16);
  });
  if (has_edge) sink.put(move.to + edge, edge_byte, edge);
}

/// The accesses that a thread has in flight in a strided move.
constexpr unsigned batch = 4;

struct Side {
  std::uint64_t address;
  std::uint64_t skip;
  const AxisRecord* axes;
  unsigned axis_count;
};

__device__ __forceinline__ unsigned quotient(unsigned n, const AxisRecord& axis) {
  return (n + __umulhi(n, axis.multiplier)) >> axis.shift;
}

__device__ __forceinline__ std::uint64_t quotient(std::uint64_t n, const AxisRecord& axis) {
  return n / axis.size;
}

/// The addresses of a side's bytes `start + at[k]`.
template <class Index>
__device__ __forceinline__ void find(const Side& side, std::uint64_t start,
                                     const unsigned (&at)[batch],
                                     std::uint64_t (&addresses)[batch]) {
  Index rest[batch];
#pragma unroll
  for (unsigned k = 0; k < batch; ++k) {
    rest[k] = static_cast<Index>(side.skip + start + at[k]);
    addresses[k] = side.address + (side.axis_count == 0 ? rest[k] : 0);
  }
#pragma unroll 1
  for (unsigned a = 0; a < side.axis_count; ++a) {
    const AxisRecord axis = side.axes[a];
#pragma unroll
    for (unsigned k = 0; k < batch; ++k) {
      const Index outer = quotient(rest[k], axis);
      const Index position = rest[k] - outer * static_cast<Index>(axis.size);
      addresses[k] += position * static_cast<std::uint64_t>(axis.stride);
      rest[k] = outer;
    }
  }
}

template <class Unit, class Sink>
__device__ __forceinline__ void copy_units(Sink& sink, std::uint64_t start,
                                           const unsigned (&at)[batch],
                                           const std::uint64_t (&from)[batch],
                                           const std::uint64_t (&to)[batch], unsigned count) {
  Unit units[batch];
#pragma unroll
  for (unsigned k = 0; k < batch; ++k) units[k] = load_at<Unit>(from[k]);
#pragma unroll
  for (unsigned k = 0; k < batch; ++k) {
    if (k < count) sink.put(to[k], units[k], start + at[k]);
  }
}

template <class Index, class Sink>
__device__ __forceinline__ void move_strided(Sink& sink, const StridedRecord& strides,
                                             unsigned tile) {
  const MoveRecord& move = sink.move;
  const auto* axes = reinterpret_cast<const AxisRecord*>(&strides + 1);
  const Side source{move.from, strides.from_skip, axes, strides.from_axes};
  const Side target{move.to, strides.to_skip, axes + strides.from_axes, strides.to_axes};
  const unsigned bits = strides.unit | static_cast<unsigned>(move.from | move.to);
  const unsigned unit = bits & (0 - bits);
  const std::uint64_t start = std::uint64_t{tile} * tile_bytes;
  const auto bytes =
      static_cast<unsigned>(move.bytes - start < tile_bytes ? move.bytes - start : tile_bytes);
  const unsigned step = unit * block_threads;

#pragma unroll 1
  for (unsigned first = threadIdx.x * unit; first < bytes; first += step * batch) {
    unsigned at[batch];
    unsigned count = 0;
#pragma unroll
    for (unsigned k = 0; k < batch; ++k) {
      const bool inside = first + k * step < bytes;
      at[k] = inside ? first + k * step : first;
      count += inside ? 1 : 0;
    }
    std::uint64_t from[batch];
    std::uint64_t to[batch];
    find<Index>(source, start, at, from);
    find<Index>(target, start, at, to);
    if (unit == 16) {
      copy_units<uint4>(sink, start, at, from, to, count);
    } else if (unit == 8) {
      copy_units<uint2>(sink, start, at, from, to, count);
    } else if (unit == 4) {
      copy_units<unsigned>(sink, start, at, from, to, count);
    } else if (unit == 2) {
      copy_units<unsigned short>(sink, start, at, from, to, count);
    } else {
      copy_units<unsigned char>(sink, start, at, from, to, count);
    }
  }
}

template <bool AnyStrided, bool AnySummed>
__global__ void __launch_bounds__(block_threads) move_tiles(const TiledArguments arguments) {
  auto move = record_of_tile<std::conditional_t<AnySummed, SummedRecord, MoveRecord>>(arguments,
                                                                                      blockIdx.x);
  if ((move.flags & from_scratch) != 0) move.from += arguments.scratch;
  if ((move.flags & to_scratch) != 0) move.to += arguments.scratch;
  const unsigned tile = blockIdx.x - move.first_tile;
  const unsigned strides_at = move.flags >> strided_shift;
  std::conditional_t<AnySummed, SummingCopier, Copier> sink{move};
  if (!AnyStrided || strides_at == 0) {
    move_contiguous(sink, tile);
  } else {
    const auto& strides = *reinterpret_cast<const StridedRecord*>(
        static_cast<const std::uint64_t*>(arguments.records) + strides_at);
    if (strides.narrow != 0) {
      move_strided<unsigned>(sink, strides, tile);
    } else {
      move_strided<std::uint64_t>(sink, strides, tile);
    }
  }
  sink.finish(arguments.results);
}

}  // namespace

const void* move_kernel(bool strided, bool summed) noexcept {
  const auto plain = strided ? &move_tiles<true, false> : &move_tiles<false, false>;
  const auto summing = strided ? &move_tiles<true, true> : &move_tiles<false, true>;
  return reinterpret_cast<const void*>(summed ? summing : plain);
}

}  // namespace dp::detail::gpu
