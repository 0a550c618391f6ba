// The calls that a Replica's owner makes in each step.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "dp/detail/modules/replica_state.hpp"

namespace dp {
namespace detail {
namespace {

/// A gradient that holds all of the view's bytes, or null.
const ModuleTensor* gradient_around(const ReplicaState& state, const TensorView& view) {
  const ReplicaTensors& tensors = state.values.tensors();
  const auto after = std::partition_point(
      state.by_address.begin(), state.by_address.end(),
      [&](std::size_t i) { return tensors.gradients().source()[i].tensor.data() <= view.data(); });
  if (after == state.by_address.begin()) return nullptr;
  const ModuleTensor& owner = tensors.gradients().source()[tensors.gradients().owner_of(after[-1])];
  return bounds_of(view).end <= bounds_of(owner.tensor).end ? &owner : nullptr;
}

}  // namespace
}  // namespace detail

using detail::ReplicaState;

void Replica::zero_gradients(Stream stream) {
  run("dp::Replica::zero_gradients",
      [&](const char* call, ReplicaState& state) { state.reducer.zero(call, stream); });
}

void Replica::set_accumulating(bool accumulating) {
  run("dp::Replica::set_accumulating", [&](const char* call, ReplicaState& state) {
    state.reducer.restart(call);
    state.accumulating = accumulating;
  });
}

bool Replica::accumulating() const {
  return detail::unless_moved(state_, "dp::Replica").accumulating;
}

void Replica::ready(const TensorView& gradient, Stream stream) {
  run("dp::Replica::ready", [&](const char* call, ReplicaState& state) {
    detail::check_form(gradient, {call, "gradient"});
    if (gradient.elements() == 0) return;
    const detail::ModuleTensor* owner = detail::gradient_around(state, gradient);
    if (owner == nullptr || detail::has_gaps(gradient)) {
      throw InvalidArgument(call, "gradient",
                            "is neither one of the module's gradients, as dp::replicate has "
                            "rebound them, nor a part of one without gaps");
    }
    if (state.accumulating || state.reducer.ready(call, gradient.data(), gradient.bytes(), stream))
      return;
    throw InvalidArgument(call, detail::tensor_argument(detail::source_module, owner->name),
                          "was ready already, and may be in flight. A tied gradient is ready once, "
                          "after its last use. Between backward passes call reduce_gradients(), or "
                          "use set_accumulating()");
  });
}

void Replica::ready(const void* gradient, Stream stream) {
  run("dp::Replica::ready", [&](const char* call, ReplicaState& state) {
    const detail::ModuleTensors& all = state.values.tensors().gradients().source();
    const TensorView* found = nullptr;
    for (auto next =
             std::partition_point(state.by_address.begin(), state.by_address.end(),
                                  [&](std::size_t i) { return all[i].tensor.data() < gradient; });
         next != state.by_address.end() && all[*next].tensor.data() == gradient; ++next) {
      if (found != nullptr && found->bytes() != all[*next].tensor.bytes())
        throw InvalidArgument(call, "gradient", "starts gradients of several sizes. Pass a view");
      found = &all[*next].tensor;
    }
    if (found == nullptr) {
      throw InvalidArgument(call, "gradient",
                            "starts none of the module's gradients, as dp::replicate has rebound "
                            "them. For a part of one, pass a view");
    }
    ready(*found, stream);
  });
}

void Replica::reduce_gradients(Stream stream) {
  run("dp::Replica::reduce_gradients", [&](const char* call, ReplicaState& state) {
    if (state.accumulating) return;
    state.values.check_gradients(call);
    state.reducer.finish(call, stream);
    state.end(call, stream);
  });
}

double Replica::clip_gradients(double max_norm, Stream stream) {
  return run("dp::Replica::clip_gradients", [&](const char* call, ReplicaState& state) {
    using detail::protocol::LocalStep;
    if (!(max_norm >= 0)) throw InvalidArgument(call, "max_norm", "must be at least 0");
    state.reducer.refuse_in_progress(call);
    state.stream.follow(call, stream);
    const auto total = [](const std::vector<double>& parts) {
      return std::accumulate(parts.begin(), parts.end(), 0.0);
    };
    const double own = total(state.sum<double>(call, LocalStep::squares, state.reducer.own_shares(),
                                               detail::square_sums));
    const double norm = std::sqrt(total(state.stream.all_gather(call, std::vector{own})));
    if (std::isfinite(norm) && norm > max_norm) {
      state.stream.launch(call, LocalStep::multiply, state.reducer.all_reduced(),
                          {nullptr, detail::recast<std::uint64_t>(max_norm / norm)});
      state.stream.lead(call, stream);
    }
    return norm;
  });
}

const std::vector<Shard>& Replica::shards() {
  return run(
      "dp::Replica::shards", [](const char* call, ReplicaState& state) -> const auto& {
        return state.current_shards(call);
      });
}

void Replica::gather_parameters(Stream stream) {
  run("dp::Replica::gather_parameters", [&](const char* call, ReplicaState& state) {
    state.reducer.count_update();
    if (!state.options.shard) return;
    state.begin(call, stream);
    state.values.check_in_place(call);
    // Ranks update different shards, so a thread may still be loading a kernel that only it needs.
    if (state.stream.has_threads()) state.stream.barrier(call);
    state.values.queue_gather(call);
    state.end(call, stream);
  });
}

}  // namespace dp
