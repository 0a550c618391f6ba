#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "dp/detail/driver/await_frees.hpp"
#include "dp/detail/execution/execution.hpp"
#include "dp/detail/execution/monitor.hpp"
#include "dp/detail/planning/make_plan.hpp"

namespace dp::detail {

/// Makes executables that fit the memory there is, and executes them. One thread at a time calls
/// it.
class Executor {
 public:
  Executor(DeviceList ranks, const Options& options, Monitor& monitor)
      : options_(options),
        monitor_(monitor),
        workspace_(*options.backend.driver(), std::move(ranks)),
        nccl_(workspace_.driver(), options.nccl_timeout),
        kernels_(workspace_.ranks(), options) {
    restore_limits();
  }

  Driver& driver() const { return workspace_.driver(); }
  const DeviceList& ranks() const { return workspace_.ranks(); }
  const Options& options() const { return options_; }
  Monitor& monitor() const { return monitor_; }
  Workspace& workspace() { return workspace_; }
  NcclSession& nccl() { return nccl_; }
  KernelSession& kernels() { return kernels_; }

  void restore_limits() {
    limits_ = {options_.bucket_bytes, options_.staging_bytes - kernels_.budget(),
               kernels_.budget()};
    workspace_.set_staging_limit(limits_.staging);
    workspace_.set_staging_pinned(true);
  }

  /// Frees what probes or samples have left, since calls may need far less.
  void free_scratch() {
    workspace_.free_scratch();
    note_memory();
  }

  PlanSettings plan_settings(Checking checking, const Progress& progress = {}) const {
    return {static_cast<int>(ranks().size()), limits_, checking, progress,
            workspace_.staging_rings()};
  }

  /// Makes a plan and loads it. Where memory is short it plans again with smaller chunks,
  /// and keeps to those from then on.
  void compile(Executable& executable, const Collective& collective, Algorithm algorithm,
               const Router& router, Checking checking = Checking::off,
               const Progress& progress = {}) {
    PlanSettings settings = plan_settings(checking, progress);
    std::optional<Shortage> scratch;
    std::optional<Shortage> staging;
    const bool was_pinned = workspace_.staging_pinned();
    for (;;) {
      executable.load(make_plan(collective, algorithm, router, settings), workspace_,
                      collective.call);
      const std::optional<Shortage> shortage = executable.reserve(workspace_, collective.call);
      if (!shortage) break;
      std::optional<Shortage>& first = shortage->device.is_host() ? staging : scratch;
      if (!first) first = shortage;
      if (shrink(settings.limits, *shortage)) continue;
      workspace_.set_staging_pinned(was_pinned);
      note_memory();
      throw OutOfMemory(std::string(collective.call) + ": " + to_string(shortage->device) +
                            " has no room for " + std::to_string(shortage->bytes) +
                            " bytes of working memory. Free some there and call again.",
                        {shortage->device}, cuda_code::out_of_memory);
    }
    limits_ = settings.limits;
    note_memory();
    const auto record = [&](const Shortage& shortage, Fallback::Cause cause,
                            const std::string& result) {
      monitor_.fell_back(
          {cause,
           collective.name,
           {shortage.device},
           cuda_code::out_of_memory,
           to_string(shortage.device) +
               (shortage.device.is_host() ? " could not pin " : " could not spare ") +
               std::to_string(shortage.bytes) + " bytes; " + result});
    };
    if (scratch) {
      record(*scratch, Fallback::Cause::scratch_shrunk,
             "buckets are now " + std::to_string(limits_.bucket) + " bytes");
    }
    if (staging && workspace_.staging_pinned()) {
      record(*staging, Fallback::Cause::staging_shrunk,
             "the staging ring is now " + std::to_string(limits_.staging) + " bytes");
    } else if (staging) {
      record(*staging, Fallback::Cause::staging_pageable,
             "staging now uses pageable memory, which is slower");
    }
  }

  void execute(Executable& executable, const char* call, Outcome& outcome) {
    await_frees(driver(), ranks(), options_.caller_timeout, call);
    Execution(workspace_, nccl_, kernels_, executable, options_, outcome).issue_and_wait();
  }

 private:
  /// Below this, smaller chunks save no memory worth having.
  static constexpr std::uint64_t least = std::uint64_t{64} << 10;

  bool shrink(Limits& limits, const Shortage& shortage) {
    // The bound on scratch memory is the options', which a smaller bucket leaves enough of.
    if (!shortage.device.is_host()) limits.reserved = 0;
    std::uint64_t& limit = shortage.device.is_host() ? limits.staging : limits.bucket;
    if (limit > least) {
      limit = std::max(least, std::min(limit, shortage.bytes) / 2);
      return true;
    }
    if (!shortage.device.is_host() || !workspace_.staging_pinned()) return false;
    workspace_.set_staging_pinned(false);
    limit = options_.staging_bytes - kernels_.budget();
    return true;
  }

  void note_memory() {
    monitor_.update([this](Report& report) {
      report.scratch_bytes = workspace_.scratch_bytes() + kernels_.device_bytes();
      report.staging_bytes = workspace_.staging_bytes() + kernels_.pinned_bytes();
      report.staging_pinned = workspace_.staging_pinned();
    });
  }

  const Options& options_;
  Monitor& monitor_;
  Workspace workspace_;
  NcclSession nccl_;  // After the workspace, so that it is aborted before its streams go.
  KernelSession kernels_;
  Limits limits_;
};

}  // namespace dp::detail
