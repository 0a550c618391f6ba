#pragma once

#include <memory>
#include <utility>

namespace dp {
namespace detail {
class Driver;
}

/// The machine that dp works on: the real one by default, or one from dp::sim. Copies share it.
class Backend {
 public:
  /// The real machine. Makes no CUDA call.
  Backend();
  explicit Backend(std::shared_ptr<detail::Driver> driver) : driver_(std::move(driver)) {}

  /// For dp's own use.
  const std::shared_ptr<detail::Driver>& driver() const noexcept { return driver_; }

 private:
  std::shared_ptr<detail::Driver> driver_;
};

}  // namespace dp
