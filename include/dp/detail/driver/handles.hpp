#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string_view>
#include <type_traits>

#include "dp/detail/driver/check.hpp"

// Owners of what the driver hands out. The driver must outlive them. Once the machine is poisoned
// they leak instead of freeing.

namespace dp::detail {

struct HandleDeleter {
  Driver* driver = nullptr;
  Device device = 0;

  void operator()(Stream stream) const noexcept {
    if (!driver->process().poisoned()) driver->destroy_stream({device, stream});
  }
  void operator()(Event event) const noexcept {
    if (!driver->process().poisoned()) driver->destroy_event(device, event);
  }
};
using OwnedEvent = std::unique_ptr<std::remove_pointer_t<Event>, HandleDeleter>;
using OwnedStream = std::unique_ptr<std::remove_pointer_t<Stream>, HandleDeleter>;

inline OwnedStream make_stream(Driver& driver, Device device, std::string_view call,
                               bool urgent = false) {
  Stream stream = nullptr;
  check(driver, driver.create_stream(device, stream, urgent), call, device);
  return {stream, {&driver, device}};
}

inline OwnedEvent make_event(Driver& driver, Device device, std::string_view call) {
  Event event = nullptr;
  check(driver, driver.create_event(device, event), call, device);
  return {event, {&driver, device}};
}

template <class Call>
Status while_locked(Driver& driver, Device device, Call call) {
  if (device.is_host()) {
    const std::lock_guard lock(driver.process().host_mutex());
    return call();
  }
  const std::lock_guard lock(driver.process().gpu_mutex(device));
  return call();
}

/// Device or host memory.
class Memory {
 public:
  Memory() = default;

  /// Pinned, on the host. Empty if there is not enough.
  static Memory try_allocate(Driver& driver, Device device, std::uint64_t bytes,
                             std::string_view call) {
    driver.process().throw_if_poisoned();
    void* address = nullptr;
    const Status status =
        while_locked(driver, device, [&] { return driver.allocate(device, bytes, address); });
    // Pinning fails with other codes too, where a container or a ulimit forbids it.
    if (status.is_cuda(cuda_code::out_of_memory)) return {};
    if (device.is_host() && !status.ok() && !status.fatal()) return {};
    check(driver, status, call, device);
    return {address, bytes, {&driver, device}};
  }

  /// Empty if there is not enough.
  static Memory pageable(std::uint64_t bytes) {
    return {::operator new(bytes, std::nothrow), bytes, {}};
  }

  explicit operator bool() const { return data_ != nullptr; }
  std::byte* data() const { return static_cast<std::byte*>(data_.get()); }
  std::uint64_t bytes() const { return data_ ? bytes_ : 0; }
  void leak() { static_cast<void>(data_.release()); }

 private:
  struct Deleter {
    Driver* driver;  // Null for pageable memory.
    Device device;

    Deleter(Driver* owner = nullptr, Device home = Device::host()) : driver(owner), device(home) {}

    void operator()(void* address) const noexcept {
      if (driver == nullptr) return ::operator delete(address);
      if (driver->process().poisoned() || driver->process().inherited()) return;
      // A free that takes longer is waiting for the caller's own work, and can finish behind it.
      // So will the next ones, and a teardown has dozens.
      const std::chrono::milliseconds patience(driver->free_is_stalled(Device::host()) ? 10 : 1000);
      static_cast<void>(while_locked(*driver, device,
                                     [&] { return driver->release(device, address, patience); }));
    }
  };

  Memory(void* address, std::uint64_t bytes, Deleter deleter)
      : data_(address, deleter), bytes_(bytes) {}

  std::unique_ptr<void, Deleter> data_{nullptr, Deleter(nullptr, Device::host())};
  std::uint64_t bytes_ = 0;
};

}  // namespace dp::detail
