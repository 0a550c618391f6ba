#pragma once

#include <algorithm>
#include <optional>

#include "dp/detail/execution/link_probe.hpp"

namespace dp::detail {

/// Times large copies, to tell a slow link from one whose GPU is busy. Other work delays a copy of
/// any size by about as much, so a link is judged by what a large copy takes beyond a tiny one.
class LinkTimer {
 public:
  /// In bytes per second. The truth lies between the two.
  struct Rate {
    double at_least = 0;
    double at_most = 0;
  };
  /// A copy failed, and nothing is in flight.
  struct Failed {
    Failure failure;
  };

  /// Throws OutOfMemory.
  LinkTimer(Executor& executor, const char* call, const char* operation)
      : driver_(executor.driver()),
        probe_(executor, call, operation,
               std::min(largest_copy, 16 * LinkProbe::first_size(executor.options()))) {}

  /// Of the slower direction between two ranks.
  Rate between(int a, int b, bool staged) {
    const Rate there = one_way(a, b, staged);
    const Rate back = one_way(b, a, staged);
    return {std::min(there.at_least, back.at_least), std::min(there.at_most, back.at_most)};
  }

 private:
  static constexpr int most_samples = 5;
  static constexpr std::uint64_t tiny_bytes = 1024;
  /// No idle GPU takes longer over a tiny copy.
  static constexpr double longest_idle_start = 50e-6;

  Rate one_way(int from, int to, bool staged) {
    const auto time = [&](std::uint64_t bytes) {
      const Monitor::Scope scope(driver_, Phase::timing, "sample");
      const LinkProbe::Result result = probe_.time(from, to, bytes, staged);
      if (result.failure) throw Failed{*result.failure};
      return result.seconds;
    };
    const std::uint64_t bytes = probe_.large_size();
    double large = time(bytes);
    double least_tiny = large;
    double most_tiny = 0;
    for (int sample = 0; sample < most_samples; ++sample) {
      const double tiny = time(tiny_bytes);
      least_tiny = std::min(least_tiny, tiny);
      most_tiny = std::max(most_tiny, tiny);
    }
    for (int sample = 1; sample < most_samples; ++sample) {
      const double before = std::exchange(large, std::min(large, time(bytes)));
      // On idle GPUs, one that the next does not better is enough.
      if (most_tiny <= 2 * longest_idle_start && large > 0.98 * before) break;
    }
    const auto rate = [&](double start) {
      return static_cast<double>(bytes) / std::max(large - start, 1e-9);
    };
    return {rate(std::min({least_tiny, longest_idle_start, large / 2})),
            rate(2 * most_tiny - least_tiny)};
  }

  Driver& driver_;
  LinkProbe probe_;
};

}  // namespace dp::detail
