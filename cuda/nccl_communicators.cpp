#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <exception>
#include <thread>
#include <utility>

#include "affinity_guard.hpp"
#include "background_call.hpp"
#include "cuda_driver.hpp"
#include "dp/detail/driver/nccl_versions.hpp"
#include "guards.hpp"
#include "known_groups.hpp"
#include "nccl_group_job.hpp"
#include "nccl_loader.hpp"

namespace dp::detail::gpu {
namespace {

/// Several times what NCCL takes to launch the largest group that dp makes.
constexpr std::chrono::milliseconds longest_launch{20};

bool failed(Status status) { return !status.ok() && !status.pending(); }

/// Calls `step(i)` for each i in one group, up to the first failure. The group is always closed.
template <class Step>
Status in_group(const Nccl& api, std::size_t count, const Step& step) {
  if (const ncclResult_t error = api.group_start()) return Status::nccl(error, "ncclGroupStart");
  Status status;
  for (std::size_t i = 0; i < count && !failed(status); ++i) status = step(i);
  const Status closed = Status::nccl(api.group_end(), "ncclGroupEnd");
  return failed(status) ? status : closed;
}

/// NCCL launches each non-blocking group from a new thread, and starting that on another core takes
/// longer than the launch. This keeps it on the caller's core, and waits a short while for it.
template <class Issue, class Poll>
Status launch_on_this_core(const Issue& issue, const Poll& poll) {
  // The guard also covers the wait, or else the kernel would move this thread to a cold core.
  const AffinityGuard affinity;
  const auto limit = std::chrono::steady_clock::now() + longest_launch;
  Status status = issue();
  while (status.pending() && std::chrono::steady_clock::now() < limit) {
    status = poll();
    if (status.pending()) std::this_thread::yield();
  }
  return status;
}

/// All that an init was given. NCCL's threads may use it until the abort has joined them.
struct InitState {
  ncclUniqueId id{};
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  std::vector<ncclComm_t> handles;  ///< Null where the init was not reached, or was refused.
  std::optional<NcclGroupJob> job;  ///< Until the latest group is complete, or has been aborted.
  bool revoked = false;
};

/// An abort must not overtake a revoke, whose threads use the same communicators. If the question
/// itself fails, NCCL has dropped its job without forgetting it, and an abort would free it again.
Status await_revoke(const Nccl& api, const InitState& state) {
  for (ncclComm_t handle : state.handles) {
    for (;;) {
      ncclResult_t result = ncclSuccess;
      if (const ncclResult_t error = api.async_error(handle, &result)) {
        return Status::nccl(error, "ncclCommRevoke");
      }
      if (result != ncclInProgress) break;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  return {};
}

Status abort_all(const Nccl& api, const InitState& state) {
  if (state.revoked) {
    if (const Status status = await_revoke(api, state); !status.ok()) return status;
  }
  // In a group every rank's kernels are told to stop before any rank waits for its own.
  const bool grouped = api.version >= nccl_since::grouped_abort && api.group_start() == ncclSuccess;
  Status status;
  const auto note = [&status](ncclResult_t result) {
    if (status.ok() && result != ncclInProgress) status = Status::nccl(result, "ncclCommAbort");
  };
  for (ncclComm_t handle : state.handles) {
    if (handle != nullptr) note(api.abort(handle));
  }
  if (grouped) note(api.group_end());
  return status;
}

Status destroy_all(const Nccl& api, const InitState& state) {
  for (ncclComm_t handle : state.handles) {
    const Status status = Status::nccl(api.destroy(handle), "ncclCommDestroy");
    if (failed(status)) return status;
  }
  return {};
}

class NcclCommunicators final : public Communicators {
 public:
  NcclCommunicators(const Nccl& api, gsl::span<const Device> ranks)
      : api_(api), ranks_(ranks.begin(), ranks.end()), earlier_message_(latest_warning()) {
    state_->config.blocking = 0;
    state_->handles.resize(ranks.size());
    rank_failures_.resize(ranks.size());
  }
  NcclCommunicators(const NcclCommunicators&) = delete;
  NcclCommunicators& operator=(const NcclCommunicators&) = delete;
  ~NcclCommunicators() override { static_cast<void>(state_.release()); }

  /// Without a membership, all ranks are in this process.
  Status start(const NcclMembership* membership) {
    const Status status = remember(on_device(ranks_.front(), [&] { return init(membership); }));
    return failed(status) ? status : Status{};
  }

  Status poll() override {
    if (const Status status = usable(); !status.ok()) return status;
    settled_ = false;
    Status status;
    for (ncclComm_t handle : state_->handles) {
      if (const Status own = async_error(handle); !own.ok()) status = own;
      if (failed(status)) return remember(status);
    }
    if (status.ok()) status = remember(complete_job());
    if (status.ok()) watch_once_per_stage();
    settled_ = status.ok();
    return status;
  }

  Status launch(gsl::span<const NcclOperation> group) override {
    if (const Status status = usable(); !status.ok()) return status;
    if (!launched_ && latest_warning() != earlier_message_) harmless_message_ = latest_warning();
    launched_ = true;
    polled_call_ = "ncclCommGetAsyncError";
    // For a new kind of group NCCL starts more threads to connect, which spin and need a core each.
    if (!groups_.repeats(group)) return issue_group(group);
    return launch_on_this_core([&] { return issue_group(group); }, [this] { return poll(); });
  }

  Status launch_rank(const NcclOperation& op) override {
    if (const Status status = usable(op.rank); !status.ok()) return status;
    settled_ = false;
    const auto call = [&] { return issue(api_, op, state_->handles[op.rank]); };
    return launch_on_this_core([&] { return remember(op.rank, on_device(ranks_[op.rank], call)); },
                               [&] { return poll_rank(op.rank); });
  }

  Status poll_rank(int rank) override {
    if (const Status status = usable(rank); !status.ok()) return status;
    return remember(rank, async_error(state_->handles[rank]));
  }

  std::string last_message() override {
    if (!refusal_.empty()) return refusal_;
    // NCCL keeps one warning per process. If nothing failed here and the warning has not changed
    // since the init, it belongs to other communicators.
    std::string message = latest_warning();
    if (message == harmless_message_ || (failure().ok() && message == earlier_message_)) return "";
    return message;
  }

  bool revoke() noexcept override {
    // A revoke needs a finished init. It also drops any group's job without forgetting it, so that
    // the abort would free that job again. A poll that succeeds on every rank leaves no job.
    if (api_.revoke == nullptr || !settled_ || !usable().ok()) return false;
    // In a group every rank's kernels are told to stop at once, and NCCL's own threads do the rest.
    const auto step = [this](std::size_t rank) {
      state_->revoked = true;
      return Status::nccl(api_.revoke(state_->handles[rank], 0), "ncclCommRevoke");
    };
    return !failed(
        remember(on_device(ranks_.front(), [&] { return in_group(api_, ranks_.size(), step); })));
  }

  bool revoke_failed() noexcept override {
    if (api_.revoke == nullptr || !launched_ || !state_ || state_->revoked || must_leak())
      return false;
    bool may_have_job = false;
    for (ncclComm_t handle : state_->handles) {
      const Status own = async_error(handle);
      if (own.pending()) return false;
      may_have_job = may_have_job || !own.ok();
    }
    // A rank that has failed stops its kernels too, and then answers with its old error.
    const auto step = [this](std::size_t rank) {
      state_->revoked = true;
      api_.revoke(state_->handles[rank], 0);
      return Status{};
    };
    const Status status =
        on_device(ranks_.front(), [&] { return in_group(api_, ranks_.size(), step); });
    if (!may_have_job || !state_->revoked) return !failed(status);
    static_cast<void>(state_.release());
    return true;
  }

  void begin_abort() noexcept override { begin_end(abort_all); }
  void begin_close() noexcept override {
    begin_end(settled_ && usable().ok() ? destroy_all : abort_all);
  }

  Status poll_abort() noexcept override {
    if (!abort_ || inherited_cuda()) return abort_status_;
    return abort_->wait_for(Duration::zero())
        .value_or(Status::nccl(nccl_code::in_progress, "ncclCommAbort"));
  }

 private:
  void begin_end(Status (*end)(const Nccl&, const InitState&)) noexcept {
    if (!state_ || must_leak()) return;
    try {
      abort_.emplace([&api = api_, device = ranks_.front(), owned = state_.get(), end] {
        const std::unique_ptr<InitState> state(owned);
        // The abort goes ahead even if the device cannot be set: NCCL's threads must still end.
        const DeviceGuard current(device);
        const CaptureGuard capture;
        return end(api, *state);
      });
      static_cast<void>(state_.release());  // The thread owns it, now that there is one.
    } catch (const std::exception&) {
      abort_status_ = Status::nccl(nccl_code::system_error, "ncclCommAbort");
    }
  }

  Status init(const NcclMembership* membership) {
    const int first = membership != nullptr ? membership->rank : 0;
    const int size = membership != nullptr ? membership->size : static_cast<int>(ranks_.size());
    if (membership != nullptr) {
      std::memcpy(&state_->id, membership->id.data(), sizeof state_->id);
      if (membership->sockets) state_->config.netName = "Socket";
    } else if (const ncclResult_t error = api_.get_unique_id(&state_->id)) {
      return Status::nccl(error, "ncclGetUniqueId");
    }
    // Only now has NCCL copied its configuration files into the environment. Among processes, rank
    // 0 answers for all.
    refusal_ = nccl_settings_problem();
    if (!refusal_.empty()) return Status::nccl(nccl_code::invalid_usage, "ncclCommInitRankConfig");
    return begin_job(ranks_.size(), [&](std::size_t rank) {
      return on_device(ranks_[rank], [&] {
        return Status::nccl(api_.init_rank(&state_->handles[rank], size, state_->id,
                                           first + static_cast<int>(rank), &state_->config),
                            "ncclCommInitRankConfig");
      });
    });
  }

  Status issue_group(gsl::span<const NcclOperation> group) {
    const auto step = [&](std::size_t i) {
      const NcclOperation& op = group[i];
      return on_device(ranks_[op.rank], [&] { return issue(api_, op, state_->handles[op.rank]); });
    };
    return remember(on_device(ranks_.front(), [&] { return begin_job(group.size(), step); }));
  }

  /// Issues a group whose job may go on in the background.
  template <class Step>
  Status begin_job(std::size_t count, const Step& step) {
    settled_ = false;
    if (api_.version < nccl_since::job_per_group) {
      if (NcclGroupJob::in_use_on_this_thread()) {
        refusal_ = "before 2.27 a thread can run only one group, and an earlier one has not ended";
        return Status::nccl(nccl_code::invalid_usage, "ncclGroupStart");
      }
      state_->job.emplace();
    }
    return in_group(api_, count, step);
  }

  /// Frees the thread's job for the next group, once every rank has reported success.
  Status complete_job() {
    if (state_->job && api_.version < nccl_since::poll_completes_job) {
      for (ncclComm_t handle : state_->handles) {
        int ranks = 0;
        if (const ncclResult_t error = api_.count_ranks(handle, &ranks)) {
          return Status::nccl(error, "ncclCommCount");
        }
      }
    }
    state_->job.reset();
    return {};
  }

  Status async_error(ncclComm_t handle) const {
    ncclResult_t result = ncclSuccess;
    if (const ncclResult_t error = api_.async_error(handle, &result)) result = error;
    return Status::nccl(result, polled_call_);
  }

  Status failure() const {
    const auto found = std::find_if(rank_failures_.begin(), rank_failures_.end(), failed);
    return found == rank_failures_.end() ? Status{} : *found;
  }

  Status usable() const { return failure().ok() ? usable(0) : failure(); }

  /// Another rank's failure does not count, since this one's launch may still reach its stream.
  Status usable(int rank) const {
    if (!rank_failures_[rank].ok()) return rank_failures_[rank];
    if (!state_ || state_->revoked || must_leak())
      return Status::nccl(nccl_code::invalid_usage, polled_call_);
    return {};
  }

  /// After any failure the communicators are good only for the abort.
  Status remember(Status status) {
    if (failed(status)) rank_failures_.assign(ranks_.size(), status);
    return status;
  }

  Status remember(int rank, Status status) {
    if (failed(status)) rank_failures_[rank] = status;
    return status;
  }

  /// NCCL sets up process-wide state in its first init, and more in its first collective.
  void watch_once_per_stage() const {
    static std::atomic<bool> after_init{false};
    static std::atomic<bool> after_launch{false};
    if (!(launched_ ? after_launch : after_init).exchange(true)) watch_for_exit();
  }

  std::string latest_warning() const {
    const char* text = api_.last_error(nullptr);
    std::string message = text != nullptr ? text : "";
    message.erase(message.find_last_not_of(" \n") + 1);
    return message;
  }

  const Nccl& api_;
  std::vector<Device> ranks_;
  std::string earlier_message_;
  std::string harmless_message_;  // From an init that succeeded.
  std::string refusal_;
  std::unique_ptr<InitState> state_ = std::make_unique<InitState>();  // Null once the abort has it.
  const char* polled_call_ = "ncclCommInitRankConfig";
  bool launched_ = false;
  std::atomic<bool> settled_{false};  // The latest poll succeeded, and nothing was issued since.
  KnownGroups groups_;
  std::vector<Status> rank_failures_;  // A rank's thread touches only its own.
  std::optional<BackgroundCall> abort_;
  Status abort_status_;
};

Status start_communicators(gsl::span<const Device> ranks, const NcclMembership* membership,
                           std::unique_ptr<Communicators>& communicators) {
  const Nccl* api = loaded_nccl();
  if (api == nullptr || ranks.empty()) {
    return Status::nccl(nccl_code::invalid_usage, "ncclCommInitRankConfig");
  }
  auto created = std::make_unique<NcclCommunicators>(*api, ranks);
  NcclCommunicators& started = *created;
  communicators = std::move(created);
  return started.start(membership);
}

}  // namespace

Status CudaDriver::connect(gsl::span<const Device> ranks,
                           std::unique_ptr<Communicators>& communicators) {
  return start_communicators(ranks, nullptr, communicators);
}

Status CudaDriver::make_nccl_id(NcclId& id) {
  static_assert(sizeof id == sizeof(ncclUniqueId));
  ncclUniqueId made{};
  const Status status = on_device(Device::host(), [&] {
    return Status::nccl(loaded_nccl()->get_unique_id(&made), "ncclGetUniqueId");
  });
  std::memcpy(id.data(), &made, sizeof made);
  return status;
}

Status CudaDriver::connect_rank(Device device, const NcclMembership& membership,
                                std::unique_ptr<Communicators>& communicators) {
  return start_communicators({&device, 1}, &membership, communicators);
}

}  // namespace dp::detail::gpu
