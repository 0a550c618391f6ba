#pragma once

#include <optional>
#include <string>
#include <tuple>

#include "dp/detail/execution/group_links.hpp"
#include "dp/detail/execution/nccl_reasons.hpp"

namespace dp::detail {

/// Whether one group uses NCCL, and why not. It starts and probes NCCL, takes it out of use, and
/// shares its verdicts in the process's LinkTable.
class GroupNccl {
 public:
  GroupNccl(Executor& executor, const GroupLinks& links)
      : executor_(executor),
        options_(executor.options()),
        monitor_(executor.monitor()),
        table_(LinkTable::of(executor.driver())),
        links_(links) {}

  bool in_use() const { return why_off_.empty(); }
  const std::string& why_off() const { return why_off_; }
  /// The status behind that, or 0.
  int code() const { return code_; }
  const NcclLibrary& library() const { return library_; }
  bool has_hung() const { return cause_ == Fallback::Cause::nccl_timeout; }

  /// When it may be tried again, which is never unless it is off for an error.
  Duration retry_time(const Verdicts& verdicts) const {
    if (!cause_ || !NcclVerdict{*cause_, code_, ""}.is_for_error()) return Duration::max();
    return verdicts.nccl ? verdicts.nccl->expires : Duration::zero();
  }

  void load() { library_ = executor_.driver().load_nccl(options_.nccl_path); }

  void start(LinkProbe* probe, Probing probing, const char* call, const char* operation) {
    if (const std::string reason =
            why_nccl_unneeded(options_, static_cast<int>(executor_.ranks().size()));
        !reason.empty()) {
      return set_off(reason);
    }
    monitor_.update([this](Report& report) {
      report.versions.nccl = library_.version;
      report.versions.nccl_path = library_.path;
    });
    if (links_.gpus().size() < executor_.ranks().size() && !library_.shares_gpus) {
      return set_off(nccl_shares_no_gpu);
    }
    if (!library_.problem.empty()) {
      return drop(Fallback::Cause::nccl_missing, operation, 0, library_.problem);
    }
    const std::optional<NcclVerdict> verdict = table_.verdicts().nccl;
    if (verdict && (probing == Probing::first || verdict->needs_child)) {
      return drop(verdict->cause, operation, verdict->code, verdict->reason);
    }
    why_off_.clear();
    cause_.reset();
    keep_off_bad_links(operation);
    if (!why_off_.empty()) return;

    NcclSession& nccl = executor_.nccl();
    if (!nccl.running()) {
      // Made one after the other, so that ranks sharing a GPU land on different hardware queues.
      for (int rank = 0; rank < static_cast<int>(executor_.ranks().size()); ++rank) {
        executor_.workspace().stream({PlanStream::Kind::nccl, rank}, 1, call);
      }
      const Status status = nccl.start(executor_.ranks());
      if (status.fatal()) fail(executor_.driver(), status, call, executor_.ranks().front());
      if (!status.ok()) {
        return drop_everywhere(Fallback::Cause::nccl_init, operation,
                               status.pending() ? 0 : status.code,
                               nccl_start_text(executor_, status, links_.topology()));
      }
    }
    if (probe != nullptr) {
      if (const std::optional<Failure> failure = probe->probe_nccl()) {
        return retire(*failure, operation);
      }
    }
    table_.change_verdicts([&](Verdicts& verdicts) {
      if (probe != nullptr) verdicts.tried_nccl.insert(links_.gpus().begin(), links_.gpus().end());
      if (verdict) verdicts.nccl.reset();
    });
  }

  /// The same for an NCCL that is off for an error. If it throws, NCCL stays off for that error.
  void retry(LinkProbe* probe, const char* call, const char* operation) {
    auto before = std::tuple(why_off_, cause_, code_);
    try {
      start(probe, Probing::first, call, operation);
    } catch (...) {
      set_off("");
      std::tie(why_off_, cause_, code_) = std::move(before);
      throw;
    }
  }

  void keep_off_bad_links(const char* operation) {
    if (!why_off_.empty() || library_.p2p_disabled) return;
    const LinkReport* bad = links_.find({LinkState::corrupt});
    if (bad == nullptr) bad = links_.find({LinkState::hung, LinkState::unproved});
    if (bad != nullptr) {
      drop(Fallback::Cause::nccl_unsafe, operation, 0, why_nccl_must_avoid(*bad));
    } else if (const LinkReport* avoided = links_.find({LinkState::avoided})) {
      set_off(why_nccl_must_avoid(*avoided));
    }
  }

  void retire(const Failure& failure, const char* operation) {
    drop_everywhere(nccl_cause_of(failure), operation, failure.code,
                    nccl_failure_text(executor_, failure, links_.topology()));
  }

  /// Records a fallback too.
  void drop(Fallback::Cause cause, const char* operation, int code, const std::string& reason) {
    set_off(reason);
    cause_ = cause;
    code_ = code;
    monitor_.fell_back({cause, operation, {}, code, reason + "; going on without NCCL"});
  }

  /// None of its work is in flight here, so even an abort that is stuck can write nothing.
  void set_off(const std::string& reason) {
    if (!executor_.driver().process().poisoned()) executor_.nccl().abort();
    why_off_ = reason;
    cause_.reset();
    code_ = 0;
  }

 private:
  void drop_everywhere(Fallback::Cause cause, const char* operation, int code,
                       const std::string& reason) {
    table_.retire({cause, code, "earlier in this process, " + reason});
    drop(cause, operation, code, reason);
  }

  Executor& executor_;
  const Options& options_;
  Monitor& monitor_;
  LinkTable& table_;
  const GroupLinks& links_;
  NcclLibrary library_;
  std::string why_off_ = "not started";
  std::optional<Fallback::Cause> cause_;  // Unless it is in use, or off by choice.
  int code_ = 0;
};

}  // namespace dp::detail
