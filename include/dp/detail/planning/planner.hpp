#pragma once

#include <algorithm>

#include "dp/detail/planning/flow_planner.hpp"
#include "dp/detail/planning/fold_planner.hpp"
#include "dp/detail/planning/nccl_planner.hpp"

namespace dp::detail {

/// Whether any bytes pass from one rank to another, and so need a transport.
inline bool crosses_ranks(const Request& request) {
  if (!request.folds.empty()) return request.folds.front().inputs.size() > 1;
  return std::any_of(request.flows.begin(), request.flows.end(), [](const Flow& flow) {
    return flow.targets.size() > 1 ||
           (flow.source.rank != host_rank && flow.targets.front().rank != host_rank);
  });
}

/// Whether NCCL would need sends, for which it links the root to every rank.
inline bool needs_sends(const Request& request, int ranks) {
  return ranks > 2 && !request.flows.empty() && request.flows.front().targets.size() == 1;
}

/// Whether each result has one owner, so that no two ranks can compare theirs.
inline bool folds_to_one(const Request& request) {
  return !request.folds.empty() && request.folds.front().outputs.size() == 1;
}

inline bool folds_float8(const Request& request) {
  return std::any_of(request.folds.begin(), request.folds.end(), [](const Fold& fold) {
    return std::any_of(fold.sections.begin(), fold.sections.end(),
                       [](const Stretch& section) { return is_float8(section.dtype); });
  });
}

inline Plan draft_plan(const Request& request, const Routes* routes, const PlanSettings& settings) {
  PlanBuilder builder(request, settings);
  if (routes == nullptr) {
    NcclPlanner(builder).plan();
  } else if (!request.folds.empty()) {
    FoldPlanner(builder, *routes).plan();
  } else if (!request.flows.empty()) {
    FlowPlanner(builder, *routes).plan();
  }
  return std::move(builder).finish();
}

/// Plans over `routes`, or without them over NCCL, which needs a request that crosses ranks.
inline Plan make_plan(const Request& request, const Routes* routes, PlanSettings settings) {
  // As Options::bucket_bytes promises. A rank with many senders can outgrow the planners' estimate.
  const std::uint64_t most = 8 * std::max(settings.limits.bucket, 4 * grain);
  for (;; settings.limits.bucket /= 2) {
    Plan plan = draft_plan(request, routes, settings);
    const std::uint64_t scratch = *std::max_element(plan.scratch.begin(), plan.scratch.end());
    if (scratch <= most || settings.limits.bucket < grain) return plan;
  }
}

}  // namespace dp::detail
