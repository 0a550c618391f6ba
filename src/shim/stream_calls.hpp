#pragma once

#include <optional>
#include <vector>

#include "shim/stream_clique.hpp"
#include "shim/stream_plans.hpp"

namespace dp::detail::shim {

/// The calls of one thread's group on stream cliques. As in NCCL, communicators take turns in the
/// order of their first calls, and each one's calls follow and hold back all the streams it names.
class StreamCalls {
 public:
  bool empty() const { return runs_.empty(); }
  /// The member that an earlier call gave for that communicator, or null.
  const Member* find(Comm comm) const;
  /// With a `factor` the call is a sum.
  void add(Comm comm, const Member& member, Stream stream, const DataCall& transfer,
           std::optional<Operand> factor);

  /// Queues them all, and waits for nothing. What is refused by its arguments queues nothing.
  void enqueue();

 private:
  /// The calls of one communicator.
  struct Run {
    Comm comm;
    Member member;
    std::vector<RankCall> calls = {};
    Factors factors = {};
    std::vector<Stream> streams = {};
    StreamClique::Plans plans = nullptr;
    Stream stream = nullptr;  ///< The one that takes the kernels.
    bool capturing = false;

    StreamClique& clique() const { return static_cast<StreamClique&>(*member.clique); }
  };
  /// The runs of one init's ranks, whose kernels wait for each other.
  using Partners = std::vector<Run*>;

  static void plan(Run& run, const Partners& partners);
  static void enqueue(const Partners& partners);
  static void order_streams(const Run& run, bool before_kernels);

  std::vector<Run> runs_;
};

}  // namespace dp::detail::shim
