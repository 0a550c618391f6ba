#pragma once

#include <atomic>
#include <deque>

#include "dp/detail/group/stream_group.hpp"
#include "shim/clique.hpp"
#include "shim/plan_cache.hpp"

namespace dp::detail::shim {

/// Ranks whose calls are ordered on streams, as those of a dp::Communicator are. It has all of
/// them, or one of a job's.
class StreamClique final : public Clique {
 public:
  using Plans = std::shared_ptr<const std::vector<LaunchPlan>>;
  using Cache = PlanCache<std::vector<RankCall>, Plans>;

  /// What each of its ranks has beside the engine's.
  struct Rank {
    OwnedStream stream;  ///< For calls that cannot go on the program's own.
    OwnedEvent event;    ///< Passes from one stream to another.
    Memory scratch;      ///< Holds inputs that have been multiplied by a factor.
    /// Held while calls are planned or queued, and guards the next three.
    std::mutex mutex;
    Cache cache;
    bool aborted = false;
    bool captured = false;             ///< Some graph has a call of it.
    std::atomic<bool> refused{false};  ///< A call has met the clique's failure.
  };

  /// `own_rank` is any that is in this process.
  StreamClique(Host& host, std::string id, std::shared_ptr<StreamGroup> group, int own_rank);
  ~StreamClique() override;

  Driver& driver() const override { return engine().engine().driver(); }
  const DeviceList& devices() const override { return engine().devices(); }
  Report report() override { return engine().report(own_rank_); }
  std::exception_ptr error(int rank) override;
  void finish(int rank) override;
  void abort(int rank) override;

  /// For one rank of a job.
  StreamGroup::Member split(StreamGroup::Choice choice);
  StreamEngine& engine() const { return group_->engine(); }
  Rank& own(int rank) { return ranks_[engine().processes() != nullptr ? 0 : rank]; }
  /// Throws InvalidArgument for a stream of another GPU.
  bool is_capturing(int rank, Stream stream) const;

 private:
  std::map<int, Comm> make_real_comms() override;
  std::optional<bool> leads_processes() const override;

  std::deque<Rank> ranks_;  // They go last, once the group has drained.
  std::shared_ptr<StreamGroup> group_;
  int own_rank_;
  std::atomic<int> gathering_{0};  // Threads that wait for other ranks, with no call queued.
};

}  // namespace dp::detail::shim
