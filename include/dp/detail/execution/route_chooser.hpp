#pragma once

#include <utility>
#include <vector>

#include "dp/detail/execution/transports.hpp"
#include "dp/detail/planning/route_times.hpp"

namespace dp::detail {

/// Picks the route of a blocking call: the one that was measured to be fastest, and without a
/// measurement the first in a fixed order. One thread at a time calls it.
class RouteChooser {
 public:
  RouteChooser(Executor& executor, Transports& transports)
      : executor_(executor), options_(executor.options()), transports_(transports) {}

  void set_times(RouteTimes times) { times_ = std::move(times); }

  /// Those that can carry the collective under the default order, with the fixed order's first.
  std::vector<Route> candidates(const Collective& collective, Checking checking) {
    std::vector<Route> routes{fixed_route(collective, checking)};
    const auto offer = [&](Route route, bool possible) {
      if (possible && route != routes[0]) routes.push_back(route);
    };
    offer(Route::nccl, is_nccl(transports_.choose(collective, checking)));
    offer(Route::kernels, suits_kernels(collective, executor_.ranks().size()));
    offer(Route::p2p, transports_.peer_router().linked());
    offer(Route::staged, true);
    return routes;
  }

  Route choose(const Collective& collective, Checking checking) {
    if (times_.empty() || checking == Checking::confirming || must_repeat(collective) ||
        !Router::crosses_ranks(collective)) {
      return fixed_route(collective, checking);
    }
    std::vector<Route> timed;
    std::vector<Timing> timings;
    for (const Route route : candidates(collective, checking)) {
      std::uint64_t bytes = collective.bytes();
      // Where NCCL only carries the inputs, it moves that much more than in its own reduction.
      if (route == Route::nccl &&
          transports_.choose(collective, checking) == Algorithm::nccl_gather) {
        bytes = bytes * executor_.ranks().size() / 2;
      }
      const std::optional<Timing> timing =
          times_.estimate(collective.kind, route, bytes, collective.root());
      if (!timing && timed.empty()) return route;
      if (!timing) continue;
      timed.push_back(route);
      timings.push_back(*timing);
    }
    return timed[fastest_of(timings)];
  }

  /// As Executor::compile. False if the kernels have no room, after which they are no candidate.
  bool compile(Executable& executable, const Collective& collective, Route route, Checking checking,
               const Progress& progress = {}) {
    const Router& router = router_of(route, collective);
    if (route == Route::kernels && !executor_.kernels().reserve(router)) return false;
    executor_.compile(executable, collective, algorithm_of(route, collective, checking), router,
                      checking, progress);
    return true;
  }

  /// The plan that compile() would load, without its memory.
  Plan plan(const Collective& collective, Route route, Checking checking) {
    return make_plan(collective, algorithm_of(route, collective, checking),
                     router_of(route, collective), executor_.plan_settings(checking));
  }

 private:
  Algorithm algorithm_of(Route route, const Collective& collective, Checking checking) {
    if (route == Route::kernels) return Algorithm::kernels;
    return router_of(route, collective).choose(collective, checking).value();
  }

  static bool is_nccl(Algorithm algorithm) {
    return algorithm == Algorithm::nccl || algorithm == Algorithm::nccl_gather;
  }

  /// The route decides in which order a reduction adds, so no measurement may bear on it.
  bool must_repeat(const Collective& collective) const {
    return options_.repeatable && is_reduction(collective.kind);
  }

  Route fixed_route(const Collective& collective, Checking checking) {
    const Algorithm algorithm = transports_.choose(collective, checking);
    // NCCL keeps its place in an order that the user gave.
    const bool may_yield = !is_nccl(algorithm) || !has_chosen_order_;
    // The number of the host's copies grows with the square of the ranks.
    const std::size_t quarters = algorithm == Algorithm::nccl ? 2 : executor_.ranks().size();
    if (may_yield && checking != Checking::confirming && suits_kernels(collective, quarters))
      return Route::kernels;
    if (is_nccl(algorithm)) return Route::nccl;
    return router_of(Route::p2p, collective).linked() || !is_allowed(options_, Transport::staged)
               ? Route::p2p
               : Route::staged;
  }

  /// Up to so many quarters of their memory.
  bool suits_kernels(const Collective& collective, std::size_t quarters) {
    const KernelSession& kernels = executor_.kernels();
    return kernels.in_use() && router_of(Route::kernels, collective)
                                   .suits_kernels(collective, kernels.budget() / 4 * quarters);
  }

  const Router& router_of(Route route, const Collective& collective) {
    if (route == Route::staged) return transports_.host_router();
    if (route == Route::p2p) return transports_.peer_router(!must_repeat(collective));
    // The kernels relay nothing, so they go round only a link that is slower than the host.
    return route == Route::kernels && !must_repeat(collective) && transports_.has_slow_link()
               ? transports_.peer_router()
               : transports_.router();
  }

  Executor& executor_;
  const Options& options_;
  Transports& transports_;
  const bool has_chosen_order_ = has_chosen_order(options_);
  RouteTimes times_;
};

}  // namespace dp::detail
