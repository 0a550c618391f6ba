#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dp/backend.hpp"
#include "dp/sim/machine.hpp"
#include "dp/tensor_view.hpp"

namespace dp::demo {

/// The GPUs that the demo runs on, and plain copies to and from them that no Replicator has a
/// part in. Tensors are row-major.
class Machine {
 public:
  static constexpr const char* default_preset = "k80-x4";

  /// The real GPUs, unless there is none or a preset or a fault is given. Prints which it is.
  Machine(const std::string& preset, const std::vector<std::string>& faults);

  const Backend& backend() const { return backend_; }
  const DeviceList& devices() const { return devices_; }

  void upload(const TensorView& to, const TensorView& from) const;
  /// Throws, naming `what` and the byte, unless the tensor equals `expected`, which is on the host.
  void check(const std::string& what, const TensorView& tensor, const TensorView& expected) const;

 private:
  void copy(const TensorView& to, const TensorView& from) const;

  std::optional<sim::Machine> simulated_;
  Backend backend_;
  DeviceList devices_;
};

}  // namespace dp::demo
