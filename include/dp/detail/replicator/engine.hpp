#pragma once

#include <algorithm>
#include <future>
#include <gsl/util>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "dp/detail/executor/caller_work.hpp"
#include "dp/detail/replicator/checker.hpp"
#include "dp/detail/replicator/dispatcher.hpp"
#include "dp/detail/replicator/no_device.hpp"
#include "dp/detail/replicator/turns.hpp"

namespace dp::detail {

/// What a Replicator and its operations share. It puts calls in order: behind earlier calls, then
/// behind the caller's own work, then behind other Replicators on the same GPUs.
class Engine {
 public:
  Engine(DeviceList ranks, Options options)
      : ranks_(std::move(ranks)), options_(std::move(options)), recorder_(options_.log) {
    constexpr const char* call = "dp::Replicator";
    check_setup(call);
    driver().ledger().throw_if_wrecked();
    open_devices(driver(), call, ranks_);
    for (const Device device : std::set<Device>(ranks_.begin(), ranks_.end())) {
      gates_.add(driver().ledger().gate(device));
    }
    const Environment environment = driver().environment();
    recorder_.update([&](Report& report) {
      report.simulated = environment.simulated;
      report.ranks = ranks_;
      report.versions.driver = environment.driver_version;
      report.versions.runtime = environment.runtime_version;
    });
    const std::lock_guard lock(gates_);
    driver().ledger().throw_if_wrecked();
    // Local until it works, so that a failed one is torn down behind the gates too.
    auto dispatcher = std::make_unique<Dispatcher>(ranks_, options_, recorder_, call);
    dispatcher->probe(call, "construction");
    dispatcher_ = std::move(dispatcher);
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() {
    const std::lock_guard lock(gates_);
    dispatcher_.reset();
  }

  const DeviceList& ranks() const { return ranks_; }
  const Options& options() const { return options_; }
  Report report() const { return recorder_.snapshot(); }
  void warn(std::string_view head, std::string_view rest) const noexcept {
    recorder_.warn(head, rest);
  }

  CallContext context() const {
    driver().ledger().throw_if_wrecked();
    // From about 1 MiB a copy of its own costs less than packing and unpacking.
    return {driver(), ranks_, std::min(options_.bucket_bytes / 4, std::uint64_t{1} << 20)};
  }

  void reprobe() {
    turns_.run([this] {
      exclusively([this] { dispatcher_->probe("dp::Replicator::reprobe", "reprobe"); });
    });
  }

  void prepare(Task& task) {
    turns_.run([&] { exclusively([&] { dispatcher_->prepare(task); }); });
  }

  std::string describe(Task& task) {
    std::string text;
    turns_.run([&] { exclusively([&] { text = plan_text(dispatcher_->next_plan(task)); }); });
    return text;
  }

  void run(Task& task, const Streams& streams) {
    CallerWork work = mark(task.request, streams);
    turns_.run([&] { run_after(work, task); });
  }

  /// The task must outlive the job.
  std::future<void> start(Task& task, const Streams& streams) {
    return turns_.post([this, &task, work = mark(task.request, streams)]() mutable {
      // Moved out, so that its events are gone when the result is: the future keeps the job alive.
      CallerWork own = std::move(work);
      run_after(own, task);
    });
  }

  /// Plans afresh, and keeps nothing from the call but some memory for the next one's tables.
  void run_once(Request request, const Streams& streams) {
    CallerWork work = mark(request, streams);
    turns_.run([&] {
      once_.request = std::move(request);
      const auto forget = gsl::finally([this] { forget_once(); });
      run_after(work, once_);
    });
  }

 private:
  /// The ledger's locks on this Replicator's GPUs, in device order.
  class Gates {
   public:
    void add(std::recursive_mutex& gate) { gates_.push_back(&gate); }
    void lock() {
      for (std::recursive_mutex* gate : gates_) gate->lock();
    }
    void unlock() {
      for (std::recursive_mutex* gate : gates_) gate->unlock();
    }

   private:
    std::vector<std::recursive_mutex*> gates_;
  };

  /// The most table memory, per rank, that stays allocated between unprepared calls.
  static constexpr std::uint64_t kept_table_bytes = std::uint64_t{16} << 20;

  Driver& driver() const { return *options_.backend.driver(); }

  void check_setup(const char* call) const {
    if (ranks_.empty()) throw InvalidArgument(call, "devices", "is empty");
    if (ranks_.size() > max_ranks) {
      throw InvalidArgument(call, "devices",
                            "has " + std::to_string(ranks_.size()) + " ranks; the most is " +
                                std::to_string(max_ranks));
    }
    check_options(call, options_);
  }

  CallerWork mark(const Request& request, const Streams& streams) const {
    driver().ledger().throw_if_wrecked();
    return {driver(), ranks_, streams, request.call};
  }

  template <class Job>
  void exclusively(Job job) {
    const std::lock_guard lock(gates_);
    driver().ledger().throw_if_wrecked();
    job();
  }

  void run_after(CallerWork& work, Task& task) {
    driver().ledger().throw_if_wrecked();
    work.wait(options_.caller_timeout);
    exclusively([&] { dispatcher_->run(task); });
  }

  void forget_once() noexcept {
    once_.request = {};
    for (Task::Compiled& compiled : once_.compiled) {
      compiled.generation = 0;
      compiled.program.plan = {};
      for (Program::Table& table : compiled.program.tables) {
        if (table.memory.bytes() > kept_table_bytes) table = {};
      }
    }
  }

  DeviceList ranks_;
  Options options_;
  Recorder recorder_;
  Gates gates_;
  std::unique_ptr<Dispatcher> dispatcher_;
  Task once_;
  Turns turns_;
};

/// A task that keeps its engine alive.
struct Prepared {
  Prepared(std::shared_ptr<Engine> owner, Request request)
      : engine(std::move(owner)), task{std::move(request), {}} {
    engine->prepare(task);
  }

  std::shared_ptr<Engine> engine;
  Task task;
};

}  // namespace dp::detail
