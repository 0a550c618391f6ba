#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "dp/detail/driver/driver.hpp"
#include "dp/detail/links/backoff.hpp"
#include "dp/detail/links/link_selection.hpp"
#include "dp/detail/links/verdict.hpp"

namespace dp::detail {

/// The peer links that dp has opened, and the verdicts on links and on NCCL. There is one for the
/// process, because that is how CUDA counts a GPU's peer slots, and because a link that is bad for
/// one group is bad for all. Any thread may call it.
class LinkTable {
 public:
  using Pair = LinkSelection::Pair;

  static LinkTable& of(Driver& driver) { return driver.process().link_table<LinkTable>(driver); }
  explicit LinkTable(Driver& driver) : driver_(driver) {}

  /// Those `candidates` that fit in `cap` slots per GPU, in the order in which to open them. Pairs
  /// are positions in the topology, lower first.
  std::vector<Pair> select(const Topology& topology, const std::vector<Pair>& candidates,
                           int cap) const {
    const std::vector<Gpu>& gpus = topology.gpus;
    std::vector<int> taken;
    for (const Gpu& gpu : gpus) taken.push_back(slots_taken(gpu.device));
    std::vector costs(gpus.size(), std::vector(gpus.size(), LinkCost::excluded));
    for (const auto& [a, b] : candidates) {
      const bool free = topology.links[a][b].kind == LinkKind::nvswitch ||
                        is_open(gpus[a].device, gpus[b].device);
      costs[a][b] = free ? LinkCost::free : LinkCost::slot;
    }
    return LinkSelection(topology, std::move(costs), std::move(taken), cap).choose();
  }

  /// Enables both directions, and keeps them if `probe()` returns true. Calls
  /// `refused(from, to, status)` in its place if CUDA refuses one. Returns whether they were kept.
  template <class Probe, class Refused>
  bool open(Device a, Device b, Probe probe, Refused refused) {
    // Only what is enabled just now may be disabled again: others may rely on anything older.
    std::vector<std::pair<Device, Device>> enabled;
    bool older = false;
    bool usable = true;
    for (const auto& [from, to] : {std::pair(a, b), std::pair(b, a)}) {
      const Status status = driver_.enable_peer(from, to);
      if (status.ok()) {
        enabled.emplace_back(from, to);
      } else if (status.is_cuda(cuda_code::peer_already_enabled)) {
        older = true;
      } else {
        refused(from, to, status);
        usable = false;
        break;
      }
    }
    if (usable) set_open(a, b, true);
    if (usable && probe()) return true;
    for (const auto& [from, to] : enabled) older = !driver_.disable_peer(from, to).ok() || older;
    set_open(a, b, older);
    return false;
  }

  /// Gives a link's slots back. Only for a process in which nothing else relies on the link.
  void close(Device a, Device b) {
    static_cast<void>(driver_.disable_peer(a, b));
    static_cast<void>(driver_.disable_peer(b, a));
    set_open(a, b, false);
  }

  /// For a link that something other than open() has opened.
  void set_open(Device a, Device b, bool open) {
    const std::lock_guard lock(mutex_);
    if (open) {
      open_.insert(std::minmax(a, b));
    } else {
      open_.erase(std::minmax(a, b));
    }
  }
  bool is_open(Device a, Device b) const {
    const std::lock_guard lock(mutex_);
    return open_.count(std::minmax(a, b)) != 0;
  }
  int slots_taken(Device gpu) const {
    const std::lock_guard lock(mutex_);
    return static_cast<int>(std::count_if(open_.begin(), open_.end(), [&](const GpuPair& link) {
      return link.first == gpu || link.second == gpu;
    }));
  }

  /// What this table calls a GPU that only other processes can see.
  Device number_for_hidden(const std::array<char, 16>& uuid) {
    constexpr int first_hidden = 1 << 16;
    const std::lock_guard lock(mutex_);
    return first_hidden + hidden_.try_emplace(uuid, hidden_.size()).first->second;
  }

  /// Those that have not expired.
  Verdicts verdicts() const {
    const Duration now = driver_.now();
    const std::lock_guard lock(mutex_);
    Verdicts standing = verdicts_;
    for (const auto& [link, verdict] : verdicts_.links) {
      if (verdict.expires <= now) standing.links.erase(link);
    }
    if (standing.nccl && standing.nccl->expires <= now) standing.nccl.reset();
    return standing;
  }
  /// Grows with each change to the verdicts. It takes no lock, so every operation can ask.
  std::uint64_t version() const noexcept { return version_.load(std::memory_order_acquire); }
  template <class Change>
  void change_verdicts(Change change) {
    const std::lock_guard lock(mutex_);
    version_.fetch_add(1, std::memory_order_release);
    change(verdicts_);
  }

  // These two give the verdict for an error its expiry, unless the one before it has none.
  void retire(const GpuPair& link, LinkVerdict verdict) {
    const Duration now = driver_.now();
    change_verdicts([&](Verdicts& verdicts) {
      const LinkVerdict* old = verdicts.find(link);
      if (verdict.state == LinkState::failed && (old == nullptr || old->expires != Duration::max()))
        verdict.expires = link_backoffs_[link].after_error(now);
      verdicts.links[link] = std::move(verdict);
    });
  }
  void retire(NcclVerdict verdict) {
    const Duration now = driver_.now();
    change_verdicts([&](Verdicts& verdicts) {
      const std::optional<NcclVerdict>& old = verdicts.nccl;
      if (old && old->needs_child) return;
      if (verdict.is_for_error() && (!old || old->expires != Duration::max()))
        verdict.expires = nccl_backoff_.after_error(now);
      verdicts.nccl = std::move(verdict);
    });
  }

  /// Held while a child process probes, so that groups which start together pay for one.
  std::mutex& child_mutex() { return child_mutex_; }

 private:
  Driver& driver_;
  mutable std::mutex mutex_;
  std::set<GpuPair> open_;  // Each holds a slot at both ends.
  std::map<std::array<char, 16>, int> hidden_;
  Verdicts verdicts_;
  std::map<GpuPair, Backoff> link_backoffs_;
  Backoff nccl_backoff_;
  std::atomic<std::uint64_t> version_{0};
  std::mutex child_mutex_;
};

}  // namespace dp::detail
