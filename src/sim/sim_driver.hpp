#pragma once

#include <memory>

#include "dp/detail/driver/inspector.hpp"
#include "dp/detail/driver/sharing.hpp"
#include "world.hpp"

namespace dp::detail::simulation {

class SimDriver final : public Driver, public Inspector, public Sharing {
 public:
  explicit SimDriver(std::shared_ptr<World> world) : owner_(std::move(world)), world_(*owner_) {}

  Environment environment() override;
  std::string describe(Status status) override;
  Status count_devices(int& count) override;
  Status open(Device device) override;
  Status detect(gsl::span<const Device> devices, Topology& topology) override;
  Status enable_peer(Device from, Device to) override;
  Status disable_peer(Device from, Device to) override;

  Status allocate(Device device, std::uint64_t bytes, void*& address) override;
  Status release(Device device, void* address, Duration timeout) noexcept override;
  bool free_is_stalled(Device device) noexcept override;
  Status locate(const void* address, Location& location) override;
  bool is_mapped(Device gpu, const void* address) override;
  int numa_node(Device gpu) override;
  void on_numa_node(int node, const std::function<void()>& job) override;

  Status create_stream(Device device, Stream& stream, bool urgent) override;
  void destroy_stream(Queue queue) noexcept override;
  Status inspect_stream(Queue queue, bool& capturing) override;
  Status capture_of(Queue queue, std::uint64_t& capture) override;
  Status query_stream(Queue queue) override;
  Status create_event(Device device, Event& event) override;
  void destroy_event(Device device, Event event) noexcept override;
  Status record(Queue queue, Event event) override;
  Status wait(Queue queue, Event event) override;
  Status query_event(Device device, Event event) override;

  Status copy(Queue queue, Device to_device, void* to, Device from_device, const void* from,
              std::uint64_t bytes) override;
  TableEntry encode_moves(gsl::span<const Move> moves, std::vector<std::byte>& table) override;
  Status move(Queue queue, void* table, const TableEntry& entry, void* scratch) override;
  Status project(Queue queue, void* table, const TableEntry& entry, void* scratch, DType dtype,
                 std::uint64_t block) override;
  Status reduce(Queue queue, const ReduceLaunch& launch) override;
  Status load_protocol(Device device, unsigned& blocks) override;
  Status launch(Queue queue, const protocol::Launch& launch) override;

  NcclLibrary load_nccl(const std::string& path) override;
  Status connect(gsl::span<const Device> ranks,
                 std::unique_ptr<Communicators>& communicators) override;

  Duration now() noexcept override;
  void pause(Duration since, Duration deadline) noexcept override;
  std::shared_ptr<void> watch(std::function<Duration()> tick) override;
  void enter(Phase phase, const char* name) noexcept override;
  void leave() noexcept override;

  HostFacts host(gsl::span<const Gpu> gpus) override;
  bool was_forked() override;
  CardList cards() override;
  Status burn(Queue queue, Duration time) override;
  std::unique_ptr<SliceClock> slice_clock(Device gpu, const char* call) override;
  std::shared_ptr<Driver> clone() override;
  bool may_hang_or_crash() override;
  bool lost_power() override;
  bool works_in_parallel() override;
  std::uint64_t largest_distinct_transfer() override;
  std::uint64_t largest_timed_by_kernels() override {
    return world_.description.largest_kernel_sample;
  }

  std::shared_ptr<void> expect_other_processes() override;
  Status identify(Device device, GpuIdentity& identity) override;
  Link link_to_hidden(const GpuIdentity& own, const GpuIdentity& other) override;
  Status register_host(Device device, std::shared_ptr<std::byte> memory, std::uint64_t bytes,
                       std::shared_ptr<void>& registration) override;
  Status export_memory(Device device, void* address, IpcHandle& handle) override;
  Status import_memory(Device device, const IpcHandle& handle,
                       std::shared_ptr<void>& mapping) override;
  Status make_nccl_id(NcclId& id) override;
  Status connect_rank(Device device, const NcclMembership& membership,
                      std::unique_ptr<Communicators>& communicators) override;

 private:
  /// Whether a call works on a stream of another GPU than the one that it names.
  enum class Foreign : std::uint8_t { allowed, refused };

  // All of these need the lock.
  /// Whether the device is the host, or a GPU that is open and healthy.
  Status usable(const char* call, Device device);
  /// Makes the checks that begin a call on a GPU. `failure` is its code if fail_call() chose it.
  Status admit(const char* call, Device gpu, int failure = cuda_code::invalid_value);
  /// The same for a call on a stream; sets `stream` on success.
  Status admit(const char* call, Queue queue, Foreign foreign, SimStream*& stream);
  Status admit_peer_change(Lock& lock, const char* call, Device from, Device to);
  /// Blocks as a call without a deadline does. It is a violation if the call would never return.
  Status block(Lock& lock, const char* call, Mark mark);
  void check_not_launching(const char* call);
  /// It is a violation to launch a kernel while a free of that GPU's memory is stalled.
  void check_not_freeing(const char* call, Device gpu);
  /// Queues a kernel that reads and writes `traffic` bytes in all. `body` is given its GPU.
  Status launch_kernel(const char* call, Queue queue, std::uint64_t traffic,
                       std::function<void(int)> body);
  /// Lets kernels reach memory from elsewhere until the result is destroyed. It gives up the lock.
  std::shared_ptr<void> adopt(Lock& lock, std::shared_ptr<std::byte> memory, std::uint64_t bytes,
                              Device device);

  std::shared_ptr<World> owner_;
  World& world_;
  std::shared_ptr<ProcessFile> nccl_file_;  // Behind the latest id that it made.
  std::chrono::system_clock::time_point booted_ = std::chrono::system_clock::now();
};

}  // namespace dp::detail::simulation
