#include "diagnosis/checked_operation.hpp"

#include <random>

namespace dp::detail::diagnosis {

CheckedOperation::CheckedOperation(Replicator& r, CollectiveKind kind, std::uint64_t bytes,
                                   bool filled)
    : TestTensors(r.options(), r.size(), std::random_device()()), devices_(r.devices()) {
  const bool same_shapes = kind == CollectiveKind::broadcast || kind == CollectiveKind::all_reduce;
  const int slices = same_shapes || kind == CollectiveKind::reduce ? 1 : r.size();
  const auto count = std::max<std::int64_t>(1, static_cast<std::int64_t>(bytes / 4 / slices));
  const TensorView share(static_cast<float*>(nullptr), Device::host(), {count});
  const TensorView whole(static_cast<float*>(nullptr), Device::host(), {count * slices});
  constexpr int copied = TestPattern::copied;
  constexpr int summed = TestPattern::summed;
  const auto on_root = [&](Side side, int content) {
    return add(side, 0, whole, content, 0, slices);
  };
  const auto shares = [&](Side side, int content) {
    TensorList list;
    for (int rank = 0; rank < r.size(); ++rank)
      list.push_back(add(side, rank, share, content, rank));
    return list;
  };
  // One whole array on each rank: its term of a reduction, or else its copy of all the shares.
  const auto wholes = [&](Side side) {
    TensorList list;
    for (int rank = 0; rank < r.size(); ++rank) {
      list.push_back(add(side, rank, whole, is_reduction(kind) ? rank : copied, 0, slices));
    }
    return list;
  };
  if (same_shapes) {
    prepare(r, kind, {whole});
  } else if (kind == CollectiveKind::scatter) {
    operation_ = r.prepare_scatter(on_root(Side::input, copied), shares(Side::output, copied));
  } else if (kind == CollectiveKind::gather) {
    operation_ = r.prepare_gather(shares(Side::input, copied), on_root(Side::output, copied));
  } else if (kind == CollectiveKind::all_gather) {
    operation_ = r.prepare_all_gather(shares(Side::input, copied), wholes(Side::output));
  } else if (kind == CollectiveKind::reduce) {
    operation_ = r.prepare_reduce(wholes(Side::input), on_root(Side::output, summed));
  } else {
    operation_ = r.prepare_reduce_scatter(wholes(Side::input), shares(Side::output, summed));
  }
  bytes_ = whole.bytes();
  if (filled) fill();
}

CheckedOperation::CheckedOperation(Replicator& r, CollectiveKind kind, const TensorList& model,
                                   bool filled)
    : TestTensors(r.options(), r.size(), std::random_device()()), devices_(r.devices()) {
  prepare(r, kind, model);
  if (filled) fill();
}

void CheckedOperation::prepare(Replicator& r, CollectiveKind kind, const TensorList& model) {
  const bool sums = kind == CollectiveKind::all_reduce;
  const int result = sums ? TestPattern::summed : TestPattern::copied;
  TensorLists inputs(devices_.size());
  TensorLists outputs(devices_.size());
  for (std::size_t key = 0; key < model.size(); ++key) {
    if (sums && !is_summable(model[key].dtype())) continue;
    bytes_ += model[key].bytes();
    for (int rank = 0; rank < r.size(); ++rank) {
      if (sums || rank == 0) {
        inputs[rank].push_back(add(Side::input, rank, model[key], sums ? rank : result, key));
      }
      outputs[rank].push_back(add(Side::output, rank, model[key], result, key));
    }
  }
  operation_ =
      sums ? r.prepare_all_reduce(inputs, outputs) : r.prepare_broadcast(inputs[0], outputs);
}

TensorView CheckedOperation::add(Side side, int rank, const TensorView& like, int content,
                                 std::uint64_t key, int slices) {
  const Tensor tensor =
      TestTensors::add(side, devices_[rank], like.dtype(), like.shape(), content, key, slices);
  return static_cast<const TensorView&>(tensor);
}

}  // namespace dp::detail::diagnosis
