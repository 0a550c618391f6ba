#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "shim/blocking_clique.hpp"
#include "shim/real_call.hpp"

namespace dp::detail::shim {

/// What a call occupies, and for whom: a clique, or with null the real NCCL.
struct Use {
  Comm comm;
  BlockingClique* clique;
  std::optional<Queue> queue;
};

/// The calls of one thread's group that have yet to start. A clique orders its own calls. This
/// orders those of different cliques, and of the real NCCL, where they share a stream.
class Agenda {
 public:
  /// Equal for the real calls that ranks may be making together: a collective's number on its
  /// communicator, and its kind, count and type.
  using Tag = std::tuple<int, CollectiveKind, std::size_t, int>;

  /// Calls of one communicator on one stream, with nothing between them that they must follow.
  struct Run {
    Use use;
    int rank;
    int ranks;
    bool messages;  ///< Its calls are sends and receives, and otherwise none is.
    std::vector<RankCall> calls;
    std::function<Result()> real;
    CommLifetimes::Lifetime lifetime;  ///< Of a real run's communicator.
    Tag tag;
  };

  using Runs = std::vector<const Run*>;

  bool empty() const { return runs_.empty(); }
  bool has(Comm comm) const;

  /// Adds a call that continues a run, and otherwise returns false.
  bool extend(Comm comm, Stream stream, const DataCall& transfer);
  void add(Comm comm, const Member& member, Stream stream, const DataCall& transfer);
  void add(RealCall call);

  /// These take the runs that follow nothing unfinished but their owner's own.
  std::vector<Run> take_own(const Runs& under_way);
  std::vector<Run> take_real(const Runs& under_way);
  /// The same if that leaves no real run behind and passes none of dp's, and otherwise nothing.
  std::vector<Run> take_all_real(const Runs& under_way);

 private:
  bool splits_collective(const std::vector<bool>& free) const;
  std::vector<bool> find_free(bool real, const Runs& under_way,
                              const std::set<Tag>& withheld) const;
  std::vector<Run> take(const std::vector<bool>& chosen);

  std::vector<Run> runs_;
  std::map<Comm, int> real_collectives_;  // How many each communicator has called.
};

}  // namespace dp::detail::shim
