#pragma once

#include <memory>

#include "dp/detail/group/group.hpp"
#include "shim/clique.hpp"

namespace dp::detail::shim {

/// Ranks in one process whose calls block, as those of a dp::Rank do.
class BlockingClique final : public Clique {
 public:
  /// Throws as a Replicator's constructor does.
  BlockingClique(Host& host, std::string id, const DeviceList& devices);
  ~BlockingClique() override;

  Driver& driver() const override { return group_.engine()->driver(); }
  const DeviceList& devices() const override { return group_.engine()->ranks(); }
  Report report() override { return group_.engine()->report(); }
  std::exception_ptr error(int /*rank*/) override { return rendezvous().closed(); }
  void finish(int /*rank*/) override {}
  void abort(int rank) override;

  Rendezvous& rendezvous() { return group_.rendezvous(); }
  StreamDependency mark(int rank, Stream stream) const {
    return {driver(), {devices()[rank], stream}, "dp::Rank"};
  }
  /// Rendezvous::wait, with this clique's way to run a round.
  bool wait(Rendezvous::Ticket& ticket, Rendezvous::Clock::time_point until);

 private:
  class Rounds;

  Group group_;
  std::unique_ptr<Rounds> rounds_;
};

}  // namespace dp::detail::shim
