#include "shim/blocking_clique.hpp"

#include <algorithm>
#include <utility>

#include "probe/probe_in_child.hpp"
#include "shim/batches.hpp"
#include "shim/plan_cache.hpp"

namespace dp::detail::shim {

/// Runs rounds, one at a time, and keeps the plans of large ones that come again.
///
/// A kept plan stays right when an address is freed and reused. Small buffers are touched only by
/// their own GPU's kernels, which reach whatever NCCL's could. Those that links read or write in
/// place are looked up again before every run.
class BlockingClique::Rounds {
 public:
  Rounds(const Clique& clique, Engine& engine) : clique_(clique), engine_(engine) {}

  void run(RankCalls calls) {
    std::size_t count = 0;
    for (const std::vector<RankCall>& own : calls) count += own.size();
    KeptPlans* kept = cache_.seen_before(calls, count, calls.size());
    if (kept == nullptr) return run_once(lower(std::move(calls), nullptr));
    if (kept->prepared.empty() || !still_direct(kept->direct)) {
      kept->prepared.clear();
      kept->direct.clear();
      Batches batches = lower(std::move(calls), &kept->direct);
      if (!batches.temporaries.empty() || batches.collectives.size() > Cache::most_operations) {
        return run_once(std::move(batches));
      }
      kept->prepared.reserve(batches.collectives.size());
      for (Collective& collective : batches.collectives) {
        kept->prepared.push_back({std::move(collective), {}});
      }
    }
    for (Engine::Prepared& each : kept->prepared) engine_.run(each);
  }

 private:
  struct KeptPlans {
    std::vector<Engine::Prepared> prepared;  // Empty until the round has come twice.
    TensorList direct;
  };
  using Cache = PlanCache<RankCalls, KeptPlans>;

  /// With `direct` the collectives are fit to keep, and that lists what must not change for them.
  Batches lower(RankCalls calls, TensorList* direct) {
    CallContext context(engine_);
    context.check_memory = [&, large = context.large](const TensorView& view, const ArgumentName&) {
      if (!is_direct(view)) return false;
      if (direct == nullptr) return true;
      if (view.bytes() >= large) direct->push_back(view);
      return view.bytes() >= large;
    };
    return make_batches(std::move(calls), context, engine_.options().backend);
  }

  void run_once(Batches batches) {
    for (Collective& collective : batches.collectives) engine_.run(std::move(collective));
  }

  /// Throws if the view's GPU cannot reach it.
  bool is_direct(const TensorView& view) const {
    const Location location = clique_.check_reachable(
        view.device(), {nullptr, const_cast<void*>(view.data()), view.bytes()});
    return location.kind == MemoryKind::device && location.device == view.device();
  }
  bool still_direct(const TensorList& views) const {
    return std::all_of(views.begin(), views.end(),
                       [this](const TensorView& view) { return is_direct(view); });
  }

  const Clique& clique_;
  Engine& engine_;
  Cache cache_;
};

BlockingClique::BlockingClique(Host& host, std::string id, const DeviceList& devices)
    : Clique(host, std::move(id)),
      group_(devices, host.options(), probe_in_child),
      rounds_(std::make_unique<Rounds>(*this, *group_.engine())) {
  write_record();
}

BlockingClique::~BlockingClique() { write_record(); }

void BlockingClique::abort(int rank) {
  rendezvous().close(std::make_exception_ptr(
      NcclError(nccl_code::invalid_usage, "rank " + std::to_string(rank) + " was aborted")));
  rendezvous().await_round(rank);
}

bool BlockingClique::wait(Rendezvous::Ticket& ticket, Rendezvous::Clock::time_point until) {
  const auto run_round = [this](RankCalls calls) {
    rounds_->run(std::move(calls));
    write_record(true);
  };
  return rendezvous().wait(ticket, run_round, until);
}

}  // namespace dp::detail::shim
