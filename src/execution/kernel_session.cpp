#include "dp/detail/execution/kernel_session.hpp"

#include <algorithm>
#include <set>
#include <string>

#include "dp/detail/driver/devices.hpp"
#include "dp/detail/driver/inspector.hpp"
#include "dp/detail/execution/allowed_transports.hpp"

namespace dp::detail {

KernelSession::KernelSession(const DeviceList& ranks, const Options& options)
    : driver_(*options.backend.driver()), ranks_(ranks), options_(options) {
  const std::size_t gpus = gpus_among(ranks);
  // A launch that blocks would wait for a kernel that waits for the next launch.
  if (launches_block() || ranks.size() < 2 || ranks.size() > protocol::most_ranks ||
      !is_allowed(options, Transport::staged) ||
      (options.max_busy_gpus > 0 && static_cast<std::size_t>(options.max_busy_gpus) < gpus)) {
    return;
  }
  const std::uint64_t budget = std::min(options.staging_bytes / 8, options.bucket_bytes / 4);
  // The rest is for the tables beside the boxes.
  options_.staging_bytes = budget / 8 * 7;
  // The kernels give up well before the host would take them for hung.
  options_.caller_timeout = options_.transfer_timeout = options.transfer_timeout / 2;
  // With shorter pieces, copies are faster.
  if (LaunchLimits::of(options_, ranks).layout.piece >= 256) budget_ = budget;
}

void KernelSession::open() {
  close();
  unsigned blocks = LaunchLimits::most_blocks;
  // The probes will report a GPU that is broken.
  in_use_ = budget_ != 0 && std::all_of(ranks_.begin(), ranks_.end(), [&](Device gpu) {
              return driver_.load_protocol(gpu, blocks).ok();
            });
  limits_ = LaunchLimits::of(options_, ranks_, blocks);
  limits_.bucket_vectors = 0;
  for (const Device gpu : ranks_) {
    const auto sharing = static_cast<unsigned>(std::count(ranks_.begin(), ranks_.end(), gpu));
    if (sharing * limits_.layout.channels > blocks) in_use_ = false;
  }
}

void KernelSession::close() {
  in_use_ = false;
  memory_.reset();
}

bool KernelSession::reserve(const Router& router) {
  first_use_ = first_use_ || !memory_;
  try {
    if (!memory_)
      memory_ = std::make_unique<ProtocolMemory>(driver_, ranks_, nullptr, limits_,
                                                 deadlines_for(options_));
  } catch (const Unrecoverable&) {
    throw;
  } catch (const Error&) {
    close();
    return false;
  }
  for (int rank = 0; rank < router.ranks(); ++rank) {
    memory_->tell(rank, &protocol::Control::links, router.links_of(rank));
    // The host waits for the kernels and looks at their reports, so none need hold its stream.
    memory_->tell(rank, &protocol::Control::released, 1);
  }
  return true;
}

Status KernelSession::launch(const std::vector<NcclOperation>& group, int& rank) const {
  const std::size_t calls = group.size() / ranks_.size();
  // Ranks that share a GPU may share a hardware queue, where one rank's second kernel would hold up
  // the next rank's first.
  for (std::size_t i = 0; i < calls; ++i) {
    for (rank = 0; rank < static_cast<int>(ranks_.size()); ++rank) {
      const NcclOperation& operation = group[rank * calls + i];
      const NcclCall& call = operation.call;
      // Without NCCL, one tensor takes one launch.
      LaunchPlan plan = CollectivePlanner(limits_, call.kind, call.reduction, call.peer)
                            .plan({{operation.from, operation.to, call.dtype, call.elements}});
      protocol::Launch& launch = plan.parts.front().launch;
      launch.arguments.context = memory_->context(rank);
      // A link that has been retired must carry nothing from the next operation on.
      launch.arguments.fresh_links = 1;
      const Status status = driver_.launch({ranks_[rank], operation.stream}, launch);
      if (!status.ok()) return status;
    }
  }
  return {};
}

void KernelSession::stop() {
  in_use_ = false;
  for (const int rank : memory_->own_ranks()) memory_->tell(rank, &protocol::Control::stopped, 1);
}

std::optional<Failure> KernelSession::failure() const {
  for (const int rank : memory_->own_ranks()) {
    for (const protocol::ChannelStatus& status :
         memory_->statuses(rank).first(limits_.layout.channels)) {
      const auto cause = static_cast<protocol::Cause>(load_word(status.cause));
      if (cause == protocol::Cause::none) continue;
      const Device culprit = ranks_.at(load_word(status.culprit));
      if (cause == protocol::Cause::host_corrupt)
        return Failure::mismatch(culprit, ranks_[rank], Transport::staged);
      return Failure{Failure::Kind::local,
                     {culprit},
                     0,
                     "dp's kernel on " + to_string(ranks_[rank]) + " did not hear from " +
                         to_string(culprit) + " in " + duration_text(options_.transfer_timeout)};
    }
  }
  return std::nullopt;
}

std::vector<Failure> KernelSession::bad_links() const {
  std::vector<Failure> failures;
  std::set<GpuPair> found;
  for (const int rank : memory_->own_ranks()) {
    for (protocol::RankSet rest = memory_->bad_links(rank); rest != 0; rest &= rest - 1) {
      const Device peer = ranks_[__builtin_ctz(rest)];
      if (found.emplace(peer, ranks_[rank]).second)
        failures.push_back(Failure::bad_stores(peer, ranks_[rank]));
    }
  }
  return failures;
}

}  // namespace dp::detail
