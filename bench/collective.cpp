#include "collective.hpp"

#include <algorithm>

namespace dp::bench {

Collective::Collective(const DeviceList& devices, CollectiveKind which, std::uint64_t bytes,
                       bool in_place)
    : kind(which) {
  const auto make = [&](bool share) {
    return arena.flat_on_each(devices, share ? bytes / devices.size() : bytes, DType::float32);
  };
  inputs = make(kind == CollectiveKind::all_gather);
  outputs = in_place || kind == CollectiveKind::broadcast
                ? inputs
                : make(kind == CollectiveKind::reduce_scatter);
  expectation = is_reduction(kind) ? Expectation::sum(singly(inputs), singly(outputs))
                                   : Expectation::broadcast(singly(outputs));
  if (kind == CollectiveKind::all_gather) expectation.inputs = in_parts(inputs);
  if (kind == CollectiveKind::reduce_scatter) expectation.outputs = in_parts(outputs);
}

PreparedCall Collective::prepare(const Communicator& rank) const {
  const TensorView& input = inputs[rank.rank()];
  const TensorView& output = outputs[rank.rank()];
  switch (kind) {
    case CollectiveKind::broadcast:
      return rank.prepare_broadcast(output, 0);
    case CollectiveKind::all_gather:
      return rank.prepare_all_gather(input, output);
    case CollectiveKind::all_reduce:
      return rank.prepare_all_reduce(input, output);
    default:
      return rank.prepare_reduce_scatter(input, output);
  }
}

Operation Collective::prepare(Replicator& replicator) const {
  switch (kind) {
    case CollectiveKind::broadcast:
      return replicator.prepare_broadcast(outputs[0], outputs);
    case CollectiveKind::all_gather:
      return replicator.prepare_all_gather(inputs, outputs);
    case CollectiveKind::all_reduce:
      return replicator.prepare_all_reduce(inputs, outputs);
    default:
      return replicator.prepare_reduce_scatter(inputs, outputs);
  }
}

std::vector<detail::NcclOperation> Collective::nccl_group(const Streams& streams) const {
  const detail::NcclCall call{kind, 0, std::min(inputs[0].elements(), outputs[0].elements()),
                              DType::float32, Reduction::sum};
  std::vector<detail::NcclOperation> group;
  for (int rank = 0; rank < static_cast<int>(streams.size()); ++rank) {
    group.push_back({rank, streams[rank], call, inputs[rank].data(), outputs[rank].data()});
  }
  return group;
}

}  // namespace dp::bench
