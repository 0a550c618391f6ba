#include "optimizer_state.hpp"

#include <ATen/ops/empty_like.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <gsl/util>
#include <string>
#include <utility>
#include <vector>

namespace dp::detail::libtorch {
namespace {

constexpr std::size_t most_state_tensors = 3;

/// The tensors that hold a number for each element of the parameter. Some may be undefined.
std::vector<at::Tensor*> state_tensors(const char* call, const HookedReplica& hooked,
                                       Optimizer& optimizer, const HookedReplica::Value& value) {
  namespace optim = torch::optim;
  const auto found = optimizer.state().find(value.updated.unsafeGetTensorImpl());
  if (found == optimizer.state().end()) return {};
  optim::OptimizerParamState* const state = found->second.get();
  if (auto* own = dynamic_cast<optim::SGDParamState*>(state)) return {&own->momentum_buffer()};
  if (auto* own = dynamic_cast<optim::AdagradParamState*>(state)) return {&own->sum()};
  if (auto* own = dynamic_cast<optim::AdamParamState*>(state))
    return {&own->exp_avg(), &own->exp_avg_sq(), &own->max_exp_avg_sq()};
  if (auto* own = dynamic_cast<optim::AdamWParamState*>(state))
    return {&own->exp_avg(), &own->exp_avg_sq(), &own->max_exp_avg_sq()};
  if (auto* own = dynamic_cast<optim::RMSpropParamState*>(state))
    return {&own->square_avg(), &own->momentum_buffer(), &own->grad_avg()};
  if (!hooked.sharded()) return {};
  throw InvalidArgument(call, "optimizer",
                        "is none of SGD, Adam, AdamW, RMSprop and Adagrad, so dp cannot tell how "
                        "to join or cut its state");
}

}  // namespace

void save_state(HookedReplica& hooked, Optimizer& optimizer,
                torch::serialize::OutputArchive& archive, std::optional<int> root) {
  constexpr const char* call = "dp::TorchReplica::save";
  const Communicator& communicator = hooked.replica().communicator();
  if (root) check_rank(call, "root", *root, communicator.size());
  // The optimizer holds the whole tensors while it writes itself.
  std::vector<std::pair<at::Tensor*, at::Tensor>> replaced;
  const auto restore = gsl::finally([&] {
    for (auto& [place, shard] : replaced) *place = std::move(shard);
  });
  for (std::size_t kind = 0; hooked.sharded() && kind < most_state_tensors; ++kind) {
    std::vector<at::Tensor*> places;
    TensorList shards;
    for (const HookedReplica::Value* value : hooked.trained()) {
      const std::vector<at::Tensor*> all = state_tensors(call, hooked, optimizer, *value);
      places.push_back(kind < all.size() && all[kind]->defined() ? all[kind] : nullptr);
      // Where there is no state, anything of the shard's size stands in.
      shards.push_back(view_of(places.back() != nullptr ? *places.back() : value->updated));
    }
    if (places == std::vector<at::Tensor*>(places.size())) continue;
    const std::vector<Tensor> whole = hooked.replica().gather_state(shards, root, hooked.stream());
    for (std::size_t i = 0; i < whole.size(); ++i) {
      if (places[i] == nullptr) continue;
      replaced.emplace_back(places[i], *places[i]);
      *places[i] = tensor_over(whole[i], places[i]->scalar_type(), whole[i].storage());
    }
  }
  if (!root || root == communicator.rank()) optimizer.save(archive);
}

void load_state(const HookedReplica& hooked, Optimizer& optimizer,
                torch::serialize::InputArchive& archive) {
  constexpr const char* call = "dp::TorchReplica::load";
  const c10::AutoGradMode no_grad(false);
  const std::vector<torch::optim::OptimizerParamGroup> groups = optimizer.param_groups();
  auto before = std::exchange(optimizer.state(), {});
  try {
    optimizer.load(archive);
    for (const HookedReplica::Value* value : hooked.trained()) {
      for (at::Tensor* state : state_tensors(call, hooked, optimizer, *value)) {
        if (!state->defined()) continue;
        if (state->sizes() != value->tensor.sizes()) {
          throw InvalidArgument(call, "archive",
                                "has a state of shape " + to_string(state->sizes().vec()) +
                                    " for module." + value->name + ", whose shape is " +
                                    to_string(value->tensor.sizes().vec()));
        }
        at::Tensor part = *state;
        if (hooked.sharded()) {
          const at::Tensor ordered = TensorSpec(value->tensor).allocate(Device::host()).copy_(part);
          part = ordered.as_strided({value->updated.numel()}, {1}, value->first);
        }
        *state = at::empty_like(value->updated).copy_(part);
      }
    }
  } catch (...) {
    optimizer.state() = std::move(before);
    for (std::size_t i = 0; i < groups.size(); ++i)
      optimizer.param_groups()[i].set_options(groups[i].options().clone());
    throw;
  }
}

void broadcast_state(HookedReplica& hooked, Optimizer& optimizer, int root) {
  const Communicator& communicator = hooked.replica().communicator();
  const c10::Device device = torch_device(hooked.device());
  std::string bytes;
  if (communicator.rank() == root) {
    torch::serialize::OutputArchive archive;
    optimizer.save(archive);
    archive.save_to([&](const void* data, std::size_t count) {
      bytes.append(static_cast<const char*>(data), count);
      return count;
    });
  }
  bytes.resize(communicator.host_all_gather(bytes.size())[root]);
  const at::Tensor on_host =
      tensor_over({bytes.data(), Device::host(), {bytes.size()}}, at::kByte, {});
  const at::Tensor on_gpu = on_host.to(device);
  communicator.broadcast(view_of(on_gpu), root, hooked.stream());
  communicator.synchronize(hooked.stream());
  if (communicator.rank() == root) return;
  on_host.copy_(on_gpu);
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size(), device);
  load_state(hooked, optimizer, archive);
}

}  // namespace dp::detail::libtorch
