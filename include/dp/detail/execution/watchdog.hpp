#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <optional>
#include <vector>

#include "dp/detail/execution/network.hpp"
#include "dp/detail/execution/stream_transports.hpp"

namespace dp::detail {

/// The host's part of the protocol. It reads what this process's kernels report, records their
/// fallbacks and errors, tells them which links are left, and stops NCCL. It never launches or
/// waits for a GPU, so nothing that the caller does can hold it up. Any thread may call it.
class Watchdog {
 public:
  /// `processes` may be null. While it may look, nothing else may use `transports`.
  Watchdog(Executor& executor, StreamTransports& transports, const ProtocolMemory& memory,
           ProcessGroup* processes);

  /// Call it before any other thread may look.
  void watch(GuardedNccl& nccl) { nccl_ = &nccl; }
  void watch(Network& network) {
    const std::lock_guard lock(mutex_);
    network_ = &network;
  }

  /// Whether NCCL gave an error, and at the latest look could be tried again.
  bool is_nccl_due() const { return nccl_due_; }
  /// Between these two it does not look, so the caller may use the transports and replace NCCL.
  void pause();
  void resume(GuardedNccl* nccl);

  /// Keeps each rank's pieces off these links, which stay open. No rank may have a kernel running.
  void leave_unused(const std::vector<protocol::RankSet>& links);

  /// Looks once. It returns when it has to look again, as Driver::watch asks.
  Duration look() noexcept;

  /// Fails the Communicator, unless it has failed already. Its kernels then hold their streams.
  void fail(const std::exception_ptr& error) noexcept;
  bool failed() const { return failed_; }
  void throw_if_failed() const {
    if (failed_) std::rethrow_exception(error_);
  }
  /// Lets a rank's stream go on after a failure.
  void release(int rank) const { memory_.tell(rank, &protocol::Control::released, 1); }

  /// Whether some kernel has been waiting for this rank's call for a while.
  bool is_awaited(int rank) const { return awaited_call(rank).has_value(); }
  /// The number by which the program knows one of this machine's ranks.
  int number_of(int rank) const {
    return processes_ != nullptr ? processes_->number_of(rank) : rank;
  }
  std::string name_of_rank(std::uint64_t rank) const;

 private:
  struct Awaited {
    int by;
    std::uint64_t call;
    std::size_t role;  ///< An index into RankStatus::awaited.
  };
  /// What the host remembers of one rank.
  struct Seen {
    protocol::RankSet unusable = 0;  ///< Links to ranks on the same GPU, which no table has.
    protocol::RankSet unused = 0;
    std::uint64_t in_nccl = 0;
    Duration in_nccl_since{};
    std::vector<std::uint64_t> doubts;
    std::optional<Duration> awaited_since;
    bool logged = false;
    std::optional<Duration> left_since;  ///< While it is awaited, too.
    StatusRecord::Wait shown;            ///< What the status page says that it waits for.
    std::uint64_t shown_operations = 0;
    bool stopped = false;  ///< Its process is.
  };

  // These need the lock.
  void fail_locked(const std::exception_ptr& error);
  void watch_processes();
  void find_errors();
  void retire_links();
  void publish_links();
  Duration watch_network();
  Duration watch_nccl();
  Duration log_waits();
  void show_status();
  StatusRecord::Wait wait_of(int rank) const;

  /// Whether this process's one rank waits for that one, at the start of a call or in the middle.
  bool is_needed(int rank) const;
  bool is_awaited_in_call(int by, int rank) const;
  std::optional<Awaited> awaited_call(int rank) const;
  std::exception_ptr error_in(int rank, const protocol::ChannelStatus& status) const;

  Driver& driver_;
  const DeviceList& devices_;
  const Options& options_;
  Monitor& monitor_;
  StreamTransports& transports_;
  const ProtocolMemory& memory_;
  ProcessGroup* processes_;
  GuardedNccl* nccl_ = nullptr;
  Network* network_ = nullptr;

  std::mutex mutex_;
  std::vector<Seen> seen_;
  std::uint64_t published_ = 0;  // The generation of the transports that the kernels know.
  Duration last_stop_{};         // When a process was last seen to be stopped.
  std::exception_ptr error_;     // Set once, before failed_.
  std::atomic<bool> failed_{false};
  std::atomic<bool> nccl_due_{false};
  bool paused_ = false;
};

}  // namespace dp::detail
