#pragma once

#include <string>
#include <vector>

namespace dp {

/// A GPU, by its CUDA ordinal, or the host.
class Device {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): device lists are written {0, 1, 2}.
  constexpr Device(int ordinal) noexcept : ordinal_(ordinal) {}

  static constexpr Device host() noexcept { return {-1, true}; }

  constexpr bool is_host() const noexcept { return host_; }
  /// The CUDA ordinal; -1 for the host.
  constexpr int ordinal() const noexcept { return ordinal_; }

  friend constexpr bool operator==(Device a, Device b) noexcept {
    return a.ordinal_ == b.ordinal_ && a.host_ == b.host_;
  }
  friend constexpr bool operator!=(Device a, Device b) noexcept { return !(a == b); }
  friend constexpr bool operator<(Device a, Device b) noexcept {
    return a.host_ != b.host_ ? a.host_ : a.ordinal_ < b.ordinal_;
  }

 private:
  constexpr Device(int ordinal, bool host) noexcept : ordinal_(ordinal), host_(host) {}

  int ordinal_;
  bool host_ = false;  // Apart from the ordinal, so that a stray -1 is an error and not the host.
};

/// "GPU 2" or "the host".
inline std::string to_string(Device device) {
  return device.is_host() ? "the host" : "GPU " + std::to_string(device.ordinal());
}

/// The GPUs of a Replicator. A rank is a position in this list, and a GPU may appear twice.
class DeviceList : public std::vector<Device> {
 public:
  DeviceList() = default;
  // NOLINTBEGIN(google-explicit-constructor): each of these is a way to spell the list.
  DeviceList(std::initializer_list<Device> devices) : vector(devices) {}
  DeviceList(std::vector<Device> devices) : vector(std::move(devices)) {}
  DeviceList(const std::vector<int>& ordinals) : vector(ordinals.begin(), ordinals.end()) {}
  // NOLINTEND(google-explicit-constructor)
};

inline constexpr int max_ranks = 64;

}  // namespace dp
