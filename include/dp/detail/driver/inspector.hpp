#pragma once

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dp/detail/driver/driver.hpp"
#include "dp/detail/driver/fork.hpp"

namespace dp::detail {

/// What the operating system says. An empty optional could not be read.
struct HostFacts {
  /// One GPU's place on the bus.
  struct Slot {
    Device device = 0;
    bool in_sysfs = false;
    std::optional<bool> iommu_translates;
    /// The bridges above it that send peer traffic up to the CPU.
    std::optional<std::vector<std::string>> acs_bridges;
    int numa_node = -1;
    bool far_from_cpus = false;  ///< This process may run on none of the CPUs that are near it.
  };

  std::optional<std::uint64_t> shm_free;               ///< 0 if /dev/shm is missing or read-only.
  std::optional<std::vector<std::string>> interfaces;  ///< Those that are up.
  std::vector<Slot> slots;
  std::optional<int> gpus_on_bus;
  std::string kernel_module;  ///< Its version; empty if none is loaded.
  bool wsl = false;
  bool virtual_machine = false;
  bool nvswitch = false;
  bool fabric_manager = false;  ///< Its process is visible, which from a container it is not.
  std::optional<std::chrono::system_clock::time_point> booted;
  /// When each live process started, after the boot.
  std::map<std::int64_t, std::chrono::seconds> processes;
  std::map<std::string, std::string> settings;  ///< NCCL_* and DP_*.
  std::optional<std::string> kernel_log;        ///< Only dp::diagnose() fills it in.
};

/// One GPU as NVML sees it, whatever the mask. 0 stands for a figure that it would not give.
struct Card {
  std::string name;
  std::string bus_id;
  std::string problem;  ///< Why it does not answer.
  bool mig = false;
  bool exclusive = false;
  int width = 0;
  int max_width = 0;
  int generation = 0;  ///< Of PCIe, as is the width.
  int max_generation = 0;
  std::uint64_t bar1_bytes = 0;
  std::uint64_t bar1_used = 0;
  int power_limit_watts = 0;
  bool processes_known = false;
  std::vector<std::int64_t> processes;  ///< Other than this one.
  std::uint64_t process_bytes = 0;

  // Counted since the driver was loaded.
  std::optional<std::uint64_t> pcie_replays;
  std::optional<std::uint64_t> ecc_corrected;
  std::optional<std::uint64_t> ecc_uncorrected;
  std::optional<std::uint64_t> nvlink_errors;

  int nvlinks = 0;  ///< Those that are up.
  bool repair_due = false;
  std::vector<std::string> throttled_by;  ///< Without its power limit, which is normal.
  std::string fabric_problem;
};

struct CardList {
  std::string problem;  ///< Why NVML gave nothing.
  std::string driver_release;
  std::string driver_path;
  std::string runtime_path;
  std::vector<Card> cards;
};

/// Runs only during this process's time slices on a GPU that another program shares. While it runs
/// the process keeps each slice to its end, so new work need not wait for the next one.
class SliceClock {
 public:
  /// It has a kernel, which ends by itself after this. Other work may have to wait as long.
  static constexpr Duration longest_launch = std::chrono::milliseconds(200);

  virtual ~SliceClock() = default;

  /// Starts or prolongs it, and reads it once a slice has begun. Empty if none came.
  virtual std::optional<Duration> start() = 0;
  /// Empty if it has stopped by itself, which it may do half of longest_launch after start().
  virtual std::optional<Duration> read() = 0;
  /// Until this call, a free on that GPU may wait for it.
  virtual void stop() noexcept = 0;
};

/// What diagnosis asks of a machine beyond Driver, from which a driver may also derive. The
/// defaults describe this host, without a GPU.
class Inspector {
 public:
  virtual ~Inspector() = default;

  /// Calls neither CUDA nor NVML, so it cannot hang on a GPU.
  virtual HostFacts host(gsl::span<const Gpu> gpus);
  /// Calls neither CUDA nor NVML, unlike Driver::environment().
  virtual bool was_forked() { return fork_depth() > 0; }
  virtual CardList cards() { return {"dp was built without CUDA", "", "", "", {}}; }
  /// Enqueues arithmetic that loads the whole GPU for about `time`.
  virtual Status burn(Queue /*queue*/, Duration /*time*/) {
    return Status::cuda(cuda_code::no_device, "CUDA");
  }
  /// Null if there can be none. Throws as a failed call does.
  virtual std::unique_ptr<SliceClock> slice_clock(Device /*gpu*/, const char* /*call*/) {
    return nullptr;
  }
  /// A copy of a simulated machine, as a new process would find it. Null for a real machine.
  virtual std::shared_ptr<Driver> clone() { return nullptr; }
  /// False only for a simulated machine on which no link and no NCCL can end a process, so that a
  /// child would find nothing.
  virtual bool may_hang_or_crash() { return true; }
  /// Only a simulated machine can say yes, since a real one takes the process down with it.
  virtual bool lost_power() { return false; }
  /// False only for a simulated machine that does one piece of work at a time.
  virtual bool works_in_parallel() { return true; }
  /// A transfer of this size fares as every larger one does. Only a simulated machine knows one.
  virtual std::uint64_t largest_distinct_transfer() {
    return std::numeric_limits<std::uint64_t>::max();
  }
  /// The largest call with which to time a Communicator's kernels. Only a simulated machine has a
  /// limit, since it runs them word by word.
  virtual std::uint64_t largest_timed_by_kernels() {
    return std::numeric_limits<std::uint64_t>::max();
  }
};

/// The driver itself if it is an Inspector, and otherwise one with the defaults.
Inspector& inspector_of(Driver& driver);

/// Whether the environment makes each launch wait for its kernel.
inline bool launches_block() {
  const char* const value = std::getenv("CUDA_LAUNCH_BLOCKING");
  return value != nullptr && std::string_view(value) == "1";
}

/// Reads proc, sys, dev and etc under `root`, and this process's environment. It only reads.
HostFacts read_host(const std::string& root, gsl::span<const Gpu> gpus);

/// What dmesg would print, or dev/kmsg under another root than "/". Empty if it is closed to this
/// user.
std::optional<std::string> read_kernel_log(const std::string& root);

/// A bus id as sysfs spells it. CUDA and NVML differ from that in case and padding.
std::string sysfs_bus_id(const std::string& bus_id);

/// Something about a host that is known to make NCCL fail with a system error.
struct NcclObstacle {
  std::string id;  ///< Of the known error that has its remedy.
  std::string what;
};

std::vector<NcclObstacle> nccl_obstacles(const HostFacts& host);
/// The obstacles on this host, as a clause for an error message. It starts with "; ".
std::string nccl_host_clause(Driver& driver, const Topology& topology);

}  // namespace dp::detail
