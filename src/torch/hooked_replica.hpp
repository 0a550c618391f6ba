#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "dp/replica.hpp"
#include "module_tree.hpp"
#include "tensors.hpp"

namespace dp::detail::libtorch {

/// Shows a torch::nn module to a dp::Replica as a plain one, and drives that from autograd's hooks.
class HookedReplica : public std::enable_shared_from_this<HookedReplica> {
 public:
  /// One of the module's distinct tensors.
  struct Value {
    at::Tensor tensor;
    std::string name;
    bool buffer;
    bool trained;

    // The rest is for those that are trained.
    Tensor slot = {};          ///< What the Replica rebinds as its gradient.
    at::Tensor gradient = {};  ///< The same memory.
    /// What the optimizer updates: the tensor itself, or a shard of it.
    at::Tensor updated = {};
    at::Tensor mean = {};  ///< The gradient of that.
    std::int64_t first = 0;
    /// With sharding: the version that `mean` had when it was last handed to the optimizer.
    std::optional<std::int64_t> handed = {};
    std::optional<unsigned> hook = {};
  };

  /// attach() must follow, once a shared_ptr owns it.
  HookedReplica(const std::shared_ptr<Module>& module, const Communicator& communicator,
                const ReplicaOptions& options);
  HookedReplica(const HookedReplica&) = delete;
  HookedReplica& operator=(const HookedReplica&) = delete;
  ~HookedReplica();
  void attach();

  Replica& replica() { return replica_; }
  Device device() const { return device_; }
  Stream stream() const { return static_cast<Stream>(current_stream(device_).native_handle()); }
  bool sharded() const { return replica_.options().shard; }
  const std::vector<Value>& values() const { return values_; }
  /// In the order of the Replica's shards.
  const std::vector<Value*>& trained() const { return trained_; }

  /// Whether it is one of the module's own tensors, and trained by a HookedReplica.
  static bool is_trained(const at::Tensor& tensor);

  /// Throws if the module has other tensors than it had, or trains more of them.
  void check_module(const char* call) const;
  void reduce(const char* call);
  /// Reduces if this rank has left out the backward pass in which the others did. It has if the
  /// latest mean is cleared, or used up by a step of this optimizer, or with null of any.
  void catch_up(const char* call, const void* optimizer);
  void note_step(const void* optimizer);
  /// Follows a new Communicator, and clears the gradients.
  void restart();

 private:
  struct AccumulationHook;

  std::vector<Value> list_values();
  void visit(Visitor& visitor);
  /// Autograd has added to the tensor's gradient.
  void accumulated(Value& value);
  /// Throws if its buckets have begun to leave, since the other ranks then have a part of it.
  void forget_unfinished_pass(const char* call);
  void begin_pass();
  void drop_cleared_gradients();
  void move_into_bucket(Value& value);
  void hand_over(Value& value) const;
  /// Takes a flag for each trained value, and gives whether any rank has set it.
  std::vector<std::uint8_t> used_anywhere(std::vector<std::uint8_t> used);

  ModuleTree tree_;
  Device device_;
  std::vector<std::pair<const at::Tensor*, std::size_t>> places_;  // With each one's value.
  std::vector<Value> values_;
  Replica replica_;
  std::vector<Value*> trained_;

  at::Tensor flags_;  // This rank's row, and then the result's.
  std::vector<std::uint8_t> sent_flags_;
  PreparedCall combine_flags_;

  int pass_ = -1;                  // Autograd's number for the latest backward pass.
  bool in_pass_ = false;           // Its end has yet to reduce.
  bool unreduced_ = false;         // Gradients have been added since the last reduction.
  std::set<const void*> stepped_;  // The optimizers that have stepped since then.
};

}  // namespace dp::detail::libtorch
