#pragma once

#include <cstdint>
#include <initializer_list>
#include <set>
#include <vector>

#include "dp/report.hpp"
#include "faults/scenario.hpp"

namespace dp::test {

/// What a call asks of the transports.
enum class Demand : std::uint8_t {
  proofs,       ///< Construction or reprobe().
  nothing,      ///< No byte passes between ranks.
  collective,   ///< NCCL needs only its ring.
  star,         ///< One rank exchanges bytes with each other one.
  fold_to_one,  ///< A collective too, which verification takes away from NCCL.
  float8,       ///< A reduction that NCCL offers only on recent GPUs.
};

/// Which errors and fallbacks a scenario's faults excuse, worked out without asking dp.
class Oracle {
 public:
  explicit Oracle(const Scenario& scenario);

  /// Takes in the faults that are active once the machine has begun that many operations.
  void advance(std::uint64_t operations);
  /// dp has just run its proofs, if it has any.
  void note_proofs();
  /// The faults were cleared, and everything was proved again.
  void heal();

  bool excuses_no_device() const;
  /// `for_results` is for a call that allocates its results, which cannot shrink.
  bool excuses_out_of_memory(bool for_results) const;
  bool excuses_transfer_error(Demand demand) const;
  bool excuses_unrecoverable(Demand demand) const;
  bool excuses(const Fallback& fallback) const;
  /// Whether a GPU may be past freeing anything, though no call has had to say so.
  bool gpu_may_be_dead() const;
  /// Whether NCCL may reduce wrongly, which shows only if the ranks then disagree.
  bool nccl_may_lie() const;

  /// Whether the transport is listed, and not behind staging, which never fails to have a way.
  bool may_use(Transport transport) const;
  bool avoided(int a, int b) const;

 private:
  using Kinds = std::initializer_list<sim::FaultKind>;

  bool any(Kinds kinds) const;
  bool on_link(Kinds kinds, int a, int b) const;
  bool on_some_link(Kinds kinds) const;
  bool capable(int a, int b) const;
  /// The most peer slots that one GPU would need for all its links.
  int widest() const;
  bool nccl_is_sound(Demand demand, bool despite_hangs) const;
  bool p2p_is_sound() const;

  const Scenario& scenario_;
  const Options& options_;
  std::set<int> gpus_;
  std::vector<sim::Fault> pending_;
  std::vector<sim::Fault> active_;
  bool proofs_met_hangs_ = false;
};

}  // namespace dp::test
