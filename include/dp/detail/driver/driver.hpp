#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <gsl/span>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dp/detail/driver/communicators.hpp"
#include "dp/detail/driver/process_state.hpp"
#include "dp/detail/driver/status.hpp"
#include "dp/detail/protocol/launch.hpp"
#include "dp/detail/values/layout.hpp"
#include "dp/detail/values/reduce_types.hpp"
#include "dp/options.hpp"
#include "dp/reduction.hpp"
#include "dp/stream.hpp"
#include "dp/topology.hpp"

struct CUevent_st;

namespace dp::detail {

using Event = CUevent_st*;

/// A stream and the device that it belongs to.
struct Queue {
  Device device = 0;
  Stream stream = nullptr;
};

/// cudaStreamPerThread, which names another stream on every thread, NCCL's own included.
inline bool is_per_thread(Stream stream) { return reinterpret_cast<std::uintptr_t>(stream) == 2; }

/// The facts that explain a missing GPU. They can be had when nothing else works.
struct Environment {
  bool simulated = false;
  bool built_with_cuda = true;
  int driver_version = 0;  ///< 0 if there is no driver.
  int runtime_version = 0;
  std::optional<std::string> mask;    ///< CUDA_VISIBLE_DEVICES, if it is set.
  std::optional<int> installed_gpus;  ///< NVML's count, which ignores the mask.
  bool forked = false;                ///< This process was forked and has not called exec.
};

enum class MemoryKind : std::uint8_t {
  device,       ///< From cudaMalloc: the one kind that peer access covers.
  device_only,  ///< From a pool, or mapped with the virtual memory API.
  managed,
  pinned,
  pageable,  ///< Any address that CUDA does not know.
};

struct Location {
  MemoryKind kind = MemoryKind::pageable;
  Device device = Device::host();  ///< The owner, for the two device kinds.
  /// The allocation around the address, or for the virtual memory API the reserved range, whose
  /// other parts may be on other GPUs. Both are 0 where it is unknown.
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
};

/// Where one kernel's arguments lie in a rank's table. Only the driver that made it reads it.
struct TableEntry {
  std::array<std::uint64_t, 6> words{};
};

/// An element-wise reduction of the inputs, from left to right. A `wide` buffer holds partial
/// results, of stored_size(). Integers are wide only in an exact mean. Buffers are aligned to their
/// elements, and the output overlaps no input.
struct ReduceLaunch {
  DType dtype = DType::float32;
  Reduction reduction = Reduction::sum;  ///< A mean is reduced as a sum.
  int divisor = 1;                       ///< Divides the result before it is stored.
  std::uint64_t elements = 0;
  int input_count = 0;  ///< At least 1.
  std::array<const void*, max_reduce_inputs> inputs{};
  std::array<bool, max_reduce_inputs> wide_inputs{};
  void* output = nullptr;
  bool wide_output = false;
  /// An integer mean does not wrap and an 8-bit infinity is kept, neither of which holds in NCCL.
  bool exact = false;

  // Each buffer's checksum is added to the word that it points at, unless that is null.
  std::array<std::uint64_t*, max_reduce_inputs> input_sums{};
  std::uint64_t* output_sum = nullptr;
  std::uint64_t first_element = 0;  ///< Times a buffer's stored_size(), this is its position.

  bool exact_mean() const { return exact && reduction == Reduction::mean && is_integer(dtype); }
};

/// What a series of driver calls is for.
enum class Phase : std::uint8_t {
  setup,
  operation,
  fallback,
  timing,  ///< Only the time of the work matters, so a simulator need not move its bytes.
};

/// All that dp asks of a machine. Every member is thread-safe, leaves the thread's current device
/// and last CUDA error as it found them, and throws nothing but std::bad_alloc. Once the process
/// is exiting or has forked, the members that free things leak them instead.
class Driver {
 public:
  virtual ~Driver() = default;

  ProcessState& process() noexcept { return process_; }

  // Devices.
  virtual Environment environment() = 0;
  /// A status's name and meaning, such as "cudaErrorTooManyPeers: peer mapping resources
  /// exhausted".
  virtual std::string describe(Status status) = 0;
  virtual Status count_devices(int& count) = 0;
  /// Creates the context and loads every kernel, since a first launch may wait for the whole
  /// device. Cheap the second time. Comes before any other use of the device.
  virtual Status open(Device device) = 0;
  virtual Status detect(gsl::span<const Device> devices, Topology& topology) = 0;
  /// Lets `from` reach `to`. Passes on 704 like any other code.
  virtual Status enable_peer(Device from, Device to) = 0;
  virtual Status disable_peer(Device from, Device to) = 0;

