#pragma once

#include <chrono>

#include "dp/options.hpp"

namespace dp::detail {

/// How long a route that gave an error stays out of use. Each error doubles the wait, so a route
/// that is broken for good costs some 15 probes in a week.
class Backoff {
 public:
  static constexpr Duration first_wait = std::chrono::seconds(30);
  /// An error that comes this long after the last wait has ended starts afresh.
  static constexpr Duration memory = std::chrono::hours(1);

  /// Notes an error, and returns when the wait ends. Errors during a wait count as one, since
  /// several groups can meet the same fault.
  Duration after_error(Duration now) {
    if (now < end_) return end_;
    wait_ = wait_ == Duration::zero() || now - end_ >= memory ? first_wait : 2 * wait_;
    return end_ = now + wait_;
  }

 private:
  Duration wait_{};
  Duration end_{};
};

}  // namespace dp::detail
