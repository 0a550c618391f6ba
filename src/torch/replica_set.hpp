#pragma once

#include <torch/csrc/autograd/edge.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "module_copy.hpp"
#include "tensor_group.hpp"

namespace dp::detail::libtorch {

using Edges = std::vector<torch::autograd::Edge>;

/// Keeps replicas in step with their source. The first sync builds them.
///
/// A replica's parameters are not leaves: their history is one lasting node, which sums
/// the ranks' gradients and hands them to the source. So whatever autograd can do with the source
/// it can do through the replicas, and several forward passes share one reduction.
class ReplicaSet {
 public:
  ReplicaSet(const char* call, std::shared_ptr<Module> source, DeviceList devices, Factory factory,
             Options options);

  const DeviceList& devices() const { return devices_; }
  Module& source() const { return *source_; }
  const std::shared_ptr<Module>& replica(std::size_t rank) const {
    return replicas_.at(rank).module();
  }
  /// The group of the replicas' devices that also reaches `other`.
  TensorGroup group_with(Device other) const { return {*parent_, devices_, other}; }
  Report report() const {
    return (group_ ? *group_ : group_with(Device::host())).replicator().report();
  }
  /// Those that were current at the last sync.
  const StreamList& streams() const { return streams_; }

  void sync();
  /// Has the next sync build new replicas.
  void discard() { stale_ = Stale::modules; }
  void pull_buffers();
  /// Where the gradients of one replica's parameters go.
  Edges edges(std::size_t rank) const;

 private:
  /// What the next sync must renew. Each implies those before it. A sync that throws leaves it set.
  enum class Stale : std::uint8_t { nothing, links, tensors, modules };

  void mark(Stale stale) { stale_ = std::max(stale_, stale); }
  void inspect_source();
  bool links_current() const;
  std::shared_ptr<Module> build(Device device) const;
  void check_new(const ModuleCopy& replica, const std::vector<ModuleCopy>& others) const;
  void bind();
  void link();
  void follow_streams();
  void follow_versions();

  const char* call_;
  std::shared_ptr<Module> source_;
  DeviceList devices_;
  Factory factory_;
  std::uint64_t bucket_bytes_;
  std::shared_ptr<Group> parent_;
  ModuleTree tree_;
  std::optional<Snapshot> snapshot_;
  Stale stale_ = Stale::modules;

  std::vector<ModuleCopy> replicas_;
  std::optional<TensorGroup> group_;
  Operation broadcast_;
  StreamList streams_;
  Edges targets_;                       // By value: the source's gradient edge, if it has one.
  std::vector<std::int64_t> versions_;  // By value: the source's version at the last sync.
};

}  // namespace dp::detail::libtorch
