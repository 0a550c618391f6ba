#pragma once

#include <cstdint>

#include "dp/dtype.hpp"
#include "dp/reduction.hpp"

// What the host and the kernels agree on. No struct here has padding, so that tables and arguments
// hold no stale bytes.

namespace dp::detail::gpu {

inline constexpr unsigned block_threads = 256;
/// The 16-byte loads that a thread has in flight.
inline constexpr unsigned thread_vectors = 4;
inline constexpr unsigned tile_vectors = block_threads * thread_vectors;
/// One block's share of a move.
inline constexpr unsigned tile_bytes = tile_vectors * 16;

// A launch's part of a table holds a record per move, then an index, then the
// StridedRecords. The index has the record number of every 2^index_shift-th tile, and last that of
// the final record. The kernels take a TiledArguments.

inline constexpr std::uint32_t from_scratch = 1;
inline constexpr std::uint32_t to_scratch = 2;
inline constexpr unsigned strided_shift = 2;

struct alignas(16) MoveRecord {
  std::uint64_t from;
  std::uint64_t to;
  std::uint64_t bytes;
  std::uint32_t first_tile;
  /// The two scratch bits. Above them, how many 8-byte words after the first MoveRecord the
  /// StridedRecord lies, or 0 if both sides are contiguous.
  std::uint32_t flags;
};

/// Followed by the source's AxisRecords and then the target's. A contiguous side has none.
struct StridedRecord {
  std::uint64_t from_skip;
  std::uint64_t to_skip;
  std::uint32_t from_axes;
  std::uint32_t to_axes;
  std::uint32_t narrow;  ///< Every byte number is below 2^31.
  std::uint32_t unit;    ///< The widest access that everything but the two addresses allows.
};

struct AxisRecord {
  std::uint64_t size;
  std::int64_t stride;
  /// For n below 2^31, n / size is (n + (n * multiplier >> 32)) >> shift.
  std::uint32_t multiplier;
  std::uint32_t shift;
};

/// Takes the place of every MoveRecord in a launch in which any move has a sum.
struct alignas(16) SummedRecord : MoveRecord {
  std::uint64_t position;
  std::int64_t word;  ///< Negative for none.
};

struct TiledArguments {
  const void* records;
  const std::uint32_t* tile_records;
  std::uint64_t scratch;
  std::uint64_t* results;
  std::uint64_t tiles;
  std::uint64_t index_shift;
  std::uint64_t block_bytes;  ///< Of a projection.
};

/// The 16-byte packs of elements that a thread reduces.
constexpr unsigned thread_packs(std::size_t element_bytes) { return element_bytes == 1 ? 1 : 2; }

struct ReduceArguments {
  const void* inputs[8];  // NOLINT(modernize-avoid-c-arrays): std::array is host code.
  void* output;
  std::uint64_t elements;
  /// Packs start this many elements before element 0, which aligns them in the output.
  std::uint32_t lead;
  std::uint32_t input_count;
  std::uint32_t wide_inputs;  ///< A bit for each.
  std::uint32_t wide_output;
  std::int32_t divisor;
  std::uint32_t reduction;
  std::uint32_t exact;
  std::uint32_t integer;  ///< For the exact mean: an element's bytes, and 16 more if it is signed.
  std::uint64_t* input_sums[8];  // NOLINT(modernize-avoid-c-arrays): as above.
  std::uint64_t* output_sum;
  std::uint64_t first_element;
};

struct BurnArguments {
  std::uint64_t nanoseconds;
  float* sink;  ///< Null. The compiler cannot know, and so keeps the arithmetic.
};

/// In pinned memory.
struct SliceClockState {
  std::uint64_t wanted;   ///< The launch that may run. Any other ends.
  std::uint64_t running;  ///< The latest launch that has begun.
  std::uint64_t nanoseconds;
};

struct SliceClockArguments {
  volatile SliceClockState* state;
  std::uint64_t launch;
  std::uint64_t limit_nanoseconds;
};

// The kernels, as cudaLaunchKernel takes them.

/// Those without strides or sums need fewer registers, and so keep more loads in flight.
const void* move_kernel(bool strided, bool summed) noexcept;
/// For moves that only read. It needs fewer registers still.
const void* checksum_kernel() noexcept;
/// A block of that kernel takes this many tiles, which share its search and its sum.
inline constexpr unsigned checksum_block_tiles = 2;
/// Null if the dtype cannot be projected.
const void* project_kernel(DType dtype) noexcept;
/// Takes ReduceArguments, and block_threads * mean_elements elements in a block.
const void* exact_mean_kernel() noexcept;
inline constexpr unsigned mean_elements = 8;
/// Null if the dtype is not reducible.
const void* reduce_kernel(DType dtype, bool summed) noexcept;
/// Multiplies and adds for the given time, and touches no memory.
const void* burn_kernel() noexcept;
/// For one thread, which counts the time in which it runs.
const void* slice_clock_kernel() noexcept;

}  // namespace dp::detail::gpu
