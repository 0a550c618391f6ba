#pragma once

#include <gsl/span>
#include <set>
#include <string_view>

#include "dp/detail/driver/driver.hpp"
#include "dp/device.hpp"

namespace dp::detail {

/// How many GPUs the process sees. Never 0: throws as open_devices does.
int count_gpus(Driver& driver, std::string_view call);

/// How many GPUs these ranks lie on, since several may share one.
inline std::size_t gpus_among(const DeviceList& ranks) {
  return std::set<Device>(ranks.begin(), ranks.end()).size();
}

/// Makes each GPU ready for use. Throws NoDevice with the cause and a remedy, OutOfMemory if a
/// context does not fit, or Unrecoverable, which also goes into the process. The host and negative
/// ordinals are InvalidArgument.
void open_devices(Driver& driver, std::string_view call, gsl::span<const Device> devices);

}  // namespace dp::detail
