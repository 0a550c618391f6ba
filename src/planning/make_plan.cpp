#include "dp/detail/planning/make_plan.hpp"

#include <algorithm>
#include <numeric>

#include "dp/detail/planning/algorithms/copy.hpp"
#include "dp/detail/planning/algorithms/nccl.hpp"
#include "dp/detail/planning/algorithms/packed_copy.hpp"
#include "dp/detail/planning/algorithms/reduce.hpp"

namespace dp::detail {
namespace {

void plan_copies(PlanBuilder& builder, const Router& router) {
  if (PackedCopyAlgorithm::suits(builder.collective(), router)) {
    if (const std::optional<TreePacker> packer = TreePacker::of(router))
      return PackedCopyAlgorithm(builder, *packer).plan();
  }
  CopyAlgorithm(builder, router).plan();
}

}  // namespace

Plan make_plan(const Collective& collective, Algorithm algorithm, const Router& router,
               PlanSettings settings) {
  // As Options::bucket_bytes promises. A rank with many senders can outgrow an algorithm's
  // estimate.
  const std::uint64_t most =
      8 * std::max(settings.limits.bucket, 4 * chunk_alignment) - settings.limits.reserved;
  if (algorithm == Algorithm::kernels) settings.checking = Checking::off;
  for (;;) {
    PlanBuilder builder(collective, settings);
    switch (algorithm) {
      case Algorithm::nccl:
      case Algorithm::nccl_gather:
        NcclAlgorithm(builder, algorithm == Algorithm::nccl_gather).plan();
        break;
      case Algorithm::kernels:
        builder.use_kernels(router);
        NcclAlgorithm(builder, false).plan();
        break;
      case Algorithm::copy:
        plan_copies(builder, router);
        break;
      case Algorithm::reduce:
        ReduceAlgorithm(builder, router).plan();
        break;
    }
    Plan plan = std::move(builder).finish();
    const std::uint64_t scratch = *std::max_element(plan.scratch.begin(), plan.scratch.end());
    const std::uint64_t staging =
        std::accumulate(plan.staging.begin(), plan.staging.end(), std::uint64_t{0});
    if (plan.staging.size() > 1 && staging > settings.limits.staging) {
      // Chunks are cut for one ring, and need not fit a share of it.
      settings.staging_rings.clear();
    } else if (scratch > most && settings.limits.bucket >= chunk_alignment) {
      settings.limits.bucket /= 2;
    } else {
      return plan;
    }
  }
}

}  // namespace dp::detail
