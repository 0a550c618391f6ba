#pragma once

#include <cstdint>

#include "dp/detail/protocol/batch.hpp"
#include "dp/detail/protocol/launch.hpp"

namespace dp::detail::protocol {

/// The caller's tensors as one sequence of vectors. They may have any alignment, and the padding
/// after a segment reads as zeros.
template <class Block>
class Tensors {
 public:
  DP_DETAIL_HOST_DEVICE Tensors(Block& block, const Segment* segments, unsigned count)
      : block_(block), segments_(segments), count_(count) {}

  /// `share` is 0 on a side that has no shares.
  DP_DETAIL_HOST_DEVICE Vector read(std::uint64_t number, unsigned share,
                                    std::uint64_t Segment::*side = &Segment::input) const {
    const Place place = find(number, share, side);
    if (!DP_DETAIL_RARELY(!place.holds(1))) return block_.read(place.template at<Vector>(0));
    Vector vector{};
    const unsigned unit = place.unit();
    DP_DETAIL_ROLLED
    for (unsigned at = 0; at < place.bytes(); at += unit) {
      const std::uint64_t bits = unit == 4 ? block_.read(place.template at<std::uint32_t>(at))
                                           : block_.read(place.template at<std::uint8_t>(at));
      vector.low |= at < 8 ? bits << 8 * at : 0;
      vector.high |= at < 8 ? 0 : bits << 8 * (at - 8);
    }
    return vector;
  }

  DP_DETAIL_HOST_DEVICE void write(std::uint64_t number, unsigned share, Vector vector) const {
    const Place place = find(number, share, &Segment::output);
    if (!DP_DETAIL_RARELY(!place.holds(1)))
      return block_.write(place.template at<Vector>(0), vector);
    const unsigned unit = place.unit();
    DP_DETAIL_ROLLED
    for (unsigned at = 0; at < place.bytes(); at += unit) {
      const std::uint64_t bits = (at < 8 ? vector.low : vector.high) >> 8 * (at % 8);
      if (unit == 4) {
        block_.write(place.template at<std::uint32_t>(at), static_cast<std::uint32_t>(bits));
      } else {
        block_.write(place.template at<std::uint8_t>(at), static_cast<std::uint8_t>(bits));
      }
    }
  }

  /// The same for a batch, whose numbers count from `start`.
  template <unsigned Size>
  DP_DETAIL_HOST_DEVICE void read(Batch<Size>& batch, std::uint64_t start, unsigned share,
                                  std::uint64_t Segment::*side = &Segment::input) const {
    if (const Vector* plain = plain_array(batch, start, share, side))
      return batch.each(
          [&](unsigned k) { batch.vectors[k] = block_.read_once(batch.at(plain, k)); });
    batch.in_turn([&](unsigned i, Vector& vector) { vector = read(start + i, share, side); });
  }
  template <unsigned Size>
  DP_DETAIL_HOST_DEVICE void write(Batch<Size>& batch, std::uint64_t start, unsigned share) const {
    if (Vector* plain = plain_array(batch, start, share, &Segment::output))
      return batch.each(
          [&](unsigned k) { block_.write_once(batch.at(plain, k), batch.vectors[k]); });
    batch.in_turn([&](unsigned i, Vector vector) { write(start + i, share, vector); });
  }

  /// The bytes without padding in `count` vectors.
  DP_DETAIL_HOST_DEVICE std::uint64_t bytes_in(std::uint64_t first, std::uint64_t count) const {
    std::uint64_t bytes = 0;
    DP_DETAIL_ROLLED
    for (unsigned i = segment_of(first); count != 0 && i < count_ && first_of(i) < first + count;
         ++i) {
      const std::uint64_t skipped = first > first_of(i) ? first - first_of(i) : 0;
      bytes += std::min(segments_[i].bytes, (first + count - first_of(i)) * sizeof(Vector)) -
               skipped * sizeof(Vector);
    }
    return bytes;
  }

  DP_DETAIL_HOST_DEVICE bool in_place() const {
    for (unsigned i = 0; i < count_; ++i) {
      if (segments_[i].input != segments_[i].output) return false;
    }
    return true;
  }

 private:
  struct Place {
    std::uint64_t address;
    std::uint64_t rest;  ///< The bytes from there to the segment's end.

    /// Whether that many whole and aligned vectors start here.
    DP_DETAIL_HOST_DEVICE bool holds(std::uint64_t vectors) const {
      return rest >= vectors * sizeof(Vector) && address % sizeof(Vector) == 0;
    }
    DP_DETAIL_HOST_DEVICE unsigned bytes() const {
      return static_cast<unsigned>(std::min<std::uint64_t>(rest, sizeof(Vector)));
    }
    DP_DETAIL_HOST_DEVICE unsigned unit() const { return (address | bytes()) % 4 == 0 ? 4 : 1; }
    template <class T>
    DP_DETAIL_HOST_DEVICE T* at(unsigned offset) const {
      return reinterpret_cast<T*>(address + offset);  // NOLINT(performance-no-int-to-ptr)
    }
  };

  /// A message is a lone segment, whose position has another meaning.
  DP_DETAIL_HOST_DEVICE std::uint64_t first_of(unsigned index) const {
    return index == 0 ? 0 : segments_[index].position;
  }

  DP_DETAIL_HOST_DEVICE unsigned segment_of(std::uint64_t number) const {
    unsigned low = 0;
    DP_DETAIL_ROLLED
    for (unsigned high = count_; high - low > 1;) {
      const unsigned middle = (low + high) / 2;
      if (segments_[middle].position <= number) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  DP_DETAIL_HOST_DEVICE Place find(std::uint64_t number, unsigned share,
                                   std::uint64_t Segment::*side) const {
    const unsigned index = segment_of(number);
    const Segment& segment = segments_[index];
    const std::uint64_t offset = (number - first_of(index)) * sizeof(Vector);
    return {segment.*side + share * segment.stride_or_call + offset, segment.bytes - offset};
  }

  /// Where the batch's numbers count from, if it is aligned and within one segment; otherwise null.
  template <unsigned Size>
  DP_DETAIL_HOST_DEVICE Vector* plain_array(const Batch<Size>& batch, std::uint64_t start,
                                            unsigned share, std::uint64_t Segment::*side) const {
    const Place place = find(start + batch.first, share, side);
    const unsigned span = std::min(batch.number(Size - 1) + 1, batch.end) - batch.first;
    if (DP_DETAIL_RARELY(!place.holds(span))) return nullptr;
    return place.template at<Vector>(0) - batch.first;
  }

  Block& block_;
  const Segment* segments_;
  unsigned count_;
};

}  // namespace dp::detail::protocol
