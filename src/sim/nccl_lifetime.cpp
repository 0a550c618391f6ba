#include <bitset>

#include "dp/detail/driver/nccl_versions.hpp"
#include "gauge.hpp"
#include "sim_communicators.hpp"
#include "sim_driver.hpp"

namespace dp::detail::simulation {
namespace {

constexpr const char* init_call = "ncclCommInitRankConfig";
constexpr const char* abort_call = "ncclCommAbort";

}  // namespace

NcclLibrary SimDriver::load_nccl(const std::string& path) {
  const Lock lock(world_.mutex);
  const sim::Nccl& nccl = world_.description.nccl;
  NcclLibrary library;
  library.p2p_disabled = nccl.p2p_disabled;
  const std::string file = path.empty() ? "libnccl.so.2" : path;
  if (world_.chosen_to_fail("dlopen") ||
      world_.faults.trigger_on_gpus(FaultKind::nccl_missing, every_gpu)) {
    library.problem = file + ": cannot open shared object file: No such file or directory";
    return library;
  }
  library = {"", file, nccl.version, nccl.shares_gpus, nccl.p2p_disabled};
  if (world_.faults.peek(FaultKind::nccl_mismatch)) {
    library.path = "/opt/framework/lib/libnccl.so.2";
    library.version = 21903;
  }
  library.problem = nccl_version_problem(nccl.version, false);
  if (library.problem.empty()) world_.nccl_loaded = true;
  return library;
}

Status SimDriver::connect(gsl::span<const Device> ranks,
                          std::unique_ptr<Communicators>& communicators) {
  auto made = std::make_unique<SimCommunicators>(owner_);
  SimCommunicators& fresh = *made;
  communicators = std::move(made);
  const Lock lock(world_.mutex);
  if (world_.chosen_to_fail(init_call)) return Status::nccl(nccl_code::system_error, init_call);
  if (!world_.nccl_loaded || ranks.empty()) {
    world_.violate(init_call, "NCCL is not loaded, or there are no ranks");
    return Status::nccl(nccl_code::invalid_usage, init_call);
  }
  for (const Device device : ranks) {
    if (device.is_host())
      return world_.refuse(init_call, cuda_code::invalid_device, "the host is no GPU");
    if (const Status status = usable(init_call, device); !status.ok()) return status;
  }
  return fresh.start(ranks);
}

Status SimCommunicators::fail(int code, const char* call, std::string message) {
  message_ = std::move(message);
  return state_ = Status::nccl(code, call);
}

Status SimCommunicators::misuse(int code, const char* call, const std::string& problem) {
  world_.violate(call, problem);
  return fail(code, call, problem);
}

Status SimCommunicators::start(gsl::span<const Device> ranks) {
  for (const Device device : ranks) {
    gpus_.push_back(device.ordinal());
    gpu_set_ |= only(device);
  }
  ranks_.resize(gpus_.size());
  ring_ = choose_ring();
  take(world_.statistics.communicators, gpus_.size());
  pending_polls_ = 1 + world_.random.below(3);
  if (std::bitset<64>(gpu_set_).count() < gpus_.size() && !world_.description.nccl.shares_gpus) {
    (void)fail(nccl_code::invalid_usage, init_call, "Duplicate GPU detected");
  } else if (world_.faults.trigger_on_group(FaultKind::nccl_init, gpu_set_) ||
             world_.faults.trigger_on_group(FaultKind::small_shm, gpu_set_)) {
    const Status failure = fail(nccl_code::system_error, init_call,
                                "Error while creating shared memory segment (simulated)");
    // A real init fails in the call or in its background thread.
    if (world_.random.one_in(2)) {
      pending_polls_ = 0;
      return failure;
    }
  } else if (world_.faults.trigger_on_group(FaultKind::nccl_init_hang, gpu_set_)) {
    init_hangs_ = true;
  }
  return Status::nccl(nccl_code::in_progress, init_call);
}

bool SimCommunicators::still_pending(std::uint64_t& pending_polls) {
  if (pending_polls == 0) return false;
  --pending_polls;
  world_.host_wait.note_progress();
  return true;
}

Status SimCommunicators::async_error() {
  if (!fails_after_enqueue_) return state_;
  return fail(nccl_code::system_error, poll_call, "The proxy thread failed (simulated)");
}

Status SimCommunicators::poll() {
  const Lock lock(world_.mutex);
  if (world_.chosen_to_fail(poll_call)) return Status::nccl(nccl_code::system_error, poll_call);
  if (aborted_ || revoked_)
    return misuse(nccl_code::invalid_argument, poll_call, "used after its abort");
  if (gpus_.empty()) return Status::nccl(nccl_code::invalid_argument, poll_call);
  bool pending = init_hangs_ || still_pending(pending_polls_);
  for (Rank& rank : ranks_) {
    if (rank.launch && advance(rank).pending()) pending = true;
  }
  if (pending) return Status::nccl(nccl_code::in_progress, poll_call);
  if (launch_) {
    const Launch launch = take_launch(launch_);
    if (state_.ok() && open_links(*launch.group)) enqueue(launch);
  } else if (!async_error().ok()) {
    return state_;
  }
  rank_launched_ = false;
  initialised_ = initialised_ || state_.ok();
  return state_;
}

std::string SimCommunicators::last_message() {
  const Lock lock(world_.mutex);
  return message_;
}

void SimCommunicators::cancel_jobs() {
  for (const std::weak_ptr<Job>& each : jobs_) {
    if (const JobPtr job = each.lock()) world_.scheduler.cancel(job);
  }
  jobs_.clear();
}

bool SimCommunicators::revoke() noexcept {
  const Lock lock(world_.mutex);
  const bool settled =
      initialised_ && !launch_ && !rank_launched_ && state_.ok() && !revoked_ && !aborted_;
  if (world_.description.nccl.version < nccl_since::revoke || !settled) return false;
  if (world_.chosen_to_fail("ncclCommRevoke")) return false;
  revoked_ = true;
  cancel_jobs();
  return true;
}

bool SimCommunicators::revoke_failed() noexcept {
  const Lock lock(world_.mutex);
  const auto is_launching = [](const Rank& rank) { return static_cast<bool>(rank.launch); };
  if (!initialised_ || launch_ || revoked_ || aborted_ ||
      std::any_of(ranks_.begin(), ranks_.end(), is_launching) ||
      world_.chosen_to_fail("ncclCommRevoke")) {
    return false;
  }
  revoked_ = true;
  cancel_jobs();
  return true;
}

// NOLINTNEXTLINE(bugprone-exception-escape): enqueue() throws only for GPUs that do not exist.
void SimCommunicators::begin_abort() noexcept {
  const Lock lock(world_.mutex);
  if (aborted_) return;
  abort_failed_ = world_.chosen_to_fail(abort_call);
  if (abort_failed_) return;
  if (launch_) {
    // The background thread may have got as far as enqueuing.
    const Launch launch = take_launch(launch_);
    if (state_.ok() && world_.random.one_in(2)) enqueue(launch);
  }
  for (Rank& rank : ranks_) {
    if (rank.launch && world_.random.one_in(2)) (void)enqueue_part(rank);
    if (rank.launch) take_launch(rank.launch);
  }
  cancel_jobs();
  pending_polls_ = world_.random.below(3);
  // An abort frees memory, which waits for everything on its GPUs.
  aborted_ = world_.after_work(initialised_ ? gpu_set_ : 0,
                               [&gauge = world_.statistics.communicators, ranks = gpus_.size()] {
                                 give_back(gauge, ranks);
                               });
}

Status SimCommunicators::poll_abort() noexcept {
  Lock lock(world_.mutex);
  if (abort_failed_) return Status::nccl(nccl_code::system_error, abort_call);
  if (!aborted_) return misuse(nccl_code::invalid_usage, abort_call, "no abort has begun");
  const Mark end = *aborted_;
  if (still_pending(pending_polls_)) return Status::nccl(nccl_code::in_progress, abort_call);
  if (end.reached()) return Status::nccl(0, abort_call);
  if (!world_.health(abort_call, gpu_set_).ok()) {
    return Status::nccl(nccl_code::cuda_error, abort_call);
  }
  world_.host_wait.poll(lock);
  return Status::nccl(nccl_code::in_progress, abort_call);
}

}  // namespace dp::detail::simulation
