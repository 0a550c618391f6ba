#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <utility>

#include "dp/detail/planning/local_plan.hpp"
#include "shim/clique.hpp"
#include "shim/reentry.hpp"

namespace dp::detail::shim {

/// What one of dp's communicators stands for. Any thread may call it.
class Handle {
 public:
  /// Takes a function to call while it waits, which throws after cancel().
  using Make = std::function<Member(const std::function<void()>&)>;
  /// A reduction that ncclRedOpCreatePreMulSum has made.
  struct ScaledSum {
    Operand factor;
    int type;
  };

  /// Runs `make` on a thread of its own, so that one thread can make several ranks.
  explicit Handle(Make make)
      : member_(on_own_thread(
            [this, make = std::move(make)] { return make([this] { throw_if_cancelled(); }); })) {}

  bool is_made(Duration patience = {}) const {
    return member_.wait_for(patience) == std::future_status::ready;
  }
  /// Waits until it has been made, or throws why it could not be.
  const Member& member() const { return member_.get(); }
  /// The same, but it returns that error, or null.
  std::exception_ptr error() const noexcept try {
    member();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
  void cancel() { cancelled_ = true; }
  void throw_if_cancelled() const {
    if (cancelled_) throw NcclError(nccl_code::invalid_usage, "the communicator was given up");
  }

  /// Whether this is the first time that one of its calls goes to the real NCCL.
  bool becomes_unprotected() { return !unprotected_.exchange(true); }
  void revoke() { revoked_ = true; }
  bool is_revoked() const { return revoked_; }

  /// An id that all ranks get which have made the same children in that way.
  std::string id_of_child(const std::string& way) {
    const std::string& parent = member().clique->id();
    const std::lock_guard lock(mutex_);
    return parent + "/" + way + "#" + std::to_string(children_[way]++);
  }

  /// Splits must run in the order of their calls. The result is ready once the one before has let
  /// go of its promise.
  std::shared_future<void> follow_splits(std::promise<void>& own) {
    const std::lock_guard lock(mutex_);
    return std::exchange(latest_split_, own.get_future());
  }

  int add_reduction(const ScaledSum& sum) {
    const std::lock_guard lock(mutex_);
    int number = nccl_reductions.size();
    while (!sums_.emplace(number, sum).second) ++number;
    return number;
  }
  ScaledSum reduction(int number, bool remove = false) {
    const std::lock_guard lock(mutex_);
    const auto found = sums_.find(number);
    if (found != sums_.end()) return remove ? sums_.extract(found).mapped() : found->second;
    throw NcclError(nccl_code::invalid_argument, "the reduction is " + std::to_string(number) +
                                                     ", which this communicator has not made");
  }

 private:
  std::atomic<bool> cancelled_{false};
  std::atomic<bool> revoked_{false};
  std::atomic<bool> unprotected_{false};
  std::mutex mutex_;
  std::map<std::string, int> children_;
  std::shared_future<void> latest_split_;
  std::map<int, ScaledSum> sums_;
  std::shared_future<Member> member_;  // It goes first, and waits for its thread.
};

/// dp's communicators. Each is an address in a block that holds nothing, so that the real NCCL's
/// are told apart without a lock, and one that was destroyed is still known to be dp's.
class Handles {
 public:
  bool owns(Comm comm) const noexcept {
    const std::less<const void*> before;
    return !before(comm, block_.data()) && before(comm, block_.data() + block_.size());
  }

  std::vector<std::shared_ptr<Handle>> all() const {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<Handle>> handles;
    for (const auto& [comm, handle] : handles_) handles.push_back(handle);
    return handles;
  }
  bool empty() const {
    const std::lock_guard lock(mutex_);
    return handles_.empty();
  }

  Comm add(std::shared_ptr<Handle> handle) {
    const std::lock_guard lock(mutex_);
    if (handles_.size() == block_.size()) {
      throw NcclError(nccl_code::invalid_usage, "too many communicators are open");
    }
    for (;;) {
      const auto comm = reinterpret_cast<Comm>(&block_[next_++ % block_.size()]);
      if (handles_.count(comm) != 0) continue;
      handles_.emplace(comm, std::move(handle));
      return comm;
    }
  }

  std::shared_ptr<Handle> find(Comm comm) const {
    const std::lock_guard lock(mutex_);
    const auto found = handles_.find(comm);
    if (found == handles_.end())
      throw NcclError(nccl_code::invalid_argument, "the communicator has been destroyed");
    return found->second;
  }
  /// The caller holds it too, so that no clique is destroyed under the lock.
  void remove(Comm comm) {
    const std::lock_guard lock(mutex_);
    handles_.erase(comm);
  }

 private:
  std::array<std::uint64_t, std::size_t{1} << 14> block_{};
  mutable std::mutex mutex_;
  std::map<Comm, std::shared_ptr<Handle>> handles_;
  std::size_t next_ = 0;
};

}  // namespace dp::detail::shim
