#include "dp/torch/replicate.hpp"

#include "replica_group.hpp"

namespace dp::detail::libtorch {
namespace {

std::size_t checked_rank(int rank, int size) {
  if (rank >= 0 && rank < size) return rank;
  throw InvalidArgument(
      "dp::TorchReplicas", "rank",
      "is " + std::to_string(rank) + ", and there are " + std::to_string(size) + " replicas");
}

}  // namespace

AnyReplicas::AnyReplicas(std::shared_ptr<Module> source, const DeviceList& devices, Factory factory,
                         Options options)
    : group_(std::make_unique<ReplicaGroup>("dp::replicate", std::move(source), devices,
                                            std::move(factory), std::move(options))) {
  sync();
}

AnyReplicas::AnyReplicas(AnyReplicas&&) noexcept = default;
AnyReplicas& AnyReplicas::operator=(AnyReplicas&&) noexcept = default;
AnyReplicas::~AnyReplicas() = default;

int AnyReplicas::size() const { return static_cast<int>(group_->devices().size()); }

c10::Device AnyReplicas::device(int rank) const {
  return torch_device(group_->devices()[checked_rank(rank, size())]);
}

const std::shared_ptr<Module>& AnyReplicas::at(int rank) const {
  return group_->replica(checked_rank(rank, size()));
}

void AnyReplicas::sync() { group_->sync(); }

void AnyReplicas::rebuild() {
  group_->discard();
  sync();
}

void AnyReplicas::pull_buffers() { group_->pull_buffers(); }

Report AnyReplicas::report() const { return group_->report(); }

}  // namespace dp::detail::libtorch
