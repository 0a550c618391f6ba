#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

#include "dp/detail/execution/engine.hpp"
#include "dp/detail/execution/process_transports.hpp"
#include "dp/detail/execution/watchdog.hpp"

namespace dp::detail {

/// Queues the calls of a Communicator's ranks. Whatever can release a stream is on it before a call
/// returns, fallbacks included, so no host thread is ever needed to launch anything. Any thread may
/// call it.
///
/// It has an Engine of its own for this process's GPUs, which keeps the report. Where those are all
/// the ranks, that also opens and probes the transports.
class StreamEngine {
 public:
  /// Throws as Communicator::all does.
  StreamEngine(DeviceList ranks, Options options, ChildProbe child_probe);
  /// For the one rank of a process. If it throws, it does so in all of them.
  StreamEngine(std::unique_ptr<ProcessGroup> processes, Device device, Options options);
  StreamEngine(const StreamEngine&) = delete;
  StreamEngine& operator=(const StreamEngine&) = delete;
  /// Waits for the calls that can still finish, and aborts the rest.
  ~StreamEngine();

  /// Joins the engines of other machines. All ranks call it, before any other member. If it throws,
  /// it does so on all of them.
  void connect(const AllRanks& all, Machines machines);

  const Engine& engine() const { return *engine_; }
  const LaunchLimits& limits() const { return limits_; }
  /// By rank. Where another process's would be, it has this one's GPU.
  const DeviceList& devices() const { return devices_; }
  /// Null if all ranks are in this process.
  ProcessGroup* processes() const { return processes_.get(); }
  /// What the report calls the GPU of this process's one rank.
  Device gpu_number() const { return transports_->devices()[local(0)]; }
  /// Null if all ranks are on this machine.
  const NetworkLayout* network() const { return network_ ? &network_->layout() : nullptr; }

  /// With processes: gathers host memory from every rank, behind the calls that are queued, and
  /// waits. It counts as no operation.
  void all_gather(const void* mine, void* all, std::uint64_t bytes);

  // These take a rank as the program numbers it.
  void enqueue(int rank, const LaunchPlan& plan, Stream stream, const char* call);
  void check();
  /// Whether the rank's calls outside graphs have all ended.
  bool is_idle(int rank);
  /// Whether a failure has reached one of the rank's kernels.
  bool has_failed_call(int rank) const;
  /// Waits for the stream, or without one for the rank's latest call outside a graph.
  void synchronize(int rank, std::optional<Stream> stream);
  void abort(int rank, std::string_view reason) noexcept;
  Report report(int rank);
  /// Fails the Communicator, waits for the rank's calls, and says how many collectives succeeded.
  std::uint64_t stop(int rank);
  /// For an error after which the ranks are out of step.
  void fail(const std::exception_ptr& error) noexcept { watchdog_->fail(error); }

 private:
  /// One rank's kernels share their state, so each must wait for the one before.
  struct Order {
    std::mutex mutex;
    OwnedEvent latest;  ///< Recorded behind each call outside a graph.
    std::atomic<Stream> stream{nullptr};
    std::atomic<bool> started{false};
    OwnedEvent captured;  ///< For a call in the same capture as the one before, on another stream.
    std::uint64_t capture = 0;
    Stream capture_stream = nullptr;
    const WorkStream* to_host = nullptr;  ///< For copy engines, beside the caller's stream.
    std::atomic<CollectiveKind> kind{CollectiveKind::barrier};
    std::atomic<const char*> route{nullptr};
  };

  Driver& driver() const { return engine_->driver(); }
  Device device(int rank) const { return devices_[rank]; }
  /// A rank's number on its machine, which is what the kernels and the private members use.
  int local(int rank) const { return processes_ ? processes_->rank() : rank; }
  /// Whether `own` holds in every process, all of which must call it.
  bool everywhere(bool own) const { return processes_ ? processes_->everywhere(own) : own; }

  // stream_engine_setup.cpp
  void start(DeviceList own_devices, Options options, ChildProbe child_probe);
  void set_up();
  /// Has `queue_one` queue something on dp's stream of each of this process's ranks, and waits for
  /// it even after a failure, since it uses the memory.
  Status on_own_queues(Duration limit, const std::function<Status(int rank, Queue)>& queue_one);
  Status await_own_queues(Duration limit);
  void try_kernels();
  void probe(bool with_nccl);
  void gather(const LaunchLimits& limits, const void* mine, void* all, std::uint64_t bytes);
  void start_nccl();
  void connect_nccl(const char* operation);
  /// Comes before each call that NCCL would carry. It starts NCCL again if that is due after an
  /// error, and if all ranks can be brought to a halt there.
  void retry_nccl();
  bool halt_processes();

  // stream_copies.cpp
  /// Readies copy engines, if only the host joins the ranks or the routes are to be timed.
  void start_copies();
  void launch_copies(int rank, protocol::Launch launch, Queue queue, const char* call);

  // stream_measurement.cpp
  class Measurer;
  void measure();
  /// NCCL never carries less.
  std::uint64_t least_nccl_bytes() const;

  using Bytes = ProtocolMemory::Bytes;
  void follow_earlier_calls(int rank, Queue queue, bool capturing, const char* call);
  /// Returns the route, as the report names it. With `kernels_only` it uses no NCCL and no copies.
  const char* launch_parts(int rank, const LaunchPlan& plan, Queue queue, bool kernels_only,
                           const char* call);
  void launched(Status status, Queue queue, const char* call) const;
  Status query(int rank, std::optional<Stream> stream);
  bool drain();

  std::unique_ptr<ProcessGroup> processes_;
  std::shared_ptr<Engine> engine_;
  std::optional<ProcessTransports> process_transports_;
  StreamTransports* transports_ = nullptr;
  DeviceList devices_;
  LaunchLimits limits_;
  std::unique_ptr<ProtocolMemory> memory_;
  std::optional<GuardedNccl> nccl_;
  std::optional<Network> network_;
  std::unique_ptr<Watchdog> watchdog_;
  std::vector<Queue> own_queues_;  // dp's streams, one for each of this process's ranks.
  Queue own_queue_{};              // The first of them.
  std::deque<Order> orders_;
  Memory gathered_;  // It is kept, since pinning and freeing take far longer than a small gather.
  std::atomic<std::uint64_t> nccl_calls_{0};  // With processes: those that NCCL would carry.
  std::atomic<unsigned> missed_halts_{0};
  std::atomic<int> nccl_restarts_{0};
  bool measures_ = false;
  // Sets of links that pieces go round, each by rank. The first is for calls that were not timed.
  std::vector<std::vector<protocol::RankSet>> bypasses_;
  std::shared_ptr<void> watch_;
};

}  // namespace dp::detail
