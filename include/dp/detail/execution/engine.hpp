#pragma once

#include <array>
#include <future>
#include <memory>
#include <optional>
#include <string>

#include "dp/detail/execution/allowed_transports.hpp"
#include "dp/detail/execution/child_probe.hpp"
#include "dp/detail/execution/executable.hpp"
#include "dp/detail/execution/monitor.hpp"
#include "dp/detail/execution/sampler.hpp"
#include "dp/detail/execution/work_queue.hpp"
#include "dp/detail/planning/router.hpp"

namespace dp::detail {

class Executor;
class RouteChooser;
class Transports;
struct Outcome;

/// Carries out collectives on some ranks: it has each planned and executed, and when a transport
/// fails it plans the rest again on the next. Any thread may call it.
///
/// Its executor and transports are only declared here, so that its many callers need not compile
/// them.
class Engine {
 public:
  /// A collective, and the executables that were made for it. It must not outlive its engine.
  struct Prepared {
    struct Cached {
      Executable executable;
      std::uint64_t generation = 0;  ///< Transports' when it was made; 0 if it is of no use.
    };

    Collective collective;
    std::array<Cached, 2> cached = {};  ///< Unchecked, and checked.
  };

  /// Consults a child process, opens the GPUs, probes the links and starts NCCL. Throws as a
  /// Replicator's constructor does. Without `child_probe`, Options::child_prover is ignored.
  static std::shared_ptr<Engine> start(DeviceList ranks, Options options,
                                       ChildProbe child_probe = nullptr,
                                       const char* call = "dp::Replicator");

  Driver& driver() const { return *options_.backend.driver(); }
  const DeviceList& ranks() const { return ranks_; }
  const Options& options() const { return options_; }
  const Monitor& monitor() const { return monitor_; }
  Report report() const { return monitor_.snapshot(); }

  // For a StreamEngine, which runs no collective on its Engine.
  Executor& executor() { return *executor_; }
  Transports& transports() { return *transports_; }
  /// Calls `job` with the GPUs' locks held.
  template <class Job>
  void exclusively(Job job) {
    queue_.in_order({}, job);
  }

  void reprobe(Probing probing = Probing::again_in_child);
  /// Probes NCCL and the open links with transfers of this size, and retires what fails.
  void probe_up_to(std::uint64_t bytes, const char* call);
  /// Makes each executable that it will need while the transports stay as they are.
  void prepare(Prepared& prepared);
  /// The plan that the next run would follow.
  std::string describe(Prepared& prepared);

  /// Returns when the targets are complete.
  void run(Prepared& prepared, StreamDependency after = {});
  /// Plans afresh, and keeps nothing from the call but some memory for the next one's tables.
  void run(Collective collective, StreamDependency after = {});
  /// Runs it on the worker. `prepared` must outlive that.
  std::future<void> post(Prepared& prepared, StreamDependency after);

 private:
  Engine(DeviceList ranks, Options options, ChildProbe child_probe, const char* call);
  ~Engine();

  void probe(const char* call, const char* operation, Probing probing,
             const UnprovedLinks& unproved);
  void measure(const char* call, const char* operation);
  Checking next_checking() const { return sampler_.checks_next() ? Checking::on : Checking::off; }
  void compile(Executable& executable, const Collective& collective, Checking checking,
               const Progress& progress);
  Executable& executable_for(Prepared& prepared, Checking checking, const Progress& progress = {});
  /// Any error from it says how much of a reduction in place was committed.
  void complete(Prepared& prepared);
  void attempt_until_done(Prepared& prepared, Progress& progress);
  /// `nccl_deviation` is that of the sums which a confirming attempt replaces.
  Outcome attempt(Prepared& prepared, Checking checking, double nccl_deviation, Progress& progress);
  void retire_bad_links(const Collective& collective);
  void judge_nccl(const Collective& collective, double deviation);

  const Options options_;
  const bool measures_;  // A Communicator times routes of its own, and a Flattener has none.
  ChildProbe child_probe_;
  const DeviceList ranks_;
  Monitor monitor_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<Transports> transports_;
  std::unique_ptr<RouteChooser> chooser_;
  Prepared once_;  // For calls that were not prepared.
  Sampler sampler_{options_.verify_every};
  WorkQueue queue_;
};

}  // namespace dp::detail
