#include "dp/torch/replica.hpp"

#include <algorithm>
#include <map>
#include <string>

#include "dp/detail/driver/fork.hpp"
#include "dp/detail/values/moved_from.hpp"
#include "optimizer_state.hpp"

namespace dp {

using detail::libtorch::HookedReplica;

TorchReplica::TorchReplica(const std::shared_ptr<torch::nn::Module>& module,
                           const Communicator& communicator, const ReplicaOptions& options)
    : hooked_(detail::make_leaked_in_child<HookedReplica>(module, communicator, options)) {
  hooked_->attach();
}

HookedReplica& TorchReplica::hooked() const {
  return detail::unless_moved(hooked_, "dp::TorchReplica");
}

const Communicator& TorchReplica::communicator() const { return hooked().replica().communicator(); }

std::vector<at::Tensor> TorchReplica::parameters() const {
  std::vector<at::Tensor> all;
  for (const HookedReplica::Value& value : hooked().values()) {
    if (!value.buffer) all.push_back(value.trained ? value.updated : value.tensor);
  }
  return all;
}

std::vector<at::Tensor> TorchReplica::parameters(const std::vector<at::Tensor>& some) const {
  std::map<const c10::TensorImpl*, const HookedReplica::Value*> known;
  for (const HookedReplica::Value& value : hooked().values())
    known.emplace(value.tensor.unsafeGetTensorImpl(), &value);
  std::vector<at::Tensor> chosen;
  for (const at::Tensor& parameter : some) {
    const auto found = known.find(parameter.unsafeGetTensorImpl());
    if (found == known.end()) {
      detail::ArgumentName{"dp::TorchReplica::parameters", "some"}[chosen.size()].refuse(
          "is none of the module's parameters");
    }
    chosen.push_back(found->second->trained ? found->second->updated : parameter);
  }
  return chosen;
}

void TorchReplica::set_accumulating(bool accumulating) {
  hooked().replica().set_accumulating(accumulating);
}

void TorchReplica::reduce_gradients() { hooked().reduce("dp::TorchReplica::reduce_gradients"); }

double TorchReplica::clip_gradients(double max_norm) {
  hooked().catch_up("dp::TorchReplica::clip_gradients", nullptr);
  return hooked().replica().clip_gradients(max_norm, hooked().stream());
}

void TorchReplica::step(torch::optim::Optimizer& optimizer) {
  constexpr const char* call = "dp::TorchReplica::step";
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (!hooked().sharded() || !HookedReplica::is_trained(parameter)) continue;
      throw InvalidArgument(call, "optimizer",
                            "has the module's own parameters, whose gradients are not reduced with "
                            "sharding. Give it the replica's parameters()");
    }
  }
  hooked().catch_up(call, &optimizer);
  optimizer.step();
  hooked().note_step(&optimizer);
  gather_parameters();
}

void TorchReplica::gather_parameters() {
  hooked().replica().gather_parameters(hooked().stream());
  if (!hooked().sharded()) return;
  // As on one device, a backward pass that saved the old values must fail.
  for (const HookedReplica::Value* value : hooked().trained())
    torch::autograd::impl::bump_version(value->tensor);
}

void TorchReplica::sync(int root) {
  hooked().check_module("dp::TorchReplica::sync");
  hooked().replica().sync(root, hooked().stream());
}

void TorchReplica::sync_buffers() {
  hooked().check_module("dp::TorchReplica::sync_buffers");
  hooked().replica().sync_buffers(hooked().stream());
}

void TorchReplica::check_drift() {
  hooked().check_module("dp::TorchReplica::check_drift");
  hooked().replica().check_drift(hooked().stream());
}

void TorchReplica::save(torch::optim::Optimizer& optimizer,
                        torch::serialize::OutputArchive& archive, std::optional<int> root) {
  detail::libtorch::save_state(hooked(), optimizer, archive, root);
}

void TorchReplica::load(torch::optim::Optimizer& optimizer,
                        torch::serialize::InputArchive& archive) {
  detail::libtorch::load_state(hooked(), optimizer, archive);
}

std::optional<std::uint64_t> TorchReplica::shrink(
    std::uint64_t steps, const std::vector<torch::optim::Optimizer*>& optimizers) {
  if (std::count(optimizers.begin(), optimizers.end(), nullptr) != 0)
    throw InvalidArgument("dp::TorchReplica::shrink", "optimizers", "has a null pointer");
  const std::optional<std::uint64_t> most = hooked().replica().shrink(steps, {}, hooked().stream());
  hooked().restart();
  const std::vector<std::uint64_t> all = communicator().host_all_gather(steps);
  const auto source = static_cast<int>(std::max_element(all.begin(), all.end()) - all.begin());
  for (torch::optim::Optimizer* optimizer : optimizers) {
    most ? detail::libtorch::broadcast_state(hooked(), *optimizer, source)
         : optimizer->state().clear();
  }
  return most;
}

}  // namespace dp
