#include "simulated_backend.hpp"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <cstring>
#include <memory>
#include <mutex>
#include <utility>

#include "simulated_kernels.hpp"

namespace dp::test {
namespace {

constexpr c10::DeviceType simulated = c10::DeviceType::PrivateUse1;

std::shared_ptr<const sim::Machine>& machine_in_use() {
  static auto* const machine = new std::shared_ptr<const sim::Machine>;
  return *machine;
}
std::atomic<std::int64_t> tensor_bytes{0};
thread_local c10::DeviceIndex current_index = 0;
/// A stream's id is the machine's handle.
thread_local std::array<c10::StreamId, simulated_gpus> current_ids{};

class SimulatedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    const c10::Device device(simulated, current_index);
    if (bytes == 0) return {nullptr, device};
    const auto machine = std::atomic_load(&machine_in_use());
    auto* block = new Block{machine, machine->allocate(current_index, bytes), bytes};
    std::memset(block->data, 0xff, bytes);  // NaN, so that bytes which nobody wrote show.
    tensor_bytes += static_cast<std::int64_t>(bytes);
    return {block->data, block, release, device};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  struct Block {
    std::shared_ptr<const sim::Machine> machine;
    void* data;
    std::size_t bytes;
  };

  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    block->machine->free(block->data);
    tensor_bytes -= static_cast<std::int64_t>(block->bytes);
  }
};

class SimulatedGuard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return simulated; }
  c10::DeviceIndex deviceCount() const noexcept override { return simulated_gpus; }

  c10::Device getDevice() const override { return {simulated, current_index}; }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {simulated, std::exchange(current_index, index_of(device))};
  }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_index = index_of(device);
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, {simulated, index_of(device)},
                       current_ids.at(index_of(device)));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    const Stream stream = machine_in_use()->create_stream(device.index(), /*blocking=*/false);
    return c10::Stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(stream));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return c10::Stream(c10::Stream::UNSAFE, stream.device(),
                       std::exchange(current_ids.at(stream.device_index()), stream.id()));
  }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    return reinterpret_cast<void*>(stream.id());
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    machine_in_use()->synchronize(stream.device_index(),
                                  static_cast<Stream>(getStreamNativeHandle(stream)));
  }

  // An event is complete once recorded, since recording runs the stream.
  void record(void** /*event*/, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    synchronizeStream(stream);
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}

 private:
  static c10::DeviceIndex index_of(c10::Device device) {
    return device.has_index() ? device.index() : current_index;
  }
};

class SimulatedHooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
};

}  // namespace

void simulate_accelerator(const sim::Machine& machine) {
  std::atomic_store(&machine_in_use(), std::make_shared<const sim::Machine>(machine));
  static std::once_flag once;
  std::call_once(once, [] {
    c10::register_privateuse1_backend("simulated");
    c10::SetAllocator(simulated, new SimulatedAllocator);
    const c10::impl::DeviceGuardImplRegistrar guard(simulated, new SimulatedGuard);
    at::RegisterPrivateUse1HooksInterface(new SimulatedHooks);
    register_simulated_kernels();
  });
}

std::int64_t simulated_tensor_bytes() { return tensor_bytes; }

}  // namespace dp::test
