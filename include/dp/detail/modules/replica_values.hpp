#pragma once

#include <algorithm>
#include <cstring>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "dp/detail/modules/binding.hpp"
#include "dp/detail/modules/replica_stream.hpp"
#include "dp/detail/modules/replica_tensors.hpp"

namespace dp::detail {

/// Where two descriptions first differ: each one's line, which is "nothing more" past its end.
inline std::pair<std::string, std::string> first_difference(const std::vector<std::string>& a,
                                                            const std::vector<std::string>& b) {
  const auto [in_a, in_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end());
  return {in_a == a.end() ? "nothing more" : *in_a, in_b == b.end() ? "nothing more" : *in_b};
}

/// The parameters and buffers of one rank's module, and the transfers that keep them like the other
/// ranks'. With sharding it owns the memory of the trained parameters.
class ReplicaValues {
 public:
  /// The stream outlives it. It allocates, and queues nothing.
  ReplicaValues(const char* call, ModuleVisit module, const ReplicaStream& stream,
                const ReplicaOptions& options)
      : module_(std::move(module)),
        stream_(stream),
        sharded_(options.shard),
        tensors_(call, module_, stream.device()),
        lines_(tensors_.lines()),
        layout_(tensors_.parameters(), options, stream.ranks()),
        flat_(stream.allocate(stream.device(), layout_.value_bytes)) {
    if (sharded_) tensors_.check_pairs(call);
    plan();
  }

  const ReplicaTensors& tensors() const { return tensors_; }
  const std::vector<std::string>& lines() const { return lines_; }
  const BucketLayout& layout() const { return layout_; }

  /// What keeps a trained parameter's values alive, if that is known.
  const std::shared_ptr<void>& storage_of(std::size_t trained) const {
    return (sharded_ ? flat_ : tensors_.value(trained).tensor).storage();
  }

  /// Plans for the Communicator as it now is.
  void plan() {
    buffers_.reset();
    if (!sharded_) return;
    std::vector<Row> rows;
    for (const GradientBucket& bucket : layout_.buckets) {
      const std::uint64_t bytes = bucket.share(stream_.ranks()) * size_of(bucket.value_dtype);
      std::byte* const all = static_cast<std::byte*>(flat_.data()) + bucket.value_offset;
      rows.push_back({all + stream_.rank() * bytes, all, DType::uint8, bytes});
    }
    gather_ = stream_.plan(CollectiveKind::all_gather, std::move(rows));
  }

  /// Lists the tensors again if a value has moved, and says whether one had.
  bool follow(const char* call) {
    if (matches(module_, Role::value, tensors_.values().source())) return false;
    ReplicaTensors next(call, module_, stream_.device());
    if (const std::vector<std::string> lines = next.lines(); lines != lines_) {
      const auto [is, was] = first_difference(lines, lines_);
      throw InvalidArgument(call, "module",
                            "has " + is + " where it had " + was + ". Replicate it again");
    }
    tensors_ = std::move(next);
    buffers_.reset();
    return true;
  }

  /// Throws unless the module still has the gradients that bind_gradients() gave it.
  void check_gradients(const char* call) const {
    if (matches(module_, Role::gradient, bound_gradients_)) return;
    const ModuleTensors now = list_tensors(module_, Role::gradient);
    const auto moved =
        std::mismatch(now.begin(), now.end(), bound_gradients_.begin(), bound_gradients_.end(),
                      [](const auto& a, const auto& b) { return same_tensor(a.tensor, b.tensor); })
            .first;
    throw InvalidArgument(
        call, tensor_argument(source_module, moved == now.end() ? "" : moved->name),
        "is not as dp::replicate bound it. Write gradients in place, or replicate again");
  }

  /// With sharding, throws unless the module's parameters are the ones that the shards are of.
  void check_in_place(const char* call) const {
    for (std::size_t i = 0; sharded_ && i < tensors_.trained(); ++i) {
      if (tensors_.value(i).tensor.data() == place_of(i)) continue;
      throw InvalidArgument(call, tensor_argument(source_module, tensors_.value(i).name),
                            "has moved out of its bucket. Call sync(), which takes it back");
    }
  }

