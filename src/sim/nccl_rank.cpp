// Collectives that each rank launches alone. The first rank to launch one makes its job and meets
// its faults. Each rank's poll puts that job on its stream, and the last one gives it its work.

#include <algorithm>

#include "sim_communicators.hpp"

namespace dp::detail::simulation {
namespace {

/// A cancelled part spoils what its own call would write, whatever the other ranks have called.
void abandon_part(World& world, const std::vector<int>& gpus, const std::vector<int>& ring,
                  const NcclOperation& part) {
  std::vector<NcclOperation> calls(gpus.size(), part);
  for (std::size_t rank = 0; rank < calls.size(); ++rank) calls[rank].rank = static_cast<int>(rank);
  NcclGroup(gpus, ring, calls).abandon(world, part.rank);
}

}  // namespace

Status SimCommunicators::open_joint(const NcclCall& call) {
  const auto joint = std::make_shared<Joint>();
  const std::uint64_t bytes = std::max<std::uint64_t>(1, call.elements * size_of(call.dtype));
  if (launch_fails(bytes)) {
    joint->failing_rank = static_cast<int>(world_.random.below(ranks_.size()));
  } else if (const Status status = apply_faults(joint->whole, bytes); !status.ok()) {
    return status;
  }
  joint->calls.resize(ranks_.size());
  joint->job = new_job(ranks_.size());
  for (Rank& rank : ranks_) rank.joints.push_back(joint);
  return {};
}

Status SimCommunicators::launch_rank(const NcclOperation& operation) {
  const char* call = nccl_group_call;
  const Lock lock(world_.mutex);
  spend_on_group(1);
  if (world_.chosen_to_fail(call)) return fail_launch();
  if (aborted_ || revoked_)
    return misuse(nccl_code::invalid_argument, call, "used after its abort");
  if (!state_.ok()) return state_;
  if (is_point_to_point(operation.call.kind)) {
    return misuse(nccl_code::invalid_usage, call, "a send or a receive needs a group");
  }
  Launch part;
  if (const Status status = collect_streams({&operation, 1}, part); !status.ok()) return status;
  Rank& rank = ranks_[operation.rank];
  if (!initialised_ || launch_ || rank.launch) {
    return misuse(nccl_code::invalid_argument, call, "used while in progress");
  }
  if (const Status status = check_health(only(gpus_[operation.rank])); !status.ok()) return status;
  if (rank.joints.empty() && !open_joint(operation.call).ok()) return state_;

  Joint& joint = *rank.joints.front();
  if (joint.failing_rank == operation.rank) return fail_launch();
  joint.calls[operation.rank] = operation;
  (void)collect_streams({&operation, 1}, joint.whole);  // This finds ranks that share a stream.
  rank_launched_ = true;
  return begin_launch(std::move(part), rank.launch, rank.pending_polls);
}

Status SimCommunicators::enqueue_part(Rank& rank) {
  const Launch part = take_launch(rank.launch);
  const std::shared_ptr<Joint> joint = std::move(rank.joints.front());
  rank.joints.pop_front();
  if (++joint->enqueued == ranks_.size()) {
    Launch& whole = joint->whole;
    whole.group = std::make_shared<NcclGroup>(gpus_, ring_, joint->calls);
    if (!whole.group->mismatch.empty()) {
      whole.hangs = true;
      // Calls that differ make no exchange, and only hang. Matching ones have misplaced a buffer.
      if (!whole.group->exchanges.empty()) world_.violate(nccl_group_call, whole.group->mismatch);
    }
    count(*whole.group);
    if (!open_links(*whole.group)) return state_;
    load(*joint->job, whole);
  }
  joint->job->on_cancel = [&world = world_, gpus = gpus_, ring = ring_, calls = joint->calls](
                              int index) { abandon_part(world, gpus, ring, calls[index]); };
  push(joint->job, part);
  return Status::nccl(0, poll_call);
}

Status SimCommunicators::advance(Rank& rank) {
  if (still_pending(rank.pending_polls)) return Status::nccl(nccl_code::in_progress, poll_call);
  return enqueue_part(rank);
}

Status SimCommunicators::poll_rank(int rank) {
  const Lock lock(world_.mutex);
  if (aborted_ || revoked_) {
    return misuse(nccl_code::invalid_argument, poll_call, "used after its abort");
  }
  if (rank < 0 || rank >= static_cast<int>(ranks_.size())) {
    return misuse(nccl_code::invalid_argument, poll_call, "no such rank");
  }
  Rank& own = ranks_[rank];
  if (world_.chosen_to_fail(poll_call)) {
    if (own.launch) take_launch(own.launch);
    return fail(nccl_code::system_error, poll_call, "The launch thread failed (simulated)");
  }
  return own.launch ? advance(own) : async_error();
}

}  // namespace dp::detail::simulation
