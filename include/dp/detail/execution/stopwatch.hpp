#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "dp/detail/driver/inspector.hpp"
#include "dp/detail/execution/executor.hpp"
#include "dp/detail/planning/route_times.hpp"
#include "dp/detail/processes/process_group.hpp"

namespace dp::detail {

/// Why routes are not to be timed with these options on this machine; empty if they are.
std::string why_unmeasured(const Options& options, std::size_t ranks);

/// Times work within a budget, and puts the figures into the report. Where each rank has a process,
/// all must make the same calls. They then get the same figures, and so make the same choices.
class Stopwatch {
 public:
  /// Ends a measurement early. What it has finished by then stands.
  struct Stopped {
    std::string why;
  };
  struct Contender {
    std::function<void()> run;
    std::function<void()> prepare = nullptr;  ///< Comes before each run, and is not timed.
    int calls = 1;                            ///< How many one run makes.
    /// It may go on in another program's time slices, as copies between GPUs do.
    bool ignores_slices = false;
  };

  /// The bytes that busy_delay() needs on each rank.
  static constexpr std::uint64_t probe_bytes = 2048;

  /// `spent` of Options::measure_budget is gone already. `processes` may be null.
  Stopwatch(Executor& executor, ProcessGroup* processes, Duration spent);

  /// Whether the condition holds in any process.
  bool any(bool condition);
  /// The seconds of a call in one run, on the slowest rank. Throws Stopped instead if the budget is
  /// spent.
  double time(const Contender& contender);
  /// The second best of a few runs of each, since a route whose runs vary is seldom as fast as its
  /// best. They take turns, so that a passing disturbance meets them all.
  std::vector<Timing> compare(const std::vector<Contender>& contenders);
  /// How long a kernel has to wait for the busiest GPU, or 0 if no other work keeps any busy.
  /// `memory` has a buffer on each of the executor's ranks, whose bytes it may change.
  double busy_delay(const std::vector<Memory>& memory, const char* call);
  /// The same for runs that each wait for the GPU, which need no `prepare`. If another program has
  /// just one GPU, all later times leave out its time slices, and these count as no wait.
  double busy_delay_in_own_slices(const std::vector<Memory>& memory, const char* call);
  /// Whether times now include waits for a busy GPU.
  bool includes_waits() const { return includes_waits_; }

  /// Adds a row to the report, behind those of its operation.
  void record(RouteMeasurement row);
  /// Sums the measurement up there. `why_stopped` is empty if it came to its end.
  void finish(const std::string& why_stopped);

 private:
  Duration slowest(Duration own);
  Duration time_of(const Contender& contender);
  /// How long a kernel has to wait on each GPU that is busy.
  std::map<int, Duration> waits(const std::vector<Memory>& memory, const char* call);
  /// The longest of those in any process. If there is one, all later times include waits.
  double delay_from(const std::map<int, Duration>& busy);
  void stop_clock() noexcept;

  Executor& executor_;
  Driver& driver_;
  ProcessGroup* processes_;
  Duration start_;
  std::vector<RouteMeasurement> rows_;
  bool includes_waits_ = false;
  std::unique_ptr<SliceClock> clock_;
};

}  // namespace dp::detail
