#include "replica_set.hpp"

#include <ATen/ops/cat.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "dp/detail/values/moved_from.hpp"
#include "dp/torch/replicate.hpp"
#include "transfers.hpp"

namespace dp::detail::libtorch {
namespace {

namespace variable = torch::autograd::impl;

std::shared_ptr<Module> not_null(std::shared_ptr<Module> module, const char* call,
                                 const char* argument) {
  if (!module) throw InvalidArgument(call, argument, "is null");
  return module;
}

torch::autograd::Edge target_of(const at::Tensor& tensor) {
  return tensor.requires_grad() ? variable::gradient_edge(tensor) : torch::autograd::Edge();
}

/// The first replica may lie in the source's memory, where a parameter changes without a sync.
bool shares_version(const Snapshot::Value& value) {
  return !value.buffer && !value.tensor.is_inference();
}

}  // namespace

ReplicaSet::ReplicaSet(const char* call, std::shared_ptr<Module> source, DeviceList devices,
                       Factory factory, Options options)
    : call_(call),
      source_(std::move(source)),
      devices_(std::move(devices)),
      factory_(std::move(factory)),
      bucket_bytes_(options.bucket_bytes),
      parent_(ReplicaGroup::make_parent(call, std::move(options))),
      tree_(not_null(source_, call, "module")) {
  if (devices_.empty()) throw InvalidArgument(call, "devices", "is empty");
}

void ReplicaSet::inspect_source() {
  if (!tree_.current()) {
    mark(Stale::modules);
    snapshot_.reset();
    tree_ = ModuleTree(source_);
  }
  if (snapshot_ && snapshot_->current(tree_)) return;
  mark(Stale::tensors);
  const c10::InferenceMode lasting_tensors(false);
  snapshot_.emplace(tree_, devices_.front(), call_);
}

void ReplicaSet::sync() {
  inspect_source();
  if (!std::all_of(replicas_.begin(), replicas_.end(), std::mem_fn(&ModuleCopy::bound))) {
    mark(Stale::tensors);
  }
  // Replicas outlast the caller's modes.
  const c10::InferenceMode lasting_tensors(false);
  if (group_) follow_streams();
  if (stale_ >= Stale::tensors) bind();
  if (stale_ >= Stale::links || !links_current()) link();
  for (const ModuleCopy& replica : replicas_) replica.copy_modes(tree_);
  follow_versions();
  broadcast_.run(group_.value().native_streams());
}

std::shared_ptr<Module> ReplicaSet::build(Device device) const {
  const c10::AutoGradMode no_grad(false);
  if (factory_) return not_null(factory_(torch_device(device)), call_, "the factory's result");
  try {
    return source_->clone();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    throw InvalidArgument(call_, "module",
                          std::string("cannot be cloned, so pass a factory after the devices. ") +
                              error.what_without_backtrace());
  }
}

/// Binding overwrites a replica's tensors, so they must be nobody else's.
void ReplicaSet::check_new(const ModuleCopy& replica, const std::vector<ModuleCopy>& others) const {
  std::set<const c10::TensorImpl*> taken;
  const auto note = [&](const ModuleTree& tree) {
    for (const ModuleTree::Place& place : tree.places()) {
      if (place.slot->defined()) taken.insert(place.slot->unsafeGetTensorImpl());
    }
  };
  note(tree_);
  for (const ModuleCopy& other : others) note(other.tree());
  for (const ModuleTree::Place& place : replica.tree().places()) {
    if (taken.count(place.slot->unsafeGetTensorImpl()) == 0) continue;
    throw InvalidArgument(call_, factory_ ? "factory" : "module",
                          "gives replicas that share " + place.name +
                              " with the source or each other; " + (factory_ ? "it" : "reset()") +
                              " must build every part anew");
  }

  if (!factory_ || !tree_.difference(replica.tree()).empty()) return;
  for (std::size_t i = 0; i < tree_.places().size(); ++i) {
    const ModuleTree::Place& place = tree_.places()[i];
    const at::Tensor& built = *replica.tree().places()[i].slot;
    if (place.kind != ModuleTree::Kind::parameter || !built.defined() || !place.slot->defined() ||
        built.sizes() == place.slot->sizes()) {
      continue;
    }
    throw InvalidArgument(call_, "factory",
                          "gives " + place.name + " the shape " + to_string(built.sizes().vec()) +
                              ", and the source's has " + to_string(place.slot->sizes().vec()));
  }
}

void ReplicaSet::bind() {
  const bool building = stale_ == Stale::modules;
  const Device source_device = snapshot_.value().home();
  broadcast_ = {};
  const TensorGroup& group = group_.emplace(group_with(source_device));
  streams_ = group.current_streams();

  const Spans spans(snapshot_.value());
  const TensorList sources = spans.shared().spans;
  TensorLists targets(devices_.size());
  std::vector<bool> arenas(targets.size(), false);
  std::vector<ModuleCopy> built;
  for (std::size_t rank = 0; rank < devices_.size(); ++rank) {
    // One at a time, so that the source's device holds a single clone.
    if (building) {
      ModuleCopy replica(build(devices_[rank]));
      check_new(replica, built);
      built.push_back(std::move(replica));
    }
    ModuleCopy& replica = building ? built.back() : replicas_[rank];
    arenas[rank] = rank != 0 || devices_[rank] != source_device;
    replica.bind(tree_, snapshot_.value(),
                 arenas[rank] ? spans.allocate(devices_[rank]) : spans.shared(), call_);
    targets[rank] = replica.arena().spans;
  }
  if (building) replicas_ = std::move(built);
  for (std::size_t i = 0; i < snapshot_.value().values().size(); ++i) {
    const Snapshot::Value& value = snapshot_.value().values()[i];
    if (!shares_version(value)) continue;
    for (const at::Tensor& handle : replicas_.front().handles(i)) {
      variable::set_version_counter(handle, variable::version_counter(value.tensor));
    }
  }
  broadcast_ = group.prepare_sync(sources, std::move(targets), std::move(arenas));
  versions_.assign(snapshot_.value().values().size(), -1);
  stale_ = Stale::links;
}

bool ReplicaSet::links_current() const {
  const std::vector<Snapshot::Value>& values = snapshot_.value().values();
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (target_of(values[i].tensor) != targets_[i]) return false;
  }
  return true;
}