  /// Checks the broadcast of all values. With sharding, its targets are their places in buckets.
  PreparedCall prepare_sync(const char* call, int root) const {
    const Ties& values = tensors_.values();
    try {
      return stream_.communicator().prepare_broadcast(values.owner_views(), targets(), root);
    } catch (const InvalidArgument& error) {
      const int row = error.path().first;
      throw InvalidArgument(
          call,
          row < 0 ? error.argument() : tensor_argument(source_module, values.owner_names().at(row)),
          error.problem());
    }
  }

  /// These two rebind the module, and put it back as it was if it does not follow. The first comes
  /// after the broadcast of prepare_sync() has ended.
  void bind_values(const char* call) {
    if (sharded_) bind(call, Role::value, tensors_.values(), targets());
    follow(call);
  }
  void bind_gradients(const char* call, const Tensor& gradients) {
    std::vector<Tensor> owners;
    for (std::size_t i = 0; i < tensors_.trained(); ++i) {
      const BucketLayout::Parameter& parameter = layout_.parameters[i];
      std::byte* const data = static_cast<std::byte*>(gradients.data()) +
                              layout_.buckets[parameter.bucket].offset +
                              parameter.first * size_of(parameter.dtype);
      owners.emplace_back(relocated(tensors_.gradient(i).tensor, data, stream_.device()),
                          gradients.storage());
    }
    bind(call, Role::gradient, tensors_.gradients(), owners);
    tensors_ = ReplicaTensors(call, module_, stream_.device());
    bound_gradients_ = tensors_.gradients().source();
  }

  void queue_gather(const char* call) const { stream_.enqueue(call, gather_); }

  void queue_sync_of_buffers() {
    if (!buffers_) {
      const Ties& values = tensors_.values();
      std::set<std::size_t> owners;
      for (std::size_t i = 0; i < values.source().size(); ++i) {
        if (tensors_.is_buffer(i) && values.source()[i].present())
          owners.insert(values.owner_of(i));
      }
      TensorList views;
      for (const std::size_t i : owners) views.push_back(values.source()[i].tensor);
      buffers_ = stream_.communicator().prepare_broadcast(views, 0);
    }
    stream_.enqueue(*buffers_);
  }

 private:
  /// With sharding.
  std::byte* place_of(std::size_t trained) const {
    const BucketLayout::Parameter& parameter = layout_.parameters[trained];
    return static_cast<std::byte*>(flat_.data()) + layout_.buckets[parameter.bucket].value_offset +
           parameter.first * size_of(parameter.value_dtype);
  }

  /// Where each owner among the values belongs.
  std::vector<Tensor> targets() const {
    const Ties& values = tensors_.values();
    std::vector<Tensor> all;
    for (const std::size_t i : values.owners()) all.push_back(values.source()[i].tensor);
    for (std::size_t i = 0; sharded_ && i < tensors_.trained(); ++i) {
      Tensor& target = all[values.owner_number(tensors_.value_number(i))];
      target = {relocated(target, place_of(i), stream_.device()), flat_.storage()};
    }
    return all;
  }

  void bind(const char* call, Role role, const Ties& ties,
            const std::vector<Tensor>& owners) const {
    Bindings bindings = ties.bindings(owners);
    Bindings before = bindings_to(ties.source());
    for (std::size_t i = 0; i < bindings.size(); ++i) {
      const std::optional<Tensor>& wanted = bindings[i];
      if (wanted && wanted->data() == ties.source()[i].tensor.data())
        bindings[i] = before[i] = std::nullopt;
    }
    try {
      rebind(module_, role, bindings);
      check_bound(call, source_module, list_tensors(module_, role), bindings);
    } catch (...) {
      rebind(module_, role, before);
      throw;
    }
  }

  ModuleVisit module_;
  const ReplicaStream& stream_;
  bool sharded_;
  ReplicaTensors tensors_;
  std::vector<std::string> lines_;
  BucketLayout layout_;
  Tensor flat_;
  ModuleTensors bound_gradients_;
  LaunchPlan gather_;
  std::optional<PreparedCall> buffers_;
};

}  // namespace dp::detail
