#pragma once

#include <gsl/util>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "dp/detail/driver/driver.hpp"
#include "dp/detail/execution/journal_writer.hpp"
#include "dp/detail/planning/plan.hpp"
#include "dp/detail/processes/status_page.hpp"
#include "dp/detail/values/log_line.hpp"
#include "dp/detail/values/setting_warnings.hpp"
#include "dp/report.hpp"

namespace dp::detail {

/// Records what an Engine does, in the report, the log, the journal, the status page and
/// profilers. The report has a lock of its own, so a reader never waits for a transfer.
class Monitor {
 public:
  /// A range in a profiler's timeline.
  class Scope {
   public:
    Scope(Driver& driver, Phase phase, const char* name) : driver_(driver) {
      driver.enter(phase, name);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { driver_.leave(); }

   private:
    Driver& driver_;
  };

  /// `kind` is StatusRecord's. If it is empty, there is no status page.
  Monitor(const DeviceList& ranks, const Options& options, std::string_view kind)
      : sink_(options.log), process_(options.backend.driver()->process()) {
    const Environment environment = options.backend.driver()->environment();
    report_.simulated = environment.simulated;
    report_.ranks = ranks;
    report_.versions.driver = environment.driver_version;
    report_.versions.runtime = environment.runtime_version;
    if (!options.journal.empty()) journal_.emplace(options.journal);
    if (!kind.empty()) status_.open(kind, environment.simulated, ranks);
    // A Communicator's lone rank may be one of many processes, which number their GPUs together.
    warn_about_settings(options, kind != "Communicator" || ranks.size() > 1);
  }

  StatusPage& status() const { return status_; }

  /// Has the journal, if there is one, and the status page hold a record from before `job` starts
  /// until it ends. `job` returns whether it succeeded.
  template <class Job>
  void journal(const char* operation, std::uint64_t bytes, std::string_view route, Job job) {
    const std::uint64_t id = journal_ ? journal_->begin(operation, report_.ranks, bytes, route) : 0;
    using State = StatusRecord::Call::State;
    const auto show = [&](State state) {
      const StatusRecord::Call call{state, StatusRecord::Clock::now(), FixedText<16>(operation),
                                    FixedText<200>(route)};
      status_.update([&](StatusRecord& record) {
        record.for_own_rows([&](StatusRecord::Row& row) { row.call = call; });
      });
    };
    show(State::running);
    bool succeeded = false;
    const auto end = gsl::finally([&] {
      show(succeeded ? State::finished : State::failed);
      if (journal_) journal_->end(id, succeeded);
    });
    succeeded = job();
  }

  Report snapshot() const {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) {
      // In a forked child, the thread that holds the lock is gone.
      process_.throw_if_inherited("dp::Replicator::report");
      lock.lock();
    }
    return report_;
  }

  template <class Change>
  void update(Change change) {
    const std::lock_guard lock(mutex_);
    change(report_);
  }

  void carried(const Traffic& traffic) {
    update([&](Report& report) {
      for (std::size_t i = 0; i < traffic.transports.size(); ++i) {
        report.transports[i].bytes += traffic.transports[i];
      }
      report.host_bytes += traffic.host;
      report.local_bytes += traffic.local;
    });
    status_.update([&](StatusRecord& record) {
      for (std::size_t i = 0; i < record.bytes.size(); ++i)
        record.bytes[i] += traffic.transports[i];
    });
  }

  void finished(const char* operation, const Plan& plan, bool checked) {
    carried(plan.traffic);
    update([&](Report& report) {
      ++report.operations;
      report.verified_operations += checked ? 1 : 0;
      report.last_operation = operation;
      report.last_route = plan.route;
    });
    status_.update([](StatusRecord& record) {
      record.for_own_rows([](StatusRecord::Row& row) { ++row.operations; });
    });
  }

  void fell_back(Fallback fallback) {
    const std::size_t alike = links_just_lost_like(fallback);
    if (alike < links_logged_alike) warn(fallback.operation + ": ", fallback.reason);
    if (alike == links_logged_alike) {
      warn(fallback.operation + ": ",
           "more links are out of use for the same reason; the report lists them");
    }
    status_.update([&](StatusRecord& record) {
      record.fallbacks[record.fallback_count++ % record.fallbacks.size()] = {
          fallback.cause, FixedText<500>(fallback.reason)};
    });
    update([&](Report& report) {
      if (report.fallbacks.size() == Report::kept_fallbacks) {
        report.fallbacks.erase(report.fallbacks.begin());
      }
      report.fallbacks.push_back(std::move(fallback));
      ++report.fallback_count;
    });
  }

  /// For a route that gave an error and is in use again.
  void recovered(const char* operation, const std::string& route) {
    update([](Report& report) { ++report.recovery_count; });
    warn(operation, ": " + route + " is back in use");
  }

  void warn(std::string_view head, std::string_view rest) const noexcept {
    log_line(sink_, head, rest);
  }

 private:
  /// One cause can take out every link of a machine, so the log names only this many in a row.
  static constexpr std::size_t links_logged_alike = 2;

  /// How many other links have just been lost in the same way, while links were being opened.
  std::size_t links_just_lost_like(const Fallback& fallback) const {
    const bool opening =
        fallback.cause == Fallback::Cause::peer_refused || fallback.operation == "construction";
    if (!opening || fallback.devices.size() != 2) return 0;
    const std::lock_guard lock(mutex_);
    std::size_t count = 0;
    for (auto old = report_.fallbacks.rbegin(); old != report_.fallbacks.rend(); ++old, ++count) {
      if (old->cause != fallback.cause || old->code != fallback.code ||
          old->operation != fallback.operation || old->devices == fallback.devices) {
        break;
      }
    }
    return count;
  }

  void warn_about_settings(const Options& options, bool knows_gpus) const {
    if (!sink_) return;
    int gpus = 0;
    const bool has_links = knows_gpus && !options.avoid_links.empty();
    if (has_links && !options.backend.driver()->count_devices(gpus).ok()) gpus = 0;
    for (const std::string& warning : new_setting_warnings(options, gpus)) warn(warning, "");
  }

  const LogSink& sink_;
  const ProcessState& process_;
  mutable std::mutex mutex_;
  Report report_;
  std::optional<JournalWriter> journal_;
  mutable StatusPage status_;
};

}  // namespace dp::detail
