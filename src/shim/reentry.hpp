#pragma once

#include <future>
#include <utility>

namespace dp::detail::shim {

/// Counts how deep this thread is in the shim.
class Entry {
 public:
  Entry() noexcept { ++depth; }
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
  ~Entry() { --depth; }

  /// Whether the real NCCL, at work for this thread, is calling one of its own exported functions.
  static bool is_nested() { return depth > 1; }

 private:
  static inline thread_local int depth = 0;
};

/// Runs `body` on a new thread, which is in none of the real NCCL's groups.
template <class Body>
auto on_own_thread(Body body) {
  return std::async(std::launch::async, [body = std::move(body)]() mutable {
    const Entry entry;
    // The future would keep all that the body holds.
    const Body own = std::move(body);
    return own();
  });
}

}  // namespace dp::detail::shim
