#include "process.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

namespace dp::detail::gpu {
namespace {

// Trivially destructible, so that they can be read at any point of the exit.
std::atomic<bool> cuda_started{false};
std::atomic<bool> is_child{false};
std::atomic<bool> is_heir{false};
std::atomic<bool> exiting{false};
std::atomic<int> helpers{0};

void after_fork() {
  is_child = true;
  is_heir = cuda_started.load();
  helpers = 0;
}

void before_teardown() {
  if (exiting.exchange(true)) return;
  const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  while (helpers > 0 && std::chrono::steady_clock::now() < limit) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// At load time, because the program may start CUDA and fork before it first calls dp.
[[maybe_unused]] const int fork_watch = pthread_atfork(nullptr, nullptr, after_fork);

}  // namespace

bool forked() noexcept { return is_child; }
bool inherited_cuda() noexcept { return is_heir; }
bool must_leak() noexcept { return exiting || is_heir; }

void watch_for_exit() noexcept {
  cuda_started = true;
  static_cast<void>(std::atexit(before_teardown));
}

void helper_started() noexcept { ++helpers; }
void helper_finished() noexcept { --helpers; }

}  // namespace dp::detail::gpu
