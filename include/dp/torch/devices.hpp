#pragma once

#include <c10/core/Device.h>

#include <initializer_list>
#include <utility>
#include <vector>

#include "dp/device.hpp"

namespace dp {

/// GPUs, as ordinals or as torch::Devices. One without an index is the current one. Throws
/// InvalidArgument for the CPU.
class TorchDevices : public DeviceList {
 public:
  // NOLINTBEGIN(google-explicit-constructor): each of these is a way to spell the list.
  TorchDevices(std::initializer_list<int> ordinals) : DeviceList(std::vector<int>(ordinals)) {}
  TorchDevices(const std::vector<int>& ordinals) : DeviceList(ordinals) {}
  TorchDevices(DeviceList devices) : DeviceList(std::move(devices)) {}
  TorchDevices(std::initializer_list<c10::Device> devices) : TorchDevices(std::vector(devices)) {}
  TorchDevices(const std::vector<c10::Device>& devices);
  // NOLINTEND(google-explicit-constructor)
};

}  // namespace dp
