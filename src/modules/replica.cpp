// A Replica's life: how it is made, and how its ranks come to agree and go on agreeing.

#include "dp/replica.hpp"

#include <algorithm>
#include <string>

#include "dp/detail/driver/fork.hpp"
#include "dp/detail/modules/replica_state.hpp"

namespace dp {
namespace detail {
namespace {

std::vector<std::string> lines_of(const ReplicaOptions& options) {
  const auto flag = [](const std::string& name, bool set) {
    return "options." + name + (set ? " set" : " clear");
  };
  return {"options.bucket_bytes of " + std::to_string(options.bucket_bytes),
          flag("overlap", options.overlap), flag("shard", options.shard),
          flag("send_bfloat16", options.send_bfloat16), flag("wait", options.wait)};
}

/// Throws the same Mismatch on every rank unless all give rank 0's lines. The lines themselves
/// travel only if their hashes differ.
void agree(const char* call, const ReplicaStream& stream, const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) (text += line) += '\0';
  std::uint64_t hash = 0;
  for (const unsigned char letter : text) hash = hash64(hash, letter);
  const auto summaries = stream.all_gather(call, std::vector<std::uint64_t>{hash, text.size()});
  int rank = 0;
  std::uint64_t longest = 0;
  for (std::size_t each = stream.ranks(); each-- > 0;) {
    if (summaries[2 * each] != summaries[0]) rank = static_cast<int>(each);
    longest = std::max(longest, summaries[2 * each + 1]);
  }
  if (rank == 0) return;
  text.resize(longest);
  const std::string all = stream.all_gather(call, text);
  const auto lines_at = [&](std::size_t each) {
    std::vector<std::string> found;
    for (std::size_t at = 0; at < summaries[2 * each + 1]; at += found.back().size() + 1)
      found.emplace_back(all.c_str() + each * longest + at);
    return found;
  };
  const auto [other, first] = first_difference(lines_at(rank), lines_at(0));
  throw Mismatch(call, rank,
                 "has " + other + " where rank 0 has " + first +
                     ". All ranks must have the same options, and the same tensors in one order");
}

/// Runs a prepare_sync(), behind what dp's stream follows.
void sync_values(const char* call, ReplicaState& state, PreparedCall broadcast) {
  state.stream.enqueue(broadcast);
  state.stream.wait();
  // This and the rebinding may free the module's old memory.
  broadcast = {};
  state.shards.reset();
  detail::or_abort(state.stream.communicator(), [&] { state.values.bind_values(call); });
  state.stream.barrier(call);
}

}  // namespace
}  // namespace detail

using detail::ReplicaState;

Replica::Replica(detail::ModuleVisit module, Communicator communicator,
                 const ReplicaOptions& options, Stream stream) {
  constexpr const char* call = "dp::replicate";
  communicator.check();
  PreparedCall broadcast;
  detail::or_abort(communicator, [&] {
    detail::translate_bad_alloc(call, [&] {
      if (options.bucket_bytes == 0 || options.bucket_bytes > detail::most_bytes)
        throw InvalidArgument(call, "options.bucket_bytes", "must be from 1 to 2^56");
      state_ = detail::make_leaked_in_child<ReplicaState>(call, std::move(module), communicator,
                                                          options);
      broadcast = state_->values.prepare_sync(call, 0);
      state_->stream.follow(call, stream);
    });
  });
  run(call, [&](const char*, ReplicaState& state) {
    std::vector<std::string> lines = detail::lines_of(options);
    lines.insert(lines.end(), state.values.lines().begin(), state.values.lines().end());
    detail::agree(call, state.stream, lines);
    state.reducer.set_replica_id(
        state.stream.all_gather(call, std::vector{reinterpret_cast<std::uintptr_t>(&state)})[0]);
    // Rebinding may free the old gradients, which the caller's earlier work may use.
    state.reducer.zero(call, state.stream.get());
    state.stream.wait();
    detail::or_abort(state.stream.communicator(),
                     [&] { state.values.bind_gradients(call, state.reducer.gradients()); });
    state.stream.barrier(call);
    detail::sync_values(call, state, std::move(broadcast));

    const detail::ModuleTensors& gradients = state.values.tensors().gradients().source();
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i].present()) state.by_address.push_back(i);
    }
    std::sort(state.by_address.begin(), state.by_address.end(), [&](std::size_t a, std::size_t b) {
      return gradients[a].tensor.data() < gradients[b].tensor.data();
    });
  });
}

