#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "dp/replica.hpp"
#include "dp/torch/module_pointer.hpp"

namespace torch::optim {
class Optimizer;
}

namespace dp {
namespace detail::libtorch {
class HookedReplica;
}

/// A dp::Replica of a torch::nn module. While it lives, each backward pass through the module
/// reduces the gradients, and members that Replica also has mean the same. All use the current
/// stream.
///
///   torch::optim::AdamW optimizer(replica.parameters());
///   optimizer.zero_grad();
///   loss_of(model, batch).backward();
///   replica.step(optimizer);
///
/// A parameter that no rank has used keeps an undefined gradient, as on one device.
class TorchReplica {
 public:
  /// For dp's own use.
  TorchReplica(const std::shared_ptr<torch::nn::Module>& module, const Communicator& communicator,
               const ReplicaOptions& options);
  TorchReplica(TorchReplica&&) noexcept = default;
  TorchReplica& operator=(TorchReplica&&) noexcept = default;
  ~TorchReplica() = default;

  const Communicator& communicator() const;

  /// What to give the optimizer in place of the module's parameters(): without sharding the same
  /// tensors, and with it this rank's shard of each that is trained.
  std::vector<at::Tensor> parameters() const;
  /// The same for some of the module's parameters, such as one group of an optimizer's.
  std::vector<at::Tensor> parameters(const std::vector<at::Tensor>& some) const;

  /// While it is set, backward passes add up their gradients and reduce nothing.
  void set_accumulating(bool accumulating);
  /// For a rank that leaves out a backward pass which the others make. clip_gradients() and step()
  /// call it themselves if the rank has no gradient, or none that is newer than its latest step.
  void reduce_gradients();
  double clip_gradients(double max_norm);
  /// The optimizer's step(), and then gather_parameters(). With sharding, the next backward pass
  /// starts from no gradients, as after zero_grad().
  void step(torch::optim::Optimizer& optimizer);
  void gather_parameters();

  void sync(int root = 0);
  void sync_buffers();
  void check_drift();

  /// Writes what an optimizer of the whole parameters would, which therefore loads on any number
  /// of ranks, and without dp. All ranks call it. With a `root`, the others write nothing. With
  /// sharding it takes SGD, Adam, AdamW, RMSprop and Adagrad.
  void save(torch::optim::Optimizer& optimizer, torch::serialize::OutputArchive& archive,
            std::optional<int> root = std::nullopt);
  /// Local. Gives the optimizer this rank's part of such an archive.
  void load(torch::optim::Optimizer& optimizer, torch::serialize::InputArchive& archive);

  /// As Replica::shrink, with the optimizers' state. Where it returns nothing, they are left with
  /// none. The tensors of parameters() stay the same objects.
  [[nodiscard]] std::optional<std::uint64_t> shrink(
      std::uint64_t steps, const std::vector<torch::optim::Optimizer*>& optimizers);

 private:
  detail::libtorch::HookedReplica& hooked() const;

  std::shared_ptr<detail::libtorch::HookedReplica> hooked_;
};

/// As dp::replicate does for a plain module. `module` is a holder, a shared_ptr, or a module that
/// outlives the result. Its gradients are cleared.
///
/// If another rank of this process has the same GPU, the calling thread runs its backward passes
/// itself from now on, since the two would wait for each other on autograd's one thread for it.
template <class Source, class C, class = std::enable_if_t<std::is_same_v<C, Communicator>>,
          class = detail::libtorch::ModuleIn<Source>, class = void>
[[nodiscard]] TorchReplica replicate(Source&& module, const C& communicator,
                                     const ReplicaOptions& options = {}) {
  return {detail::libtorch::pointer_to(module), communicator, options};
}

}  // namespace dp
