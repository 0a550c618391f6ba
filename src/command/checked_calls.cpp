#include "command/checked_calls.hpp"

#include "dp/detail/protocol/launch.hpp"

namespace dp::command {
namespace {

PreparedCall prepare_call(const Communicator& rank, CollectiveKind kind,
                          const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
  switch (kind) {
    case CollectiveKind::broadcast:
      return rank.prepare_broadcast(inputs, outputs, 0);
    case CollectiveKind::scatter:
      return rank.prepare_scatter(inputs, outputs, 0);
    case CollectiveKind::gather:
      return rank.prepare_gather(inputs, outputs, 0);
    case CollectiveKind::all_gather:
      return rank.prepare_all_gather(inputs, outputs);
    case CollectiveKind::reduce:
      return rank.prepare_reduce(inputs, outputs, 0);
    case CollectiveKind::all_reduce:
      return rank.prepare_all_reduce(inputs, outputs);
    default:
      return rank.prepare_reduce_scatter(inputs, outputs);
  }
}

}  // namespace

CheckedCalls::CheckedCalls(std::vector<Communicator> ranks, const Options& options,
                           CollectiveKind kind, std::uint64_t bytes, TensorList model,
                           std::uint64_t salt)
    : TestTensors(options, ranks[0].size(), salt), ranks_(std::move(ranks)) {
  const int shares = protocol::has_shares(kind) ? ranks_[0].size() : 1;
  const bool splits = protocol::has_input_shares(kind);
  const bool joins = protocol::has_output_shares(kind);
  const bool sums = is_reduction(kind);
  const bool from_root = is_from_root(kind);
  const bool to_root = is_to_root(kind);
  if (model.empty()) {
    const auto count = std::max<std::int64_t>(1, static_cast<std::int64_t>(bytes / 4 / shares));
    model.emplace_back(static_cast<void*>(nullptr), Device::host(), DType::float32, Shape{count});
  }

  for (const Communicator& each : ranks_) {
    const int rank = each.rank();
    std::vector<Tensor> inputs;
    std::vector<Tensor> outputs;
    for (std::size_t i = 0; i < model.size(); ++i) {
      if (sums && !is_summable(model[i].dtype())) continue;
      if (&each == &ranks_.front()) bytes_ += model[i].bytes() * shares;
      // Share r of a tensor has the same key wherever it lies.
      const std::uint64_t key = i * shares;
      const auto tensor = [&](Side side, int content, bool is_share, bool has_shares) {
        const int slices = has_shares ? shares : 1;
        return add(side, each.device(), model[i].dtype(),
                   {static_cast<std::int64_t>(model[i].elements() * slices)}, content,
                   key + (is_share ? rank : 0), slices);
      };
      if (rank == 0 || !from_root) {
        inputs.push_back(tensor(Side::input, sums ? rank : TestPattern::copied, joins, splits));
      }
      if (rank == 0 || !to_root) {
        outputs.push_back(
            tensor(Side::output, sums ? TestPattern::summed : TestPattern::copied, splits, joins));
      }
    }
    streams_.push_back(make_stream(*options.backend.driver(), each.device(), communicator_call));
    calls_.push_back(prepare_call(each, kind, inputs, outputs));
  }
  fill();
}

std::chrono::duration<double> CheckedCalls::run(int times) const try {
  const auto start = std::chrono::steady_clock::now();
  for (int time = 0; time < times; ++time) {
    for (std::size_t rank = 0; rank < calls_.size(); ++rank)
      calls_[rank].enqueue(streams_[rank].get());
  }
  const auto queued = std::chrono::steady_clock::now();
  for (const Communicator& rank : ranks_) rank.synchronize();
  return queued - start;
} catch (...) {
  // The tensors cannot be freed while any rank's stream is held.
  for (const Communicator& rank : ranks_) rank.abort();
  throw;
}

}  // namespace dp::command
