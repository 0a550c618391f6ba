#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "dp/detail/driver/handles.hpp"
#include "dp/detail/driver/sharing.hpp"
#include "dp/detail/planning/network_plan.hpp"
#include "dp/detail/processes/process_group.hpp"

namespace dp::detail {

// The host's side of the words that it shares with kernels.
inline std::uint64_t load_word(const std::uint64_t& word) {
  return __atomic_load_n(&word, __ATOMIC_ACQUIRE);
}
inline void store_word(std::uint64_t& word, std::uint64_t value) {
  __atomic_store_n(&word, value, __ATOMIC_SEQ_CST);
}

/// How long NCCL may take over one bucket, once every rank has reached it.
inline Duration nccl_transfer_limit(const Options& options) {
  return options.transfer_timeout +
         std::chrono::milliseconds(10) * static_cast<int>(options.bucket_bytes >> 20);
}

protocol::Deadlines deadlines_for(const Options& options);

/// All the memory of a Communicator's kernels, as one process has it: that of its own ranks, every
/// rank's pinned memory, and the inboxes that its ranks may write.
class ProtocolMemory {
 public:
  /// `devices` has the GPUs of this process's ranks. With `processes` there is one, and every
  /// process must call it. Throws OutOfMemory.
  ProtocolMemory(Driver& driver, const DeviceList& devices, ProcessGroup* processes,
                 const LaunchLimits& limits, const protocol::Deadlines& deadlines);
  ProtocolMemory(const ProtocolMemory&) = delete;
  ProtocolMemory& operator=(const ProtocolMemory&) = delete;
  /// No kernel of this process may still use it.
  ~ProtocolMemory();
  /// For when some may. It is never freed, and stays reachable so that leak checkers pass it.
  static void abandon(std::unique_ptr<ProtocolMemory> memory) noexcept;

  /// Gives each of its ranks a bucket for NCCL and copy engines, or none if one has no room.
  bool add_buckets(std::uint64_t vectors);
  /// Gives its one rank the memory that `layout` points to, and queues the copy that fills it.
  /// Throws OutOfMemory.
  Status add_network(NetworkLayout& layout, Stream stream);

  // Between processes, before initialise().
  Status export_inbox(IpcHandle& handle);
  Status import_inbox(int rank, const IpcHandle& handle);
  /// The same two for a rank that is in this process after all. CUDA IPC refuses those.
  protocol::Vector* inbox() const { return boxes_[own_ranks_.front()].inbox; }
  void use_inbox(int rank, protocol::Vector* inbox) {
    boxes_[rank].inbox = inbox;
    exported_ = true;
  }

  /// Queues the copies that give a rank's GPU its first state, with the links in its Control. They
  /// must end on every rank before any kernel starts.
  Status initialise(int rank, Stream stream) const;

  /// Undoes what a failed NCCL has left in a rank's memory, in part by a copy that it queues. No
  /// pack or guard kernel may be in flight.
  Status forget_nccl_failure(int rank, Stream stream) const;

  int ranks() const { return static_cast<int>(boxes_.size()); }
  protocol::Vector* outbox(int rank) const { return boxes_[rank].outbox; }
  /// This process's, which follow each other.
  const std::vector<int>& own_ranks() const { return own_ranks_; }

  // These four take one of its own ranks.
  const protocol::Context& context(int rank) const { return own(rank).context; }
  protocol::RankSet links(int rank) const {
    return static_cast<protocol::RankSet>(load_word(own(rank).controls[0].links));
  }
  /// Those of its links() that its kernels have given up. They also report links that they have
  /// merely seen go out of use.
  protocol::RankSet bad_links(int rank) const;
  /// Stores a word of the rank's Control, in every copy.
  void tell(int rank, std::uint64_t protocol::Control::*word, std::uint64_t value) const {
    for (protocol::Control& copy : own(rank).controls) store_word(copy.*word, value);
  }
  gsl::span<const protocol::ChannelStatus> statuses(int rank) const { return statuses_[rank]; }

  /// By Transport.
  using Bytes = std::array<std::uint64_t, all_transports.size()>;
  /// Adds those that have reached a rank.
  void add_bytes(int rank, Bytes& bytes) const;
  /// The collectives and exchanges that one of its own ranks has finished.
  std::uint64_t operations(int rank) const;
  /// Leaves the work so far out of those two. No rank may have a kernel running.
  void restart_totals();

  std::uint64_t device_bytes() const {
    return own_[0].inbox.bytes() + own_[0].local.bytes() + own_[0].bucket.bytes();
  }
  std::uint64_t pinned_bytes() const { return boxes_.size() * pinned_bytes_; }

  /// Throws OutOfMemory, which advises lowering `setting`.
  Memory allocate(Device device, std::uint64_t bytes,
                  const char* setting = "DP_STAGING_BYTES") const;

 private:
  struct Rank {
    Device device = 0;
    Memory inbox;
    Memory local;
    Memory bucket;
    Memory pinned;  ///< Unless it lies in memory that processes share.
    std::byte* first_tables = nullptr;
    gsl::span<protocol::Control> controls;
    protocol::Context context{};
  };

  const Rank& own(int rank) const { return own_[rank - own_ranks_.front()]; }
  static std::byte* first_value_of(const Rank& rank, const void* table) {
    return rank.first_tables + (static_cast<const std::byte*>(table) - rank.local.data());
  }
  std::byte* share_pinned_memory();
  protocol::Totals totals(int rank) const;

  Driver& driver_;
  ProcessGroup* processes_;
  std::vector<int> own_ranks_;
  std::vector<Rank> own_;
  std::vector<protocol::Boxes> boxes_;
  std::vector<gsl::span<const protocol::ChannelStatus>> statuses_;
  std::vector<protocol::Totals> uncounted_;  // By rank.
  std::uint64_t table_bytes_ = 0;
  std::uint64_t pinned_bytes_ = 0;  // Of one rank.
  Memory network_messages_;
  std::shared_ptr<void> registration_;
  std::vector<std::shared_ptr<void>> imports_;
  bool exported_ = false;
  ProtocolMemory* abandoned_before_ = nullptr;
};

}  // namespace dp::detail