  // Memory.
  /// On the host this is pinned, for every device. Aligned to 256 bytes.
  virtual Status allocate(Device device, std::uint64_t bytes, void*& address) = 0;
  /// A free waits for all work on the device. After `timeout` it is left to finish behind that
  /// work, and the result is pending.
  virtual Status release(Device device, void* address, Duration timeout) noexcept = 0;
  /// Whether such a free is still waiting, on this GPU or in pinned memory; for the host, anywhere.
  /// Until it ends, a launch on that GPU blocks without a deadline, whichever thread makes it.
  virtual bool free_is_stalled(Device /*device*/) noexcept { return false; }
  virtual Status locate(const void* address, Location& location) = 0;
  /// Whether this address in another GPU's memory is mapped for the kernels of `gpu`.
  virtual bool is_mapped(Device /*gpu*/, const void* /*address*/) { return false; }

  /// The NUMA node whose memory is nearest to an open GPU, or -1 if that is unknown.
  virtual int numa_node(Device /*gpu*/) { return -1; }
  /// Calls `job` on this thread. The host memory that it pins or first touches comes from that NUMA
  /// node, unless the node is -1 or full, or the program has a policy of its own.
  virtual void on_numa_node(int /*node*/, const std::function<void()>& job) { job(); }

  // Streams and events. dp's streams do not synchronise with the default stream. The kernels of an
  // urgent one start ahead of others that are waiting for room.
  virtual Status create_stream(Device device, Stream& stream, bool urgent) = 0;
  virtual void destroy_stream(Queue queue) noexcept = 0;
  /// Invalid-handle if the stream is known to be another device's.
  virtual Status inspect_stream(Queue queue, bool& capturing) = 0;
  /// A number for the capture that a capturing stream is part of.
  virtual Status capture_of(Queue queue, std::uint64_t& capture) = 0;
  virtual Status query_stream(Queue queue) = 0;
  virtual Status create_event(Device device, Event& event) = 0;
  virtual void destroy_event(Device device, Event event) noexcept = 0;
  virtual Status record(Queue queue, Event event) = 0;
  /// Holds back the queue's later work until the event's latest record, on any device, is done.
  virtual Status wait(Queue queue, Event event) = 0;
  virtual Status query_event(Device device, Event event) = 0;

  // Work. Each of these enqueues and returns, but a copy with pageable memory may first wait for
  // the queue; once it returns, a pageable source has been read.
  /// Between two GPUs this is a peer copy, which passes through the host unless the link is open.
  virtual Status copy(Queue queue, Device to_device, void* to, Device from_device, const void* from,
                      std::uint64_t bytes) = 0;

  /// Appends the arguments of one launch to `table`, which the caller copies to the device, at an
  /// address aligned to 256 bytes, before it launches. The list is not empty.
  virtual TableEntry encode_moves(gsl::span<const Move> moves, std::vector<std::byte>& table) = 0;
  /// One kernel that does all the moves, in no order. It touches no byte outside them but their
  /// sums' words, which lie at the start of the table.
  virtual Status move(Queue queue, void* table, const TableEntry& entry, void* scratch) = 0;
  /// Takes moves that only read, and are aligned to their elements. For every `block` bytes of each
  /// it writes a Projection, starting at the move's word.
  virtual Status project(Queue queue, void* table, const TableEntry& entry, void* scratch,
                         DType dtype, std::uint64_t block) = 0;
  virtual Status reduce(Queue queue, const ReduceLaunch& launch) = 0;

  /// Loads the protocol's kernels on an open GPU. They are large, and blocking calls need none.
  /// Lowers `blocks` to how many of their blocks that GPU is sure to run at once.
  virtual Status load_protocol(Device device, unsigned& blocks) = 0;
  /// The queue may be capturing.
  virtual Status launch(Queue queue, const protocol::Launch& launch) = 0;

  // NCCL.
  /// Prefers an NCCL that is already in the process; otherwise loads `path`, or the default.
  virtual NcclLibrary load_nccl(const std::string& path) = 0;
  /// Starts the init, after load_nccl has succeeded. Sets `communicators` even on failure, so
  /// that the caller can read the message and abort.
  virtual Status connect(gsl::span<const Device> ranks,
                         std::unique_ptr<Communicators>& communicators) = 0;

  // Time.
  virtual Duration now() noexcept = 0;
  /// Lets a little time pass between two polls of a wait that began at `since`: none at first,
  /// more as the wait drags on, and not much beyond `deadline`.
  virtual void pause(Duration since, Duration deadline) noexcept = 0;

  /// Has `tick` called every few milliseconds, on any thread but never twice at once, until the
  /// result is destroyed. It must not throw or wait. It returns when it next needs a call even if
  /// nothing happens, or Duration::max().
  virtual std::shared_ptr<void> watch(std::function<Duration()> tick) = 0;

  /// Brackets a phase, for profilers. Phases nest within one thread.
  virtual void enter(Phase phase, const char* name) noexcept = 0;
  virtual void leave() noexcept = 0;

 private:
  ProcessState process_;
};

/// "cudaMalloc gave error 2 (cudaErrorMemoryAllocation: out of memory)".
inline std::string explain(Driver& driver, Status status) {
  return std::string(status.call) + " gave error " + std::to_string(status.code) + " (" +
         driver.describe(status) + ")";
}

}  // namespace dp::detail
