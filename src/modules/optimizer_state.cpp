// An optimizer's state, as a tensor for each of a Replica's shards.

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "dp/detail/api/copies.hpp"
#include "dp/detail/modules/replica_state.hpp"

namespace dp {
namespace detail {
namespace {

void check_one_each(const char* call, const char* argument, const TensorList& list,
                    const std::vector<Shard>& shards) {
  if (list.size() == shards.size()) return;
  throw InvalidArgument(call, argument,
                        "has " + std::to_string(list.size()) + " tensors, and there are " +
                            std::to_string(shards.size()) + " shards");
}

void check_state(const char* call, const TensorList& state, const std::vector<Shard>& shards,
                 Device device) {
  check_one_each(call, "state", state, shards);
  for (std::size_t i = 0; i < state.size(); ++i) {
    const ArgumentName name = ArgumentName{call, "state"}[i];
    check_form(state[i], name);
    const std::uint64_t elements = shards[i].values.elements();
    if (state[i].elements() == elements &&
        (elements == 0 || (state[i].device() == device && !has_gaps(state[i])))) {
      continue;
    }
    name.refuse("is " + form_text(state[i]) + " on " + to_string(state[i].device()) +
                ", and this rank's shard of " + shards[i].name + " is " + std::to_string(elements) +
                " elements without gaps on " + to_string(device));
  }
}

/// Pageable, since a whole model's state is too much to pin.
Tensor host_tensor_like(const TensorView& parameter, DType dtype) {
  const auto bytes =
      std::make_shared<std::vector<std::byte>>(parameter.elements() * size_of(dtype));
  return {{bytes->data(), Device::host(), dtype, parameter.shape(), parameter.strides()}, bytes};
}

/// Gathers one bucket at a time, so that the GPU never holds the whole state.
void gather_sharded(const char* call, ReplicaState& own, const TensorList& state,
                    const std::vector<Tensor>& whole) {
  const ReplicaStream& stream = own.stream;
  const BucketLayout& layout = own.values.layout();
  const std::vector<Shard>& shards = own.current_shards(call);
  std::vector<std::vector<std::size_t>> members(layout.buckets.size());
  std::uint64_t most = 0;
  for (std::size_t i = 0; i < state.size(); ++i) {
    const std::size_t bucket = layout.parameters[i].bucket;
    members[bucket].push_back(i);
    most = std::max(most, layout.buckets[bucket].share(stream.ranks()) * size_of(state[i].dtype()));
    const std::size_t first = members[bucket].front();
    if (state[i].dtype() == state[first].dtype()) continue;
    ArgumentName{call, "state"}[i].refuse("has another dtype than state[" + std::to_string(first) +
                                          "], though their parameters have the same");
  }
  Tensor scratch = detail::or_abort(stream.communicator(), [&] {
    return stream.allocate(stream.device(), most * stream.ranks());
  });
  auto* const all = static_cast<std::byte*>(scratch.data());
  stream.barrier(call);
  for (std::size_t bucket = 0; bucket < members.size(); ++bucket) {
    const DType dtype = state[members[bucket].front()].dtype();
    const std::uint64_t share = layout.buckets[bucket].share(stream.ranks());
    const auto place = [&](std::size_t i, std::uint64_t element) {
      return all + (layout.parameters[i].first + element) * size_of(dtype);
    };
    for (const std::size_t i : members[bucket]) {
      stream.copy(call, stream.device(), place(i, shards[i].first), stream.device(),
                  state[i].data(), state[i].bytes());
    }
    stream.enqueue(
        call, stream.plan(CollectiveKind::all_gather,
                          {{all + stream.rank() * share * size_of(dtype), all, dtype, share}}));
    stream.wait();
    for (const std::size_t i : members[bucket]) {
      if (whole.empty()) break;
      stream.copy(call, Device::host(), whole[i].data(), stream.device(), place(i, 0),
                  whole[i].bytes());
    }
    stream.wait();
  }
  scratch = {};
  stream.barrier(call);
}

}  // namespace
}  // namespace detail

using detail::ReplicaState;

std::vector<Tensor> Replica::make_state(DType dtype) {
  return run("dp::Replica::make_state", [&](const char* call, ReplicaState& own) {
    if (!detail::is_known(dtype)) throw InvalidArgument(call, "dtype", "is no dp::DType");
    own.reducer.refuse_in_progress(call);
    const Device device = own.stream.device();
    TensorList like;
    for (const Shard& shard : own.current_shards(call))
      like.emplace_back(static_cast<void*>(nullptr), device, dtype, shard.values.shape());
    std::vector<Tensor> state = detail::or_abort(own.stream.communicator(), [&] {
      return detail::allocate_arena(own.stream.backend(), device, like);
    });
    if (const std::uint64_t bytes = detail::arena_layout(like).bytes; bytes != 0)
      own.stream.zero(call, {state.front().storage().get(), device, DType::uint8, {bytes}});
    own.stream.wait();
    own.stream.barrier(call);
    return state;
  });
}

std::vector<Tensor> Replica::gather_state(const TensorList& state, std::optional<int> root,
                                          Stream stream) {
  return run("dp::Replica::gather_state", [&](const char* call, ReplicaState& own) {
    if (root) detail::check_rank(call, "root", *root, own.stream.ranks());
    own.begin(call, stream);
    detail::check_state(call, state, own.current_shards(call), own.stream.device());
    std::vector<Tensor> whole;
    for (std::size_t i = 0; i < state.size() && (!root || root == own.stream.rank()); ++i) {
      whole.push_back(
          detail::host_tensor_like(own.values.tensors().value(i).tensor, state[i].dtype()));
    }
    own.stream.wait();
    if (own.options.shard) {
      detail::gather_sharded(call, own, state, whole);
      return whole;
    }
    for (std::size_t i = 0; i < whole.size(); ++i) {
      own.stream.copy(call, Device::host(), whole[i].data(), own.stream.device(), state[i].data(),
                      whole[i].bytes());
    }
    own.stream.wait();
    return whole;
  });
}

void Replica::load_state(const TensorList& whole, const TensorList& state, Stream stream) {
  run("dp::Replica::load_state", [&](const char* call, ReplicaState& own) {
    own.begin(call, stream);
    const Device device = own.stream.device();
    const std::vector<Shard>& shards = own.current_shards(call);
    detail::check_state(call, state, shards, device);
    detail::check_one_each(call, "whole", whole, shards);
    for (std::size_t i = 0; i < whole.size(); ++i) {
      const detail::ArgumentName name = detail::ArgumentName{call, "whole"}[i];
      detail::check_form(whole[i], name);
      const TensorView& value = own.values.tensors().value(i).tensor;
      const TensorView wanted(whole[i].data(), device, state[i].dtype(), value.shape(),
                              value.strides());
      if (!detail::same_tensor(whole[i], wanted) || whole[i].data() == nullptr ||
          !(whole[i].device().is_host() || whole[i].device() == device)) {
        name.refuse("is " + detail::form_text(whole[i]) + " on " + to_string(whole[i].device()) +
                    ", and the state of " + shards[i].name + " is " + detail::form_text(wanted) +
                    " on the host or on " + to_string(device));
      }
    }
    own.stream.wait();
    for (std::size_t i = 0; i < whole.size(); ++i) {
      const auto* from = static_cast<const std::byte*>(whole[i].data());
      own.stream.copy(call, device, state[i].data(), whole[i].device(),
                      from + shards[i].first * size_of(state[i].dtype()), state[i].bytes());
    }
    own.stream.wait();
  });
}

}  // namespace dp
