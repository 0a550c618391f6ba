#include <algorithm>
#include <cstring>
#include <type_traits>

#include "cuda_driver.hpp"
#include "dp/detail/values/geometry.hpp"
#include "kernels.hpp"

namespace dp::detail::gpu {
namespace {

constexpr std::uint64_t narrow_limit = std::uint64_t{1} << 31;

std::uint64_t tiles_in(std::uint64_t bytes) { return divide_up(bytes, tile_bytes); }

template <class Record>
void put(std::byte* at, const Record& record) {
  static_assert(std::has_unique_object_representations_v<Record>);
  std::memcpy(at, &record, sizeof record);
}

template <class Record>
void append(std::vector<std::byte>& table, const Record& record) {
  table.resize(table.size() + sizeof record);
  put(table.data() + table.size() - sizeof record, record);
}

/// Appends a record for each item, and the index by tile. `describe` gives an item's
/// record but for its first tile, and may append more to the table.
template <class Record, class Describe>
TiledLaunch encode_tiled(gsl::span<const Move> items, std::vector<std::byte>& table,
                         const Describe& describe) {
  TiledLaunch launch;
  for (const Move& item : items) launch.tiles += tiles_in(item.bytes);
  // A search costs a block little, and an entry for each tile of a large model costs much to
  // upload.
  while ((launch.tiles >> launch.index_shift) > 8192 + 2 * items.size()) ++launch.index_shift;
  const std::uint64_t entries = ((launch.tiles - 1) >> launch.index_shift) + 2;
  launch.records_at = round_up(table.size(), sizeof(MoveRecord));
  launch.tile_records_at = launch.records_at + items.size() * sizeof(Record);
  table.resize(round_up(launch.tile_records_at + entries * sizeof(std::uint32_t), 8));

  std::uint64_t tile = 0;
  std::uint64_t entry = 0;
  std::uint32_t number = 0;
  for (const Move& item : items) {
    Record record = describe(item, launch);
    record.first_tile = static_cast<std::uint32_t>(tile);
    put(table.data() + launch.records_at + number * sizeof record, record);
    std::byte* tile_records = table.data() + launch.tile_records_at;
    for (tile += tiles_in(item.bytes); (entry << launch.index_shift) < tile; ++entry) {
      put(tile_records + entry * sizeof number, number);
    }
    ++number;
  }
  put(table.data() + launch.tile_records_at + entry * sizeof number, number - 1);
  return launch;
}

AxisRecord axis_record(const Axis& axis) {
  // Any larger size divides a narrow number just as this one does.
  const std::uint64_t size = std::min(axis.size, narrow_limit);
  std::uint32_t shift = 0;
  while ((std::uint64_t{1} << shift) < size) ++shift;
  const std::uint64_t multiplier = (((std::uint64_t{1} << shift) - size) << 32) / size + 1;
  return {axis.size, axis.stride, static_cast<std::uint32_t>(multiplier), shift};
}

/// The union of the bits of all that an access to this side must divide.
std::uint64_t alignment_bits(const Region& side) {
  if (!side.layout) return 0;
  const StridedLayout& layout = *side.layout;
  std::uint64_t bits = side.skip | layout.front().size;
  for (std::size_t i = 1; i < layout.size(); ++i) {
    bits |= static_cast<std::uint64_t>(layout[i].stride);
  }
  return bits;
}

void append_strides(const Move& move, std::vector<std::byte>& table) {
  StridedRecord record{};
  if (move.from.layout) {
    record.from_skip = move.from.skip;
    record.from_axes = static_cast<std::uint32_t>(move.from.layout->size());
  }
  if (move.to.layout) {
    record.to_skip = move.to.skip;
    record.to_axes = static_cast<std::uint32_t>(move.to.layout->size());
  }
  record.narrow = std::max(record.from_skip, record.to_skip) + move.bytes <= narrow_limit ? 1 : 0;
  const std::uint64_t bits = alignment_bits(move.from) | alignment_bits(move.to) | move.bytes | 16;
  record.unit = static_cast<std::uint32_t>(bits & (~bits + 1));
  append(table, record);
  for (const Region* side : {&move.from, &move.to}) {
    if (!side->layout) continue;
    for (const Axis& axis : *side->layout) append(table, axis_record(axis));
  }
}

}  // namespace

TableEntry CudaDriver::encode_moves(gsl::span<const Move> moves, std::vector<std::byte>& table) {
  const auto plain = [&table](const Move& item, TiledLaunch& launch) {
    MoveRecord record{item.from.address, item.to.address, item.bytes, 0, 0};
    if (item.from.in_scratch) record.flags |= from_scratch;
    if (item.to.in_scratch) record.flags |= to_scratch;
    if (item.from.layout || item.to.layout) {
      const std::uint64_t words = (table.size() - launch.records_at) / 8;
      record.flags |= static_cast<std::uint32_t>(words << strided_shift);
      append_strides(item, table);
      launch.strided = 1;
    }
    return record;
  };
  if (std::none_of(moves.begin(), moves.end(),
                   [](const Move& move) { return move.sum.word >= 0; })) {
    return encode_tiled<MoveRecord>(moves, table, plain).entry();
  }
  const bool copies =
      std::any_of(moves.begin(), moves.end(), [](const Move& move) { return move.copies(); });
  const auto summed = [&plain, copies](const Move& item, TiledLaunch& launch) {
    launch.summed = copies ? 1 : 2;
    return SummedRecord{plain(item, launch), item.sum.position, item.sum.word};
  };
  return encode_tiled<SummedRecord>(moves, table, summed).entry();
}

}  // namespace dp::detail::gpu
