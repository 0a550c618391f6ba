#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "dp/detail/modules/gradient_reducer.hpp"
#include "dp/detail/modules/replica_values.hpp"
#include "dp/detail/values/host_memory.hpp"

namespace dp {
namespace detail {

/// What a Replica holds. Making it allocates all that a step needs, and involves no other rank.
struct ReplicaState {
  ReplicaState(const char* call, ModuleVisit module, Communicator communicator,
               const ReplicaOptions& given)
      : options(given),
        stream(call, std::move(communicator)),
        values(call, std::move(module), stream, options),
        reducer(stream, values.layout(), options),
        sums(stream.allocate(
            stream.device(),
            sizeof(std::uint64_t) * std::max<std::uint64_t>(square_sums, values.lines().size()))),
        host_sums(stream.allocate(Device::host(), sums.bytes())) {}
  ReplicaState(const ReplicaState&) = delete;
  ReplicaState& operator=(const ReplicaState&) = delete;
  ~ReplicaState() {
    if (!reducer.in_progress()) return;
    stream.communicator().abort("its dp::Replica was destroyed with gradients in flight");
  }

  /// Starts a call's work on dp's stream, with the values where they now are.
  void begin(const char* call, Stream caller) {
    reducer.refuse_in_progress(call);
    follow_values(call);
    stream.follow(call, caller);
  }
  /// Holds the caller back until that work is done, as ReplicaOptions::wait says.
  void end(const char* call, Stream caller) const {
    options.wait ? stream.wait() : stream.lead(call, caller);
  }
  void follow_values(const char* call) {
    if (values.follow(call)) shards.reset();
  }

  const std::vector<Shard>& current_shards(const char* call) {
    follow_values(call);
    if (shards) return *shards;
    const ReplicaTensors& tensors = values.tensors();
    const BucketLayout& layout = values.layout();
    tensors.check_pairs(call);
    values.check_in_place(call);
    std::vector<Shard> made;
    for (std::size_t i = 0; i < tensors.trained(); ++i) {
      const BucketLayout::Parameter& parameter = layout.parameters[i];
      const auto [first, last] = options.shard
                                     ? layout.shard_of(parameter, stream.rank(), stream.ranks())
                                     : std::pair(std::uint64_t{0}, parameter.elements);
      // An empty shard lies nowhere, and gets the start of its bucket.
      std::uint64_t position = first == last ? 0 : parameter.first + first;
      if (options.shard) position %= layout.buckets[parameter.bucket].share(stream.ranks());
      const auto part = [&, count = last - first](void* data, std::uint64_t skipped, DType dtype) {
        return TensorView(static_cast<std::byte*>(data) + skipped * size_of(dtype), stream.device(),
                          dtype, {count});
      };
      made.push_back({tensors.value(i).name,
                      {part(tensors.value(i).tensor.data(), first, parameter.value_dtype),
                       values.storage_of(i)},
                      {part(reducer.reduced(parameter.bucket), position, parameter.dtype),
                       reducer.means().storage()},
                      static_cast<std::int64_t>(first)});
    }
    return shards.emplace(std::move(made));
  }

  /// Zeroes `sums`, runs a step that adds to them, and waits for the first `count`.
  template <class T>
  std::vector<T> sum(const char* call, protocol::LocalStep step, const std::vector<Row>& rows,
                     std::size_t count) const {
    stream.zero(call, sums);
    stream.launch(call, step, rows, {sums.data()});
    stream.copy(call, Device::host(), host_sums.data(), stream.device(), sums.data(),
                count * sizeof(T));
    stream.wait();
    const T* const first = static_cast<const T*>(host_sums.data());
    return {first, first + count};
  }

  ReplicaOptions options;
  ReplicaStream stream;
  ReplicaValues values;
  GradientReducer reducer;
  Tensor sums;
  Tensor host_sums;
  std::vector<std::size_t> by_address;  ///< The positions of all gradients that are present.
  std::optional<std::vector<Shard>> shards;
  bool accumulating = false;
};

}  // namespace detail

template <class Body>
decltype(auto) Replica::run(const char* call, Body body) const {
  detail::ReplicaState& state = detail::unless_moved(state_, call);
  state.stream.driver().process().throw_if_inherited(call);
  return detail::translate_bad_alloc(call, [&]() -> decltype(auto) { return body(call, state); });
}

}  // namespace dp