const Communicator& Replica::communicator() const {
  return detail::unless_moved(state_, "dp::Replica").stream.communicator();
}
const ReplicaOptions& Replica::options() const {
  return detail::unless_moved(state_, "dp::Replica").options;
}
Stream Replica::stream() const { return detail::unless_moved(state_, "dp::Replica").stream.get(); }

void Replica::sync(int root, Stream stream) {
  run("dp::Replica::sync", [&](const char* call, ReplicaState& state) {
    state.begin(call, stream);
    detail::sync_values(call, state, state.values.prepare_sync(call, root));
  });
}

void Replica::sync_buffers(Stream stream) {
  run("dp::Replica::sync_buffers", [&](const char* call, ReplicaState& state) {
    state.begin(call, stream);
    state.values.queue_sync_of_buffers();
    state.end(call, stream);
  });
}

void Replica::check_drift(Stream stream) {
  run("dp::Replica::check_drift", [&](const char* call, ReplicaState& state) {
    state.begin(call, stream);
    const detail::ReplicaTensors& tensors = state.values.tensors();
    const detail::ModuleTensors& values = tensors.values().source();
    std::vector<detail::Row> rows;
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (tensors.is_buffer(i) || !values[i].present()) continue;
      const Tensor& tensor =
          values[detail::has_gaps(values[i].tensor) ? tensors.values().owner_of(i) : i].tensor;
      rows.push_back({tensor.data(), static_cast<std::uint64_t*>(state.sums.data()) + i,
                      DType::uint8, tensor.bytes()});
    }
    const std::size_t count = std::max<std::size_t>(values.size(), 1);
    const std::vector<std::uint64_t> all = state.stream.all_gather(
        call, state.sum<std::uint64_t>(call, detail::protocol::LocalStep::checksum, rows, count));
    for (std::size_t i = 0; i < count; ++i) {
      std::vector<std::uint64_t> sums;
      for (std::size_t at = i; at < all.size(); at += count) sums.push_back(all[at]);
      if (std::equal(sums.begin() + 1, sums.end(), sums.begin())) continue;
      // The majority is taken to be right, and of equals the lowest rank.
      const auto usual = std::max_element(sums.begin(), sums.end(), [&](auto a, auto b) {
        return std::count(sums.begin(), sums.end(), a) < std::count(sums.begin(), sums.end(), b);
      });
      const auto odd = std::find_if(sums.begin(), sums.end(), [&](auto a) { return a != *usual; });
      const std::string right = std::to_string(usual - sums.begin());
      throw Mismatch(call, static_cast<int>(odd - sums.begin()),
                     "has other values in " + values[i].name + " than rank " + right +
                         ". Ranks must make the same updates, and sync(" + right +
                         ") makes them agree again");
    }
  });
}

std::optional<std::uint64_t> Replica::shrink(std::uint64_t steps, const TensorList& state,
                                             Stream stream) {
  return run("dp::Replica::shrink", [&](const char* call, ReplicaState& own) {
    const bool whole = own.options.wait && !own.options.shard;
    own.stream.replace(own.stream.communicator().shrink().communicator);
    detail::or_abort(own.stream.communicator(), [&] {
      own.stream.wait();
      own.values.plan();
      own.reducer.plan();
      own.begin(call, stream);
    });
    own.reducer.zero(call, own.stream.get());
    const auto all = own.stream.all_gather(call, std::vector{steps});
    const auto source = static_cast<int>(std::max_element(all.begin(), all.end()) - all.begin());
    if (whole) {
      own.stream.enqueue(detail::or_abort(own.stream.communicator(), [&] {
        return own.stream.communicator().prepare_broadcast(state, source);
      }));
    }
    detail::sync_values(call, own, own.values.prepare_sync(call, source));
    return whole ? std::optional(all[source]) : std::nullopt;
  });
}

}  // namespace dp
