#pragma once

#include <cuda_runtime_api.h>

#include <atomic>

#include "dp/detail/driver/inspector.hpp"
#include "dp/detail/driver/sharing.hpp"
#include "process.hpp"
#include "stalled_frees.hpp"

namespace dp::detail::gpu {

/// The handle that names a stream however this file or NCCL was compiled.
inline cudaStream_t native(Stream stream) noexcept {
  return stream != nullptr ? stream : cudaStreamLegacy;
}

/// The meaning of a TableEntry's words.
struct TiledLaunch {
  std::uint64_t records_at = 0;  ///< In bytes from the table's start.
  std::uint64_t tile_records_at = 0;
  std::uint64_t tiles = 0;
  std::uint64_t strided = 0;  ///< Whether any move is.
  std::uint64_t index_shift = 0;
  std::uint64_t summed = 0;  ///< 1 if any move has a sum, and 2 if the moves only read.

  static TiledLaunch of(const TableEntry& entry) {
    return {entry.words[0], entry.words[1], entry.words[2],
            entry.words[3], entry.words[4], entry.words[5]};
  }
  TableEntry entry() const {
    return {{records_at, tile_records_at, tiles, strided, index_shift, summed}};
  }
};

/// Loads every kernel on the current device, creating its context if need be.
Status load_kernels();

/// The real machine. Each group of members has a source file of its own.
class CudaDriver final : public Driver, public Inspector, public Sharing {
 public:
  // devices.cpp and contexts.cpp
  Environment environment() override;
  std::string describe(Status status) override;
  Status count_devices(int& count) override;
  Status open(Device device) override;
  Status detect(gsl::span<const Device> devices, Topology& topology) override;
  Status enable_peer(Device from, Device to) override;
  Status disable_peer(Device from, Device to) override;

  // memory.cpp
  Status allocate(Device device, std::uint64_t bytes, void*& address) override;
  Status release(Device device, void* address, Duration timeout) noexcept override;
  bool free_is_stalled(Device device) noexcept override;
  Status locate(const void* address, Location& location) override;
  bool is_mapped(Device gpu, const void* address) override;
  int numa_node(Device gpu) override;
  void on_numa_node(int node, const std::function<void()>& job) override;
  Status copy(Queue queue, Device to_device, void* to, Device from_device, const void* from,
              std::uint64_t bytes) override;

  // streams.cpp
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

  // encode.cpp
  TableEntry encode_moves(gsl::span<const Move> moves, std::vector<std::byte>& table) override;

  // launch.cpp
  Status move(Queue queue, void* table, const TableEntry& entry, void* scratch) override;
  Status project(Queue queue, void* table, const TableEntry& entry, void* scratch, DType dtype,
                 std::uint64_t block) override;
  Status reduce(Queue queue, const ReduceLaunch& launch) override;
  Status load_protocol(Device device, unsigned& blocks) override;
  Status launch(Queue queue, const protocol::Launch& launch) override;
  Status burn(Queue queue, Duration time) override;

  // nccl_loader.cpp and nccl_communicators.cpp
  NcclLibrary load_nccl(const std::string& path) override;
  Status connect(gsl::span<const Device> ranks,
                 std::unique_ptr<Communicators>& communicators) override;
  Status make_nccl_id(NcclId& id) override;
  Status connect_rank(Device device, const NcclMembership& membership,
                      std::unique_ptr<Communicators>& communicators) override;

  // sharing.cpp
  Status identify(Device device, GpuIdentity& identity) override;
  Link link_to_hidden(const GpuIdentity& own, const GpuIdentity& other) override;
  Status register_host(Device device, std::shared_ptr<std::byte> memory, std::uint64_t bytes,
                       std::shared_ptr<void>& registration) override;
  Status export_memory(Device device, void* address, IpcHandle& handle) override;
  Status import_memory(Device device, const IpcHandle& handle,
                       std::shared_ptr<void>& mapping) override;

  // timing.cpp
  Duration now() noexcept override;
  void pause(Duration since, Duration deadline) noexcept override;
  std::shared_ptr<void> watch(std::function<Duration()> tick) override;
  void enter(Phase phase, const char* name) noexcept override;
  void leave() noexcept override;

  // slice_clock.cpp
  std::unique_ptr<SliceClock> slice_clock(Device gpu, const char* call) override;

  // inspection.cpp
  CardList cards() override;

 private:
  /// As release(), for any call that may wait for all work on the device.
  template <class Free>
  Status free_within(Device device, const char* call, Duration timeout, const Free& free) noexcept {
    if (must_leak()) return {};
    try {
      auto freeing = std::make_unique<BackgroundCall>(free);
      if (const std::optional<Status> status = freeing->wait_for(timeout)) return *status;
      stalled_frees_.add(device, std::move(freeing));
      return Status::cuda(cuda_code::not_ready, call);
    } catch (const std::exception&) {
      // Without a thread there is no deadline, and a leak is better than a hang.
      return Status::cuda(cuda_code::out_of_memory, call);
    }
  }

  StalledFrees stalled_frees_;
  std::atomic<bool> launches_early_{true};  // Every GPU's kernel for packets allows it.
};

}  // namespace dp::detail::gpu
