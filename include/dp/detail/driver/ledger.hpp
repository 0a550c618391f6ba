#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "dp/device.hpp"
#include "dp/error.hpp"

namespace dp::detail {

/// What the Replicators of one process must agree on, because CUDA keeps it per process.
class Ledger {
 public:
  using Pair = std::pair<Device, Device>;

  /// The links that are known to hold a peer slot at both ends, lower ordinal first.
  std::set<Pair> open_links() const {
    const std::lock_guard lock(mutex_);
    return open_;
  }
  void set_open(Device a, Device b, bool open) {
    const std::lock_guard lock(mutex_);
    const Pair pair = std::minmax(a, b);
    if (open) {
      open_.insert(pair);
    } else {
      open_.erase(pair);
    }
  }

  /// The lock that dp holds on a GPU while it transfers, allocates or frees: a half-issued NCCL
  /// group and another group, or a free, can wait for each other for ever. Lock in device order.
  std::recursive_mutex& gate(Device device) {
    const std::lock_guard lock(mutex_);
    process_ = getpid();
    return gates_[device];
  }
  /// The same for pinned memory, which concerns every GPU: shared while an NCCL group is being
  /// issued, and exclusive for an allocation or a free. Take no other lock while holding it.
  std::shared_mutex& host_gate() { return host_gate_; }

  /// Whether this is a forked child of the process that took the locks. Its threads did not come
  /// along, so destructors must wait for nothing.
  bool inherited() const noexcept { return process_ != 0 && process_ != getpid(); }

  /// Whether the latest free outlasted its patience.
  std::atomic<bool>& frees_stall() { return frees_stall_; }

  /// Marks CUDA as beyond use. The first cause stands.
  void wreck(const Unrecoverable& cause) {
    const std::lock_guard lock(mutex_);
    if (!cause_) cause_ = cause;
    wrecked_ = true;
  }
  /// From then on nothing is freed: a free would wait behind hung work, which may also still write.
  bool wrecked() const noexcept { return wrecked_; }
  void throw_if_wrecked() const {
    if (!wrecked_) return;
    const std::lock_guard lock(mutex_);
    if (cause_) throw Unrecoverable(*cause_);
  }

 private:
  mutable std::mutex mutex_;
  std::set<Pair> open_;
  std::map<Device, std::recursive_mutex> gates_;
  std::shared_mutex host_gate_;
  std::atomic<pid_t> process_{0};
  std::optional<Unrecoverable> cause_;
  std::atomic<bool> wrecked_{false};
  std::atomic<bool> frees_stall_{false};
};

}  // namespace dp::detail
