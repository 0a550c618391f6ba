#include "hooked_replica.hpp"

#include <ATen/ops/ones.h>
#include <c10/core/AutogradState.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "dp/detail/modules/or_abort.hpp"
#include "snapshot.hpp"

namespace dp::detail::libtorch {
namespace {

constexpr const char* replicate_call = "dp::replicate";
constexpr const char* backward_call = "dp::TorchReplica, in backward";

ModuleTree tree_of(const std::shared_ptr<Module>& module, const Communicator& communicator) {
  return or_abort(communicator, [&] {
    if (!module) throw InvalidArgument(replicate_call, "module", "is null");
    return ModuleTree(module);
  });
}

}  // namespace

struct HookedReplica::AccumulationHook final : torch::autograd::PostAccumulateGradHook {
  AccumulationHook(std::weak_ptr<HookedReplica> own, Value& of)
      : owner(std::move(own)), value(of) {}

  void operator()(const at::Tensor& /*tensor*/) override {
    if (const std::shared_ptr<HookedReplica> self = owner.lock())
      or_abort(self->replica_.communicator(), [&] { self->accumulated(value); });
  }

  std::weak_ptr<HookedReplica> owner;
  Value& value;
};

HookedReplica::HookedReplica(const std::shared_ptr<Module>& module,
                             const Communicator& communicator, const ReplicaOptions& options)
    : tree_(tree_of(module, communicator)),
      device_(communicator.device()),
      values_(or_abort(communicator, [&] { return list_values(); })),
      replica_([this](Visitor& visitor) { visit(visitor); }, communicator, options, stream()) {
  for (Value& value : values_) {
    if (!value.trained) continue;
    value.gradient = tensor_over(value.slot, value.tensor.scalar_type(), value.slot.storage());
    trained_.push_back(&value);
  }
  or_abort(communicator, [this] { restart(); });
  using Place = std::array<int, 2>;
  const Place own{::getpid(), device_.ordinal()};
  const std::vector<Place> all = communicator.host_all_gather(own);
  if (std::count(all.begin(), all.end(), own) > 1)
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

std::vector<HookedReplica::Value> HookedReplica::list_values() {
  const Snapshot snapshot(tree_, device_, replicate_call);
  for (std::size_t i = 0; i < tree_.places().size(); ++i) {
    if (const std::optional<std::size_t> value = snapshot.value_at(i))
      places_.emplace_back(tree_.places()[i].slot, *value);
  }
  std::vector<Value> values;
  // A Replica reads no gradient before it rebinds it, so addresses that are merely apart will do.
  std::uintptr_t address = arena_alignment;
  for (const Snapshot::Value& each : snapshot.values()) {
    const at::Tensor& tensor = each.tensor;
    const ArgumentName name{replicate_call, each.name.c_str()};
    const bool trained = tensor.requires_grad() && tensor.numel() != 0 && !each.buffer;
    values.push_back({tensor, each.name.substr(each.name.find('.') + 1), each.buffer, trained});
    if (!trained) continue;
    if (!tensor.is_leaf()) name.refuse("is computed from other tensors, so it gets no gradient");
    if (torch::autograd::impl::post_acc_grad_hooks(tensor))
      name.refuse("has a hook behind its gradient, as from a TorchReplica. Destroy that first");
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    values.back().slot = {dense_like(view_of(tensor), device_, reinterpret_cast<void*>(address)),
                          nullptr};
    address += round_up(tensor.nbytes(), arena_alignment);
  }
  return values;
}

void HookedReplica::visit(Visitor& visitor) {
  for (Value& value : values_) {
    const Slot slot(value, view_of(value.tensor), [&value](const Tensor& to) {
      value.tensor.set_data(tensor_over(to, value.tensor.scalar_type(), to.storage()));
    });
    if (value.trained) {
      visitor.parameter(value.name, slot, value.slot);
    } else if (value.buffer) {
      visitor.buffer(value.name, slot);
    } else {
      visitor.parameter(value.name, slot);
    }
  }
}

void HookedReplica::attach() {
  const std::weak_ptr<HookedReplica> weak = weak_from_this();
  for (Value* value : trained_) {
    torch::autograd::impl::set_post_acc_grad_hooks(
        value->tensor, std::make_unique<AccumulationHook>(weak, *value));
    if (!sharded()) continue;
    // This one runs before autograd adds to the gradient.
    value->hook = value->tensor.register_hook([weak](const at::Tensor& /*gradient*/) {
      const std::shared_ptr<HookedReplica> self = weak.lock();
      if (self && self->pass_ != torch::autograd::get_current_graph_task_id())
        self->drop_cleared_gradients();
    });
  }
}

HookedReplica::~HookedReplica() {
  for (Value* value : trained_) {
    torch::autograd::impl::set_post_acc_grad_hooks(value->tensor, nullptr);
    if (value->hook) value->tensor.remove_hook(*value->hook);
  }
}

void HookedReplica::restart() {
  const c10::InferenceMode lasting_tensors(false);
  for (std::size_t i = 0; i < trained_.size(); ++i) {
    Value& value = *trained_[i];
    value.tensor.mutable_grad().reset();
    value.handed.reset();
    if (!sharded()) {
      value.updated = value.tensor;
      value.mean = value.gradient;
      continue;
    }
    const Shard& shard = replica_.shards()[i];
    const at::ScalarType dtype = value.tensor.scalar_type();
    const at::Tensor part = tensor_over(shard.values, dtype, shard.values.storage());
    if (value.updated.defined()) {
      value.updated.mutable_grad().reset();
      value.updated.set_data(part);
    } else {
      value.updated = part.requires_grad_();
    }
    value.mean = tensor_over(shard.gradients, dtype, shard.gradients.storage());
    value.first = shard.first;
  }
  sent_flags_.assign(trained_.size(), 1);
  flags_ = at::ones({2, static_cast<std::int64_t>(trained_.size())}, at::kByte)
               .to(torch_device(device_));
  combine_flags_ = replica_.communicator().prepare_all_reduce(view_of(flags_[0]),
                                                              view_of(flags_[1]), Reduction::max);
  in_pass_ = unreduced_ = false;
}

bool HookedReplica::is_trained(const at::Tensor& tensor) {
  return tensor.requires_grad() &&
         dynamic_cast<AccumulationHook*>(
             torch::autograd::impl::post_acc_grad_hooks(tensor).get()) != nullptr;
}

void HookedReplica::check_module(const char* call) const {
  const auto is_replaced = [&](const auto& place) {
    return !place.first->is_same(values_[place.second].tensor);
  };
  if (!tree_.current() || std::any_of(places_.begin(), places_.end(), is_replaced))
    throw InvalidArgument(call, "module", "has other tensors than it had. Replicate it again");
  for (const Value& value : values_) {
    if (value.trained || value.buffer || !value.tensor.requires_grad() || value.tensor.numel() == 0)
      continue;
    throw InvalidArgument(call, "module." + value.name,
                          "was frozen when the module was replicated. Replicate it again");
  }
}

/// An optimizer of shards clears their gradients, and knows nothing of the module's own.
void HookedReplica::drop_cleared_gradients() {
  for (Value* value : trained_) {
    if (!value->handed) continue;
    if (value->updated.grad().is_same(value->mean) && value->mean._version() == *value->handed)
      continue;
    value->tensor.mutable_grad().reset();
    value->handed.reset();
  }
}

void HookedReplica::hand_over(Value& value) const {
  value.updated.mutable_grad() = value.mean;
  if (sharded()) value.handed = value.mean._version();
}

/// Autograd adds to a gradient in place, but after zero_grad() it makes a new one.
void HookedReplica::move_into_bucket(Value& value) {
  at::Tensor& gradient = value.tensor.mutable_grad();
  if (gradient.is_same(value.gradient)) return;
  check_dense(gradient, {backward_call, ("module." + value.name + ".grad").c_str()});
  const c10::AutoGradMode no_grad(false);
  value.gradient.copy_(gradient);
  gradient = value.gradient;
}

void HookedReplica::forget_unfinished_pass(const char* call) {
  if (!std::exchange(in_pass_, false)) return;
  try {
    replica_.set_accumulating(replica_.accumulating());
  } catch (const InvalidArgument& error) {
    if (error.argument() != "this rank") throw;
    throw InvalidArgument(call, "an earlier backward pass",
                          "has gradients in flight, because it has failed or has another inside "
                          "it. To go on after such passes, clear options.overlap");
  }
}

void HookedReplica::begin_pass() {
  const int pass = torch::autograd::get_current_graph_task_id();
  if (std::exchange(pass_, pass) == pass) return;
  forget_unfinished_pass(backward_call);
  drop_cleared_gradients();
  in_pass_ = true;
  torch::autograd::Engine::get_default_engine().queue_callback([weak = weak_from_this()] {
    const std::shared_ptr<HookedReplica> self = weak.lock();
    if (self && std::exchange(self->in_pass_, false)) self->reduce(backward_call);
  });
}

void HookedReplica::accumulated(Value& value) {
  begin_pass();
  unreduced_ = true;
  // A function may give no gradient for an input.
  if (!value.tensor.grad().defined()) return;
  move_into_bucket(value);
  hand_over(value);
  replica_.ready(value.slot, stream());
}

void HookedReplica::reduce(const char* call) {
  if (replica_.accumulating()) return;
  or_abort(replica_.communicator(), [&] {
    forget_unfinished_pass(call);
    check_module(call);
    drop_cleared_gradients();
    const c10::AutoGradMode no_grad(false);
    std::vector<std::uint8_t> used;
    for (Value* value : trained_) {
      used.push_back(value->tensor.grad().defined() ? 1 : 0);
      used.back() != 0 ? move_into_bucket(*value) : void(value->gradient.zero_());
    }
    replica_.reduce_gradients(stream());
    used = used_anywhere(std::move(used));
    for (std::size_t i = 0; i < used.size(); ++i)
      used[i] != 0 ? hand_over(*trained_[i]) : trained_[i]->updated.mutable_grad().reset();
    unreduced_ = false;
    stepped_.clear();
  });
}

/// A rank that has used every parameter knows the answer, and need not wait for it.
std::vector<std::uint8_t> HookedReplica::used_anywhere(std::vector<std::uint8_t> used) {
  const auto wait = [this] { replica_.communicator().synchronize(replica_.stream()); };
  const at::Tensor on_host =
      tensor_over({used.data(), Device::host(), {used.size()}}, at::kByte, {});
  if (used != sent_flags_) {
    wait();
    flags_[0].copy_(on_host);
    sent_flags_ = used;
  }
  combine_flags_.enqueue(replica_.stream());
  const bool known = std::count(used.begin(), used.end(), 0) == 0;
  if (!known || replica_.options().wait) wait();
  if (!known) on_host.copy_(flags_[1]);
  return used;
}

void HookedReplica::catch_up(const char* call, const void* optimizer) {
  if (replica_.accumulating()) {
    throw InvalidArgument(call, "this replica",
                          "is accumulating. Call set_accumulating(false) before the last backward");
  }
  const auto has_gradient = [](const Value* value) { return value->updated.grad().defined(); };
  const bool used_up = optimizer != nullptr ? stepped_.count(optimizer) != 0 : !stepped_.empty();
  if (unreduced_ || used_up || std::none_of(trained_.begin(), trained_.end(), has_gradient)) {
    reduce(call);
  }
}

void HookedReplica::note_step(const void* optimizer) {
  stepped_.insert(optimizer);
  // Some ways of clearing a shard's gradient cannot be seen, so a step counts as one.
  for (Value* value : trained_) {
    if (value->handed) value->handed = -1;
  }
}

}  // namespace dp::detail::libtorch