void ReplicaSet::link() {
  mark(Stale::links);
  // Autograd's nodes remember a stream, so the old ones go before the source is asked for new.
  targets_.clear();
  const std::vector<Snapshot::Value>& values = snapshot_.value().values();
  std::vector<std::size_t> with_gradient;
  TensorVector sources;
  TensorTable copies(replicas_.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    for (const ModuleCopy& replica : replicas_) {
      for (const at::Tensor& handle : replica.handles(i)) variable::set_gradient_edge(handle, {});
    }
    if (!values[i].tensor.requires_grad()) continue;
    with_gradient.push_back(i);
    sources.push_back(values[i].tensor);
    for (std::size_t rank = 0; rank < replicas_.size(); ++rank) {
      copies[rank].push_back(replicas_[rank].handles(i).front());
    }
  }
  link_copies(group_.value(), sources, copies, bucket_bytes_);
  for (const ModuleCopy& replica : replicas_) {
    for (const std::size_t i : with_gradient) {
      const torch::autograd::Edge edge = variable::gradient_edge(replica.handles(i).front());
      for (const at::Tensor& handle : replica.handles(i)) variable::set_gradient_edge(handle, edge);
    }
  }
  for (const Snapshot::Value& value : values) targets_.push_back(target_of(value.tensor));
  stale_ = Stale::nothing;
}

/// The replicas may still be in use on the old streams, and the allocator knows only those.
void ReplicaSet::follow_streams() {
  const StreamList now = group_.value().current_streams();
  if (now == streams_) return;
  mark(Stale::links);
  for (std::size_t i = 0; i < now.size(); ++i) {
    order_after(now[i], streams_[i]);
    for (const ModuleCopy& replica : replicas_) {
      const at::Tensor& block = replica.arena().block;
      if (!block.defined() || block.numel() == 0 || block.device() != now[i].device()) continue;
      c10::impl::VirtualGuardImpl(now[i].device_type())
          .recordDataPtrOnStream(block.storage().data_ptr(), now[i]);
    }
  }
  streams_ = now;
}

