#pragma once

#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "dp/detail/modules/module_factory.hpp"
#include "dp/detail/modules/pointee_iterator.hpp"
#include "dp/replica.hpp"
#include "dp/replicator.hpp"
#include "dp/visitor.hpp"

namespace dp {

/// One lasting copy of a module per GPU. The source module must outlive it and stay at its address.
/// For one thread at a time, though each replica may be used from a thread of its own.
///
/// `streams` has one stream per replica, or none for the default streams. If the source lies on a
/// GPU outside the list, one more may follow for that GPU.
///
/// Once it has been moved from it is an empty range, and its other members throw InvalidArgument.
template <class M>
class Replicas {
 public:
  using iterator = detail::PointeeIterator<M>;
  using const_iterator = detail::PointeeIterator<const M>;

  /// For dp's own use.
  Replicas(std::unique_ptr<detail::AnyReplicas> set, std::vector<std::shared_ptr<M>> modules)
      : set_(std::move(set)), modules_(std::move(modules)) {}

  Replicas(Replicas&&) noexcept = default;
  Replicas& operator=(Replicas&& other) noexcept {
    Replicas old(std::move(other));
    std::swap(set_, old.set_);
    std::swap(modules_, old.modules_);
    return *this;
  }
  Replicas(const Replicas&) = delete;
  Replicas& operator=(const Replicas&) = delete;
  /// Waits for a start_sync() that is still running.
  ~Replicas() {
    if (set_) set_->finish();
  }

  int size() const noexcept { return static_cast<int>(modules_.size()); }
  const DeviceList& devices() const { return set().devices(); }

  M& operator[](int rank) { return at(rank); }
  const M& operator[](int rank) const { return at(rank); }
  iterator begin() noexcept { return iterator(modules_.data()); }
  iterator end() noexcept { return iterator(modules_.data() + modules_.size()); }
  const_iterator begin() const noexcept { return const_iterator(modules_.data()); }
  const_iterator end() const noexcept { return const_iterator(modules_.data() + modules_.size()); }

  /// Copies the source's parameters and buffers into every replica, after the work on `streams`.
  /// A tensor that has moved is followed; one that changed its dtype, shape or device is an error.
  void sync(const Streams& streams = {}) { set().sync(streams); }
  /// Until the result has been waited for, leave the source's values alone and read no replica's.
  [[nodiscard]] Work start_sync(const Streams& streams = {}) { return set().start_sync(streams); }

  /// Replaces the source's gradients with the reduction of the replicas', which stay as they are.
  void reduce_gradients(Reduction reduction = Reduction::sum, const Streams& streams = {}) {
    set().reduce_gradients(reduction, streams);
  }

  /// Replicator::reprobe, for the gradients' routes too.
  void reprobe() { replicator().reprobe(); }

  /// Rank i is replica i. A source on a GPU outside the list is one more rank, the last.
  Replicator& replicator() { return set().replicator(); }
  Report report() const { return set().replicator().report(); }
  /// The same as report(), unless the source lies on a GPU outside the list: gradients are then
  /// reduced by a subgroup of the replicas alone.
  Report gradient_report() const { return set().gradient_report(); }

 private:
  detail::AnyReplicas& set() const { return detail::unless_moved(set_, "dp::Replicas"); }

  M& at(int rank) const {
    if (!set_) detail::throw_moved_from("dp::Replicas::operator[]");
    detail::check_rank("dp::Replicas::operator[]", "rank", rank, size(), "replicas");
    return *modules_[rank];
  }

  std::unique_ptr<detail::AnyReplicas> set_;
  std::vector<std::shared_ptr<M>> modules_;  // After set_, so that they go before their storage.
};

/// Builds a replica for each GPU with `factory(device)`, which returns a module or a smart pointer
/// to one, and rebinds its tensors, which may be empty until then. The first replica on the
/// source's GPU refers to the source's values; each other one gets one allocation for them. All get
/// zeroed gradients of their own. Runs after the work on the default streams.
///
/// `module` has a visit_tensors (see dp::Visitor), or comes from dp::described.
template <class Source, class Factory,
          class = std::enable_if_t<std::is_invocable_v<Factory&, Device>>>
[[nodiscard]] Replicas<detail::ModuleOf<Source>> replicate(Source&& module, DeviceList devices,
                                                           Factory factory, Options options = {}) {
  static_assert(detail::lasts<Source>, "the source module must outlive its replicas");
  using M = detail::ModuleOf<Source>;
  const char* const call = "dp::replicate";
  const Described<M> source = detail::as_described(module);
  auto set = detail::AnyReplicas::open(call, detail::visit_of(source, *source.module),
                                       std::move(devices), std::move(options));
  std::vector<std::shared_ptr<M>> modules;
  std::vector<detail::ModuleVisit> visits;
  for (const Device device : set->devices()) {
    modules.push_back(detail::build_module<M>(call, factory, device));
    visits.push_back(detail::visit_of(source, *modules.back()));
  }
  set->create(call, std::move(visits));
  return {std::move(set), std::move(modules)};
}

/// The same with copies of `module`. Throws, with the source untouched, if a copy shares the
/// objects that hold its tensors.
template <class Source>
[[nodiscard]] Replicas<detail::ModuleOf<Source>> replicate(Source&& module, DeviceList devices,
                                                           Options options = {}) {
  using M = detail::ModuleOf<Source>;
  static_assert(std::is_copy_constructible_v<M>,
                "this module cannot be copied: call dp::replicate(module, devices, factory)");
  const M* source = detail::as_described(module).module;
  return replicate(
      std::forward<Source>(module), std::move(devices), [source](Device) { return M(*source); },
      std::move(options));
}

/// Syncs modules that the caller has built, each on one GPU, in the storage that they have. They
/// must outlive the result, and have the source's tensors and ties. One may be the source itself.
/// Their gradients are not zeroed.
template <class Source>
[[nodiscard]] Replicas<detail::ModuleOf<Source>> adopt_replicas(
    Source&& module, const std::vector<detail::ModuleOf<Source>*>& replicas, Options options = {}) {
  static_assert(detail::lasts<Source>, "the source module must outlive its replicas");
  using M = detail::ModuleOf<Source>;
  const char* const call = "dp::adopt_replicas";
  if (replicas.empty()) throw InvalidArgument(call, "replicas", "is empty");
  const Described<M> source = detail::as_described(module);
  std::vector<std::shared_ptr<M>> modules;
  std::vector<detail::ModuleVisit> visits;
  DeviceList devices;
  for (M* replica : replicas) {
    const auto rank = static_cast<int>(modules.size());
    if (!replica) throw InvalidArgument(call, detail::tensor_argument(rank, ""), "is null");
    modules.emplace_back(std::shared_ptr<void>(), replica);  // Owns nothing.
    visits.push_back(detail::visit_of(source, *replica));
    devices.push_back(detail::AnyReplicas::device_of(call, rank, visits.back()));
  }
  auto set = detail::AnyReplicas::open(call, detail::visit_of(source, *source.module),
                                       std::move(devices), std::move(options));
  set->adopt(call, std::move(visits));
  return {std::move(set), std::move(modules)};
}

}  // namespace dp
