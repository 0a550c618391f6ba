#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "nccl/clique.hpp"
#include "nccl/real_group.hpp"

namespace dp::detail::nccl {

/// The data calls of one thread's group. A clique orders its own calls. This orders those of
/// different cliques, and of the real NCCL, where they share a stream.
class Schedule {
 public:
  explicit Schedule(RealGroup& real) : real_(real) {}

  bool empty() const { return runs_.empty(); }

  /// Adds a call that continues a run, and otherwise returns false. That takes no lock.
  bool extend(Comm comm, Stream stream, const Transfer& transfer);
  void add(Comm comm, const Member& member, Stream stream, const Transfer& transfer);

  /// Keeps a call to the real NCCL if it has to follow an earlier call, and otherwise returns
  /// false.
  bool hold_back(Comm comm, std::optional<Queue> queue, const std::function<Result()>& call);

  /// Returns when dp's calls are complete and the real NCCL's are enqueued. The result is the real
  /// NCCL's. After a failure in the middle, every clique concerned is closed.
  Result finish();

 private:
  /// What a call occupies, and for whom: a clique, or with null the real NCCL.
  struct Use {
    Comm comm;
    Clique* clique;
    std::optional<Queue> queue;
  };

  /// Calls of one communicator on one stream, with nothing between them that they must follow.
  struct Run {
    Use use;
    int rank;
    int ranks;
    std::vector<RankCall> calls;
    std::function<Result()> real;
  };

  struct Posted {
    std::vector<Use> uses;
    std::shared_ptr<Rendezvous::Ticket> ticket;
  };

  static bool same_stream(const Use& a, const Use& b);
  static bool related(const Use& a, const Use& b);
  std::vector<Run> take_free(bool real);
  void post(std::vector<Run> runs);
  bool collect(Rendezvous::Clock::time_point until);
  Result drive();
  void abandon(const std::exception_ptr& error) noexcept;

  RealGroup& real_;
  std::vector<std::pair<Comm, Member>> members_;  // These keep the cliques alive.
  std::vector<Run> runs_;
  std::vector<Posted> posted_;
  bool begun_ = false;
};

}  // namespace dp::detail::nccl
