#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "dp/communicator.hpp"
#include "dp/detail/modules/module_factory.hpp"

namespace dp {
namespace detail {
struct ReplicaState;
}

/// How a Replica reduces its gradients. All ranks give the same.
struct ReplicaOptions {
  /// Gradients are reduced in buckets of about this size.
  std::uint64_t bucket_bytes = std::uint64_t{25} << 20;
  /// From the second step, a bucket is reduced as soon as its gradients are ready.
  bool overlap = true;
  /// Each rank gets the gradients of only a share of the parameters, and updates only that.
  bool shard = false;
  /// float32 gradients travel as bfloat16. They are added in float32, and rounded once more.
  bool send_bfloat16 = false;
  /// Calls wait for their transfers, so that an optimizer never runs behind one that has failed.
  /// Otherwise only the stream waits, and an error comes from a later call.
  bool wait = true;
};

/// The part of a parameter that this rank updates. It may be empty. Both tensors have one
/// dimension, and go through the parameter's elements in the order in which they lie in memory.
struct Shard {
  std::string name;
  Tensor values;
  Tensor gradients;    ///< After reduce_gradients(), their mean over the ranks.
  std::int64_t first;  ///< How many of the parameter's elements come before it.
};

/// One rank's module, kept in step with the other ranks' through a Communicator:
///
///   replica.zero_gradients(stream);
///   backward(stream);  // It may call replica.ready(gradient, stream) for each gradient.
///   replica.reduce_gradients(stream);
///   for (const dp::Shard& shard : replica.shards()) update(shard, stream);
///   replica.gather_parameters(stream);
///
/// The module must outlive it and stay at its address. It is for one thread at a time. Every call
/// runs after the work on its stream. Unless a member says that it is local, all ranks call it, in
/// the same order. If the Communicator fails, calls throw its error and leave no stream held.
class Replica {
 public:
  /// For dp's own use.
  Replica(detail::ModuleVisit module, Communicator communicator, const ReplicaOptions& options,
          Stream stream);
  Replica(Replica&&) noexcept = default;
  Replica& operator=(Replica&&) noexcept = default;
  /// If other ranks still wait for this one's gradients, it aborts the Communicator.
  ~Replica() = default;

  /// After shrink() it is the new one.
  const Communicator& communicator() const;
  const ReplicaOptions& options() const;
  /// The stream that dp's transfers run on.
  Stream stream() const;

  /// Local.
  void zero_gradients(Stream stream = nullptr);
  /// Local. While it is set, ready() and reduce_gradients() do nothing.
  void set_accumulating(bool accumulating);
  bool accumulating() const;
  /// Says that a gradient, or a part of one without gaps, is final behind the work on `stream`.
  /// Leave it alone until reduce_gradients(). Ranks may differ in what they call it for, and in
  /// what order, so make no other call on the Communicator until then.
  void ready(const TensorView& gradient, Stream stream = nullptr);
  /// The same for the gradient that starts at this address.
  void ready(const void* gradient, Stream stream = nullptr);
  /// Takes the mean over the ranks of all gradients, ready or not. Without sharding it replaces the
  /// module's. With it, they stay as they are, and the mean is in shards().
  void reduce_gradients(Stream stream = nullptr);
  /// Scales the reduced gradients so that their Euclidean norm is at most `max_norm`, and returns
  /// the norm that they had. If that is not finite, they stay as they are. It always waits.
  double clip_gradients(double max_norm, Stream stream = nullptr);

  /// Local. One for each parameter that has a gradient, in the order of the visit. Tied parameters
  /// have one together. Without sharding each is the whole parameter. The list lasts until shrink()
  /// or until a value moves.
  const std::vector<Shard>& shards();
  /// Ends a step, and gives every rank the shards that the others have updated. Without sharding it
  /// only counts the step, so that a rank which has left out a reduction is noticed.
  void gather_parameters(Stream stream = nullptr);

  /// A tensor of zeros for each shard, for an optimizer's state.
  std::vector<Tensor> make_state(DType dtype = DType::float32);
  /// Takes a tensor for each shard, and gives one on the host for each whole parameter, with its
  /// shape and order in memory. With a `root`, other ranks get none. It always waits.
  std::vector<Tensor> gather_state(const TensorList& state, std::optional<int> root = std::nullopt,
                                   Stream stream = nullptr);
  /// Local. Fills `state` from what gather_state() gave on any number of ranks. It always waits.
  void load_state(const TensorList& whole, const TensorList& state, Stream stream = nullptr);

  /// Gives all ranks the parameters and buffers of `root`, as after it has loaded a checkpoint.
  /// Values that have moved are followed. It always waits.
  void sync(int root = 0, Stream stream = nullptr);
  /// The same for rank 0's buffers alone, such as the statistics of a batch norm.
  void sync_buffers(Stream stream = nullptr);
  /// Throws Mismatch on all ranks, naming a parameter, unless they have the same bits in all of
  /// theirs. It reads each once, and sends only checksums. It always waits.
  void check_drift(Stream stream = nullptr);

  /// Goes on without the ranks that were lost; see Communicator::shrink. `steps` is how many
  /// updates this rank has made. All get the values and the `state` of the first that has made the
  /// most, and that number is returned. Gradients are zeroed.
  ///
  /// With sharding, or without ReplicaOptions::wait, no survivor is sure to have a whole step. Then
  /// it returns nothing, and the caller makes its state again and loads a checkpoint.
  [[nodiscard]] std::optional<std::uint64_t> shrink(std::uint64_t steps,
                                                    const TensorList& state = {},
                                                    Stream stream = nullptr);

 private:
  /// Runs `body(call, state)` as the member that `call` names.
  template <class Body>
  decltype(auto) run(const char* call, Body body) const;

  std::shared_ptr<detail::ReplicaState> state_;
};

/// Makes `module`, which lies on the rank's GPU, this rank's replica. Each rank calls it from a
/// thread or a process of its own. It throws Mismatch on all of them unless they have the same
/// tensors and options, and gives them rank 0's values.
///
/// Gradients are rebound to zeroed buckets, and with sharding so are their parameters. The memory
/// that they had is no longer used.
template <class Source, class C, class = std::enable_if_t<std::is_same_v<C, Communicator>>,
          class = detail::ModuleOf<Source>>
[[nodiscard]] Replica replicate(Source&& module, const C& communicator,
                                const ReplicaOptions& options = {}, Stream stream = nullptr) {
  static_assert(detail::lasts<Source>, "the module must outlive its Replica");
  const auto source = detail::as_described(module);
  return {detail::visit_of(source, *source.module), communicator, options, stream};
}

}  // namespace dp
