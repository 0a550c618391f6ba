#include "dp/backend.hpp"

#include <chrono>
#include <cstdlib>
#include <thread>

#include "dp/detail/driver/driver.hpp"

namespace dp {
namespace detail {
namespace {

constexpr const char* without_cuda = "dp was built without CUDA";
constexpr Status absent = Status::cuda(cuda_code::no_device, "CUDA");

/// The real machine as a build without CUDA sees it: it has a clock, and no GPU.
class NoCudaDriver final : public Driver {
 public:
  Environment environment() override {
    Environment facts;
    facts.built_with_cuda = false;
    if (const char* mask = std::getenv("CUDA_VISIBLE_DEVICES")) facts.mask = mask;
    return facts;
  }
  std::string describe(Status) override { return without_cuda; }
  Status count_devices(int& count) override {
    count = 0;
    return absent;
  }
  Status open(Device) override { return absent; }
  Status detect(gsl::span<const Device>, Topology&) override { return absent; }
  Status enable_peer(Device, Device) override { return absent; }
  Status disable_peer(Device, Device) override { return absent; }

  Status allocate(Device, std::uint64_t, void*& address) override {
    address = nullptr;
    return absent;
  }
  Status release(Device, void*, Duration) noexcept override { return absent; }
  Status locate(const void*, Location&) override { return absent; }

  Status create_stream(Device, Stream&, bool) override { return absent; }
  void destroy_stream(Queue) noexcept override {}
  Status inspect_stream(Queue, bool&) override { return absent; }
  Status capture_of(Queue, std::uint64_t&) override { return absent; }
  Status query_stream(Queue) override { return absent; }
  Status create_event(Device, Event&) override { return absent; }
  void destroy_event(Device, Event) noexcept override {}
  Status record(Queue, Event) override { return absent; }
  Status wait(Queue, Event) override { return absent; }
  Status query_event(Device, Event) override { return absent; }

  Status copy(Queue, Device, void*, Device, const void*, std::uint64_t) override { return absent; }
  TableEntry encode_moves(gsl::span<const Move>, std::vector<std::byte>&) override { return {}; }
  Status move(Queue, void*, const TableEntry&, void*) override { return absent; }
  Status project(Queue, void*, const TableEntry&, void*, DType, std::uint64_t) override {
    return absent;
  }
  Status reduce(Queue, const ReduceLaunch&) override { return absent; }
  Status load_protocol(Device, unsigned&) override { return absent; }
  Status launch(Queue, const protocol::Launch&) override { return absent; }

  NcclLibrary load_nccl(const std::string&) override { return {without_cuda, ""}; }
  Status connect(gsl::span<const Device>, std::unique_ptr<Communicators>&) override {
    return absent;
  }

  Duration now() noexcept override { return std::chrono::steady_clock::now().time_since_epoch(); }
  void pause(Duration, Duration) noexcept override { std::this_thread::yield(); }
  std::shared_ptr<void> watch(std::function<Duration()>) override { return nullptr; }
  void enter(Phase, const char*) noexcept override {}
  void leave() noexcept override {}
};

}  // namespace
}  // namespace detail

Backend::Backend() {
  // Never destroyed, so that it can be used from static destructors.
  static const auto* const machine =
      new std::shared_ptr<detail::Driver>(std::make_shared<detail::NoCudaDriver>());
  driver_ = *machine;
}

}  // namespace dp
