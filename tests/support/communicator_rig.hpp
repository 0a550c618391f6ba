#pragma once

// A Communicator on a rig, with a stream for each rank:
//
//   for_each_communicator([](CommunicatorRig& ranks) {
//     ranks.check(ranks.spec(Op::all_gather, Size::large), Form::graph);
//   });
//
// On a real GPU, whatever waits for the whole GPU deadlocks while a call waits for a rank. So from
// the first queue() or replay until wait(), make, free, read and write no Buffer, capture nothing,
// and use no REQUIRE.

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "dp/communicator.hpp"
#include "support/checked_operation.hpp"

namespace dp::test {

/// With the rig's options, an all-reduce of these takes packets, pieces, and several buckets.
enum class Size : std::uint8_t { small, medium, large };
inline constexpr std::array<Size, 3> all_sizes{Size::small, Size::medium, Size::large};

/// How a call reaches its stream.
enum class Form : std::uint8_t { direct, prepared, graph };
inline constexpr std::array<Form, 3> all_forms{Form::direct, Form::prepared, Form::graph};

/// Whether NCCL should carry any of the bytes.
enum class ByNccl : std::uint8_t { none, some, maybe };

class CommunicatorRig {
 public:
  /// One rank's part of a step, for the stream that it is given.
  using Calls = std::function<void(const Communicator&, Stream)>;
  /// One thread must make each step on all ranks before the next.
  using Steps = std::vector<Calls>;

  /// All of a rank's steps, for a graph or a thread of its own.
  static Calls joined(const Steps& steps);

  /// Rig::options(), with staging that gives any number of ranks pieces of about 2 KiB.
  static Options options_for(const Rig& rig);

  /// With those options. On real GPUs the Communicator is shared with other tests.
  explicit CommunicatorRig(Rig& rig);
  CommunicatorRig(Rig& rig, const Options& options);

  Rig& rig() const { return rig_; }
  int size() const { return rig_.size(); }
  const Options& options() const { return options_; }
  const std::vector<Communicator>& handles() const;
  /// There are two sets, 0 and 1.
  const Streams& streams(int set = 0) const;
  /// What should carry bytes, worked out without asking dp. `nccl` is whether it is there to use.
  const Routes& routes() const { return routes_; }

  /// Whether copy engines should carry large calls, since only the host joins the ranks.
  bool uses_copies() const;

  // If one of these four throws, it first aborts every rank, so that no stream stays held.

  /// Makes each rank's calls in turn.
  void queue(const Calls& calls, int set = 0) const;
  /// Waits for every stream.
  void wait() const;
  /// Gives each rank a thread that makes its calls and then synchronize().
  void run_on_threads(const Calls& calls) const;
  /// Captures a graph for each rank. The result launches the rank's own.
  Calls capture(const Calls& calls) const;

  /// Queues the steps, or a graph of them, and waits.
  void run(const Steps& steps, Form form = Form::direct) const;
  void run(const Calls& calls, Form form = Form::direct) const { run(Steps{calls}, form); }

  /// A collective whose shares are an odd number of elements.
  Spec spec(Op op, Size size, DType dtype = DType::float32) const;
  /// Report::last_route after a call on one tensor, by the rules in docs/communicator.md.
  std::string route_of(const Spec& spec, Form form = Form::direct) const;
  /// Runs the collective, and CHECKs its result, route and traffic.
  void check(Spec spec, Form form = Form::direct);
  /// CHECKs that since the previous expect() or check() each rank has finished `traffic.operations`
  /// calls, that they moved `traffic.between_ranks` on the right transports, and that no fallback
  /// fired.
  void expect(const Traffic& traffic, ByNccl nccl = ByNccl::none);

 private:
  struct Members;

  CommunicatorRig(Rig& rig, Options options, bool shared);
  void or_abort(const std::function<void()>& step) const;
  bool suits_nccl(const Spec& spec, DType dtype) const;

  Rig& rig_;
  Options options_;
  std::shared_ptr<const Members> members_;
  Routes routes_;
  std::vector<Report> before_;  // By rank.
};

/// Whether these two ranks should store to each other's memory, going by the report's links.
bool are_linked(const Report& report, const Options& options, int a, int b);

/// As for_each_rig. A Communicator always has the host, so P2P alone is no setting of its own. In a
/// quick run, the simulated machines of a setting are its shards: see Case::shards.
void for_each_communicator(const std::function<void(CommunicatorRig&)>& body,
                           Coverage coverage = Coverage::few);

}  // namespace dp::test
