#pragma once

#include <array>

#include "diagnosis/test_pattern.hpp"
#include "dp/detail/values/collective_kind.hpp"
#include "dp/replicator.hpp"
#include "probe/probe.hpp"

namespace dp::detail::diagnosis {

inline constexpr std::array<CollectiveKind, 7> all_collectives{
    CollectiveKind::broadcast,     CollectiveKind::scatter, CollectiveKind::gather,
    CollectiveKind::all_gather,    CollectiveKind::reduce,  CollectiveKind::all_reduce,
    CollectiveKind::reduce_scatter};

/// A prepared, out-of-place operation that supplies its own tensors and checks its results. The
/// root is rank 0. Unless `filled`, it leaves the tensors as allocated, and cannot be checked.
class CheckedOperation : public TestTensors {
 public:
  /// Works on float32. `bytes` is rounded down to whole and equal parts, of at least one element.
  CheckedOperation(Replicator& r, CollectiveKind kind, std::uint64_t bytes, bool filled = true);
  /// A broadcast of tensors like these, or an all-reduce of those that have a floating dtype.
  CheckedOperation(Replicator& r, CollectiveKind kind, const TensorList& model, bool filled = true);

  void run() const { operation_.run(); }
  /// The size of the largest array on one rank, which is what nccl-tests calls the size.
  std::uint64_t bytes() const { return bytes_; }
  /// The route that the next run would take, and then its steps.
  std::string plan() const { return operation_.plan(); }

 private:
  TensorView add(Side side, int rank, const TensorView& like, int content, std::uint64_t key,
                 int slices = 1);
  void prepare(Replicator& r, CollectiveKind kind, const TensorList& model);

  DeviceList devices_;
  std::uint64_t bytes_ = 0;
  Operation operation_;
};

/// Lets the probe run checked operations. Defined in trials.cpp.
extern const ProbeHooks operation_trials;

}  // namespace dp::detail::diagnosis
