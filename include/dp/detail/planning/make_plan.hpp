#pragma once

#include "dp/detail/planning/chunks.hpp"
#include "dp/detail/planning/plan.hpp"
#include "dp/detail/planning/router.hpp"

namespace dp::detail {

/// What a plan is made for, apart from its collective and its routes.
struct PlanSettings {
  int ranks = 0;
  Limits limits;
  Checking checking = Checking::off;
  Progress progress;  ///< Where an in-place reduction resumes.
  /// By rank, the staging ring on its NUMA node, counted from 0. Empty if all use the first.
  std::vector<int> staging_rings = {};
};

/// A pure function: it calls no driver, and the same arguments give the same plan.
Plan make_plan(const Collective& collective, Algorithm algorithm, const Router& router,
               PlanSettings settings);

}  // namespace dp::detail