/// Makes a backward pass fail, as on one device, if a tensor that it saved has changed since.
void ReplicaSet::follow_versions() {
  const std::vector<Snapshot::Value>& values = snapshot_.value().values();
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i].tensor.is_inference()) continue;
    const std::int64_t version = values[i].tensor._version();
    const std::int64_t before = std::exchange(versions_[i], version);
    if (before == version || before < 0) continue;
    for (std::size_t rank = shares_version(values[i]) ? 1 : 0; rank < replicas_.size(); ++rank) {
      for (const at::Tensor& handle : replicas_[rank].handles(i)) variable::bump_version(handle);
    }
  }
}

void ReplicaSet::pull_buffers() {
  inspect_source();
  if (stale_ >= Stale::tensors) {
    throw InvalidArgument(call_, "module", "has had tensors replaced or moved since the last sync");
  }
  const std::vector<Snapshot::Value>& values = snapshot_.value().values();
  const ModuleCopy& first = replicas_.front();
  std::map<at::ScalarType, std::vector<std::size_t>> apart;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!values[i].buffer) continue;
    const at::Tensor& own = first.handles(i).front();
    if (!own.is_alias_of(values[i].data)) apart[own.scalar_type()].push_back(i);
  }
  const c10::InferenceMode lasting_tensors(false);
  const c10::AutoGradMode no_grad(false);
  for (const auto& [dtype, rows] : apart) {
    TensorVector flat;
    for (const std::size_t i : rows) flat.push_back(first.handles(i).front().reshape(-1));
    const at::Tensor all =
        gather_tracked(group_.value(), {at::cat(flat)}, 0, snapshot_.value().home());
    std::int64_t at = 0;
    for (const std::size_t i : rows) {
      const at::Tensor& own = first.handles(i).front();
      const at::Tensor piece = all.narrow(0, at, own.numel()).view(own.sizes());
      at += own.numel();
      if (piece.sizes() == values[i].data.sizes() && dtype == values[i].data.scalar_type()) {
        values[i].data.copy_(piece);
      } else {
        values[i].tensor.set_data(piece.clone());
      }
    }
  }
}

Edges ReplicaSet::edges(std::size_t rank) const {
  Edges edges;
  for (std::size_t i = 0; i < targets_.size(); ++i) {
    if (!targets_[i].is_valid()) continue;
    edges.push_back(variable::gradient_edge(replicas_[rank].handles(i).front()));
  }
  return edges;
}

AnyReplicas::AnyReplicas(std::shared_ptr<Module> source, const DeviceList& devices, Factory factory,
                         Options options)
    : replicas_(std::make_unique<ReplicaSet>("dp::replicate", std::move(source), devices,
                                             std::move(factory), std::move(options))) {
  sync();
}

AnyReplicas::AnyReplicas(AnyReplicas&&) noexcept = default;
AnyReplicas& AnyReplicas::operator=(AnyReplicas&&) noexcept = default;
AnyReplicas::~AnyReplicas() = default;

ReplicaSet& AnyReplicas::replicas() const { return unless_moved(replicas_, "dp::TorchReplicas"); }

int AnyReplicas::size() const { return static_cast<int>(replicas().devices().size()); }

c10::Device AnyReplicas::device(int rank) const {
  check_rank("dp::TorchReplicas", "rank", rank, size(), "replicas");
  return torch_device(replicas().devices()[rank]);
}

const std::shared_ptr<Module>& AnyReplicas::at(int rank) const {
  check_rank("dp::TorchReplicas", "rank", rank, size(), "replicas");
  return replicas().replica(rank);
}

void AnyReplicas::sync() { replicas().sync(); }

void AnyReplicas::rebuild() {
  replicas().discard();
  sync();
}

void AnyReplicas::pull_buffers() { replicas().pull_buffers(); }

Report AnyReplicas::report() const { return replicas().report(); }

}  // namespace dp::detail::libtorch
