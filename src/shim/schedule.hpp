#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "shim/agenda.hpp"
#include "shim/real_group.hpp"

namespace dp::detail::shim {

/// Carries out a group's calls on blocking cliques, and the real NCCL's that lie among them, in an
/// order that its Agenda allows.
class Schedule {
 public:
  explicit Schedule(RealGroup& real) : real_(real) {}

  Agenda& agenda() { return agenda_; }
  /// Agenda::add, which also keeps the clique alive.
  void add(Comm comm, const Member& member, Stream stream, const DataCall& transfer);

  /// Adds the real NCCL's calls to its group, which stays open, unless some follow one of dp's.
  Result release_real();
  /// Returns when dp's calls are complete and the real NCCL's are enqueued. The result is the real
  /// NCCL's. After a failure in the middle, every clique concerned is closed.
  Result finish();

 private:
  struct Posted {
    std::vector<Agenda::Run> runs;  ///< Of one communicator.
    std::shared_ptr<Rendezvous::Ticket> ticket;
  };

  Agenda::Runs under_way() const;
  void post(std::vector<Agenda::Run> runs);
  Rendezvous::Submission posting_of(std::vector<Agenda::Run>& runs) const;
  bool collect(Rendezvous::Clock::time_point until);
  Result add_real(const std::vector<Agenda::Run>& runs);
  Result drive();
  void abandon(const std::exception_ptr& error) noexcept;

  RealGroup& real_;
  std::vector<std::pair<Comm, Member>> members_;
  Agenda agenda_;
  std::vector<Posted> posted_;
  bool begun_ = false;
};

}  // namespace dp::detail::shim
