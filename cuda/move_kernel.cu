#include "kernels.hpp"
#include "vector_reader.cuh"

namespace dp::detail::gpu {
namespace {

constexpr unsigned line_bytes = 128;
/// Threads below this one take a byte of the head each, and the others a byte of the tail.
constexpr unsigned first_tail_thread = line_bytes + 32;
static_assert(first_tail_thread + 32 <= block_threads);

/// The body starts on a cache line of the target, so that warps store whole lines.
__device__ __forceinline__ void move_contiguous(const MoveRecord& move, unsigned tile) {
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

  const std::uint64_t body = move.to + reader.head() + start;
  reader.read_tile(tile, [body](unsigned i, uint4 vector) { store_at(body + i * 16, vector); });
  if (has_edge) store_at(move.to + edge, edge_byte);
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

template <class Unit>
__device__ __forceinline__ void copy_units(const std::uint64_t (&from)[batch],
                                           const std::uint64_t (&to)[batch], unsigned count) {
  Unit units[batch];
#pragma unroll
  for (unsigned k = 0; k < batch; ++k) units[k] = load_at<Unit>(from[k]);
#pragma unroll
  for (unsigned k = 0; k < batch; ++k) {
    if (k < count) store_at(to[k], units[k]);
  }
}

template <class Index>
__device__ __forceinline__ void move_strided(const MoveRecord& move, const StridedRecord& strides,
                                             unsigned tile) {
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
      copy_units<uint4>(from, to, count);
    } else if (unit == 8) {
      copy_units<uint2>(from, to, count);
    } else if (unit == 4) {
      copy_units<unsigned>(from, to, count);
    } else if (unit == 2) {
      copy_units<unsigned short>(from, to, count);
    } else {
      copy_units<unsigned char>(from, to, count);
    }
  }
}

template <bool AnyStrided>
__global__ void __launch_bounds__(block_threads) move_tiles(const TiledArguments arguments) {
  MoveRecord move = record_of_block<MoveRecord>(arguments);
  if ((move.flags & from_scratch) != 0) move.from += arguments.scratch;
  if ((move.flags & to_scratch) != 0) move.to += arguments.scratch;
  const unsigned tile = blockIdx.x - move.first_tile;
  const unsigned strides_at = move.flags >> strided_shift;
  if (!AnyStrided || strides_at == 0) {
    move_contiguous(move, tile);
  } else {
    const auto& strides = *reinterpret_cast<const StridedRecord*>(
        static_cast<const std::uint64_t*>(arguments.records) + strides_at);
    if (strides.narrow != 0) {
      move_strided<unsigned>(move, strides, tile);
    } else {
      move_strided<std::uint64_t>(move, strides, tile);
    }
  }
}

}  // namespace

const void* move_kernel(bool strided) noexcept {
  return strided ? reinterpret_cast<const void*>(&move_tiles<true>)
                 : reinterpret_cast<const void*>(&move_tiles<false>);
}

}  // namespace dp::detail::gpu
