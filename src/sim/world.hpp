#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "handles.hpp"
#include "heap.hpp"
#include "host_wait.hpp"
#include "kernel_runner.hpp"
#include "peers.hpp"

namespace dp::detail::simulation {

/// The whole state of one machine. `mutex` guards all that is not const.
struct World {
  explicit World(sim::Description machine);

  bool has(Device device) const { return device.ordinal() >= 0 && device.ordinal() < gpu_count; }

  /// Whether the copies, kernels and collectives that this thread queues now are to have effects.
  bool moves_bytes() const {
    return description.move_bytes && timing_threads.count(std::this_thread::get_id()) == 0;
  }

  /// Records a broken rule.
  void violate(const char* call, const std::string& problem);
  /// Records a broken rule for which CUDA refuses the call, and returns `code`.
  Status refuse(const char* call, int code, const std::string& problem);
  /// Counts a fallible call; true if it is the one that fail_call() chose.
  bool chosen_to_fail(const char* call);
  /// Gives GPUs a sticky error, and stops their work.
  void poison(GpuSet gpus, int code);
  /// Whether any of these GPUs has one already.
  bool has_failed(GpuSet gpus) const { return (poisoned_ & gpus) != 0; }
  /// The sticky error that a call on these GPUs meets, if any.
  Status health(const char* call, GpuSet gpus);

  /// Whether a kernel on `gpu` may touch these bytes. If not it faults, as on a real GPU.
  bool kernel_may_touch(const char* call, int gpu, const void* address, std::uint64_t bytes);
  /// Runs `action` as soon as all work now queued on `gpus` is done, which is the mark returned.
  Mark after_work(GpuSet gpus, std::function<void()> action);
  /// The GPUs whose work a free of this block waits for.
  GpuSet free_waits_for(const Block& block) const;

  /// Equal arguments give one object, so that transfers on a slow way share what is left of it.
  std::shared_ptr<const sim::Model::Path> path(const sim::Hop& hop, double slowdown = 1);
  /// The way over a link, slow if a fault says so.
  std::shared_ptr<const sim::Model::Path> peer_path(int from, int to, std::uint64_t bytes);
  /// The way of a kernel's accesses to or through the host, slow if a fault says so.
  std::shared_ptr<const sim::Model::Path> kernel_path(const sim::Hop& hop, std::uint64_t bytes);
  /// Adds direct peer traffic to a job, slow or hung if a fault says so, and gives its corruption.
  std::optional<sim::Corruption> add_peer_flow(Job& job, int from, int to, std::uint64_t bytes);

  const sim::Description description;
  const sim::Model model;
  const int gpu_count;

  std::mutex mutex;
  sim::Statistics statistics;
  Random random;
  Faults faults;
  Heap heap;
  Peers peers;
  Scheduler scheduler;
  Handles handles;
  HostWait host_wait;
  KernelRunner kernels{*this};

  GpuSet opened = 0;
  GpuSet protocol_loaded = 0;
  std::vector<std::string> violations;
  std::uint64_t wait_to_drop = 0;  ///< In the count of Statistics::event_waits.
  std::uint64_t call_to_fail = 0;  ///< In the count of Statistics::driver_calls.
  const char* failed_call = "";
  std::set<std::thread::id> timing_threads;  ///< Those in Phase::timing, in which no other nests.
  bool nccl_loaded = false;
  /// One entry for each group that NCCL has yet to enqueue: the thread that launched it.
  std::vector<std::thread::id> nccl_launchers;
  /// The frees that outlasted their timeout and are still waiting, with their blocks' devices.
  std::map<const Block*, Device> stalled_frees;

 private:
  GpuSet poisoned_ = 0;
  int sticky_code_ = 0;
  std::map<std::pair<int, double>, std::shared_ptr<const sim::Model::Path>> paths_;
};

}  // namespace dp::detail::simulation
