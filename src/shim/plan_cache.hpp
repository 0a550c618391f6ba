#pragma once

#include <algorithm>
#include <cstddef>
#include <list>

namespace dp::detail::shim {

/// A place for the plans of each large group of calls that comes again, as a training loop's do.
template <class Calls, class Plans>
class PlanCache {
 public:
  /// A group that comes to more operations than this would take too much memory to keep.
  static constexpr std::size_t most_operations = 8;

  /// Takes `count` calls of that many ranks. The result lasts until the next call. It is null the
  /// first time, so a loop over more groups than fit keeps no plans at all.
  Plans* seen_before(const Calls& calls, std::size_t count, std::size_t ranks) {
    if (count < least_calls * ranks || count > most_calls) return nullptr;
    const auto found = std::find_if(groups_.begin(), groups_.end(),
                                    [&](const Entry& kept) { return kept.calls == calls; });
    if (found != groups_.end()) {
      groups_.splice(groups_.begin(), groups_, found);
      return &groups_.front().plans;
    }
    groups_.push_front({calls, count, {}});
    for (count_ += count; count_ > most_calls || groups_.size() > most_groups; groups_.pop_back())
      count_ -= groups_.back().count;
    return nullptr;
  }

 private:
  struct Entry {
    Calls calls;
    std::size_t count;
    Plans plans;
  };

  /// With fewer calls per rank, planning costs too little to be worth the memory.
  static constexpr std::size_t least_calls = 8;
  static constexpr std::size_t most_calls = std::size_t{1} << 17;
  static constexpr std::size_t most_groups = 32;

  std::list<Entry> groups_;  // The most recently used is first.
  std::size_t count_ = 0;
};

}  // namespace dp::detail::shim
