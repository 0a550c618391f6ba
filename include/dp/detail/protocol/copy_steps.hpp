#pragma once

#include "dp/detail/protocol/launch.hpp"

namespace dp::detail::protocol {

/// Which chunk is where at each step of the route on which copy engines move the data through the
/// host. The kernels and the host's copies both follow it.
///
/// A step is a kernel, and then copies in both directions at once. What the kernel of step s leaves
/// in the bucket goes to the outbox in that step, to the takers' buckets in step s + 1, and is used
/// by their kernels in step s + 2. Each kernel ends with a barrier, so it stands between any rank's
/// copies of one step and every rank's of the next, and two slots in the outbox are enough.
///
/// A *chunk* has one piece for each owner. A piece lies in an *area*, behind its checksums.
class CopySteps {
 public:
  /// The areas of a bucket, for each rank: what it sends, and the two moves that it receives.
  static constexpr unsigned areas_per_rank = 3;

  /// A vector for each channel's checksum, in whole lines of the cache.
  DP_DETAIL_HOST_DEVICE static unsigned header_vectors(const Layout& layout) {
    return (layout.channels + 7) / 8 * 8;
  }
  /// The longest piece that fits both the outbox and a bucket of that size, or 0.
  static unsigned longest_piece(const Layout& layout, std::uint64_t bucket_vectors) {
    const unsigned in_outbox = (layout.area(layout.channels, 0) - layout.area(1, 0)) / slots;
    const std::uint64_t room = std::min<std::uint64_t>(in_outbox, bucket_vectors / areas_per_rank);
    const auto area = static_cast<unsigned>(room / layout.ranks);
    return area > header_vectors(layout) ? (area - header_vectors(layout)) / 8 * 8 : 0;
  }

  DP_DETAIL_HOST_DEVICE CopySteps(const Layout& layout, const Arguments& call)
      : layout_(layout),
        roles_(Roles::of(call.kind, call.root, layout.ranks)),
        vectors_(call.vectors),
        length_(call.copy_piece),
        parts_(has_shares(call.kind) ? 1 : layout.ranks),
        chunks_(static_cast<unsigned>(groups_of(std::uint64_t{length_} * parts_, vectors_))),
        receivers_(roles_.lacking(call.kind)) {}

  /// The last has a kernel and no copies.
  DP_DETAIL_HOST_DEVICE unsigned count() const {
    return chunks_ + owners_delay() + (receivers_ != 0 ? 2 : 0);
  }
  DP_DETAIL_HOST_DEVICE RankSet receivers() const { return receivers_; }

  // The kernel of step s contributes chunk s, and owns and receives these. They may not exist.
  DP_DETAIL_HOST_DEVICE unsigned owned(unsigned step) const { return step - owners_delay(); }
  DP_DETAIL_HOST_DEVICE unsigned received(unsigned step) const { return owned(step) - 2; }
  DP_DETAIL_HOST_DEVICE bool exists(unsigned chunk) const { return chunk < chunks_; }

  /// Whether that step's kernel leaves pieces for the other owners, or a result for receivers.
  DP_DETAIL_HOST_DEVICE bool contributes(unsigned rank, unsigned step) const {
    return has(roles_.contributors, rank) && exists(step);
  }
  DP_DETAIL_HOST_DEVICE bool publishes(unsigned rank, unsigned step) const {
    return (receivers_ & ~only(rank)) != 0 && exists(owned(step));
  }

  /// Where an owner's piece starts in the tensors, or in its share of them, and how long it is.
  DP_DETAIL_HOST_DEVICE std::uint64_t first_of(unsigned chunk, unsigned owner) const {
    return std::min((std::uint64_t{chunk} * parts_ + (parts_ == 1 ? 0 : owner)) * length_,
                    vectors_);
  }
  DP_DETAIL_HOST_DEVICE unsigned length_of(unsigned chunk, unsigned owner) const {
    return static_cast<unsigned>(
        std::min<std::uint64_t>(length_, vectors_ - first_of(chunk, owner)));
  }

  DP_DETAIL_HOST_DEVICE unsigned area_vectors() const { return header_vectors(layout_) + length_; }
  /// Where a rank puts the piece for `to`, in its bucket and in a slot. Its own result comes last,
  /// so one copy takes whatever it sends.
  DP_DETAIL_HOST_DEVICE unsigned outgoing(unsigned from, unsigned to) const {
    return (to + layout_.ranks - 1 - from) % layout_.ranks * area_vectors();
  }
  // Where the pieces from a rank arrive in a bucket.
  DP_DETAIL_HOST_DEVICE unsigned contribution(unsigned from) const {
    return (layout_.ranks + from) * area_vectors();
  }
  DP_DETAIL_HOST_DEVICE unsigned result(unsigned from) const {
    return (2 * layout_.ranks + from) * area_vectors();
  }
  /// Where a step's slot lies in an outbox. The slots cover the areas of all channels for
  /// collectives but the first, which is therefore the only one that signals.
  unsigned slot(unsigned step) const {
    return layout_.area(1, 0) + step % slots * layout_.ranks * area_vectors();
  }

 private:
  DP_DETAIL_HOST_DEVICE unsigned owners_delay() const { return roles_.contributors != 0 ? 2 : 0; }

  const Layout& layout_;
  Roles roles_;
  std::uint64_t vectors_;
  unsigned length_;
  unsigned parts_;
  unsigned chunks_;
  RankSet receivers_;
};

}  // namespace dp::detail::protocol
