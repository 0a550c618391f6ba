#pragma once

#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

#include "dp/detail/protocol/launch.hpp"
#include "fiber.hpp"
#include "scheduler.hpp"
#include "store_buffer.hpp"

namespace dp::detail::protocol {
struct Shared;
}

namespace dp::detail::simulation {

/// One block of a protocol kernel, and what dp/detail/protocol/kernels.hpp asks of one. It has one
/// to four threads, which take turns as the seed decides. Every access is checked against what its
/// GPU may touch.
class ThreadBlock {
 public:
  ThreadBlock(World& world, int gpu, unsigned index,
              std::shared_ptr<const protocol::Launch> launch);
  ThreadBlock(const ThreadBlock&) = delete;
  ThreadBlock& operator=(const ThreadBlock&) = delete;
  ~ThreadBlock();

  // For the KernelRunner.

  int gpu() const { return gpu_; }
  /// Runs it for a while, and adds the traffic of that time to `job`.
  void advance(Job& job);
  /// Whether advance() would do anything. It wakes the threads whose wait may be over.
  bool can_advance();
  bool finished() const;
  Duration next_deadline(bool with_host) const;

  // For its threads.

  static constexpr unsigned quick_tries = 2;

  unsigned index() const { return index_; }
  unsigned thread() const { return running_; }
  unsigned threads() const { return static_cast<unsigned>(threads_.size()); }
  unsigned warp_threads() const { return warp_threads_; }

  /// Threads that meet at barriers on different lines break a rule.
  void sync(int line = __builtin_LINE()) { any(false, line); }
  bool any(bool condition, int line = __builtin_LINE());
  double warp_sum(double value);
  void add(std::uint64_t& sum, std::uint64_t part) {
    warp_sum(0);
    sum += part;
  }
  static void merge(std::uint32_t& bits, std::uint32_t more) { bits |= more; }
  static void raise(std::uint32_t& most, std::uint32_t value) { most = std::max(most, value); }
  static unsigned lowest(std::uint32_t bits) { return __builtin_ctz(bits); }
  static unsigned ones(std::uint32_t bits) { return __builtin_popcount(bits); }

  template <class T>
  T read(const T* from) {
    touch(from, sizeof(T), alignof(T), false);
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }
  template <class T>
  void write(T* to, T value) {
    touch(to, sizeof(T), alignof(T), false);
    std::memcpy(to, &value, sizeof value);
  }
  protocol::Vector read_once(const protocol::Vector* from) { return read(from); }
  void write_once(protocol::Vector* to, protocol::Vector vector) { write(to, vector); }
  bool try_lock(std::uint32_t* word);
  std::uint64_t fetch_add(std::uint64_t* word, std::uint64_t amount) {
    const std::uint64_t old = read(word);
    write(word, old + amount);
    return old;
  }

  std::uint64_t load(const std::uint64_t* from);
  protocol::Vector load(const protocol::Vector* from);
  void store(std::uint64_t* to, std::uint64_t value);
  void store(protocol::Vector* to, protocol::Vector vector);
  void release();
  void acquire();

  std::uint64_t now() const;
  void pause(std::uint64_t until, bool on_host);
  void trap();
  static void near_end() {}

 private:
  enum class State : std::uint8_t { ready, at_barrier, at_warp_sum, paused, finished };

  struct Thread {
    std::unique_ptr<Fiber> fiber;
    State state = State::ready;
    double summand = 0;
    /// It sees all the stores that had landed when OldValues counted this many.
    std::uint64_t sees = 0;
    Duration until{};
    bool on_host = false;
    /// Its latest loads. While it is paused, a change to any of them wakes it.
    std::array<std::pair<const std::uint64_t*, std::uint64_t>, 12> loaded{};
    std::size_t loads = 0;
  };

  /// Faults unless the access is allowed, and counts its bytes. Only a store may cross a link.
  const Block& touch(const void* address, std::size_t bytes, std::size_t alignment, bool stores);
  std::uint64_t load_word(const std::uint64_t* from, const Block& memory);
  void suspend(State state);
  void maybe_switch();
  /// Ends the kernel for good, and does not return to the thread.
  void crash(int code, const char* problem);

  World& world_;
  int gpu_;
  unsigned index_;
  bool timed_;
  bool loads_early_;
  std::shared_ptr<const protocol::Launch> launch_;
  std::shared_ptr<protocol::Shared> shared_;
  std::vector<Thread> threads_;
  unsigned warp_threads_ = 1;
  unsigned running_ = 0;
  bool crashed_ = false;

  unsigned at_barrier_ = 0;
  int barrier_line_ = 0;
  std::uint64_t barriers_ = 0;
  std::array<bool, 2> conditions_{};  // By the parity of the barrier.

  StoreBuffer stores_;
  std::array<const Block*, 8> recent_{};
  std::size_t next_recent_ = 0;
  // The bytes since the latest advance().
  std::uint64_t local_bytes_ = 0;
  std::vector<std::uint64_t> from_host_bytes_;  // By socket.
  std::vector<std::uint64_t> to_host_bytes_;    // By socket.
  std::map<int, std::uint64_t> peer_bytes_;
};

/// Shared memory, which holds junk at first.
std::shared_ptr<protocol::Shared> make_shared_memory(Random& random);
/// Runs the current thread of `block`.
void run_protocol(ThreadBlock& block, protocol::Shared& shared, const protocol::Launch& launch);

}  // namespace dp::detail::simulation
