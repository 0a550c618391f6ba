#pragma once

#include <catch2/catch_test_macros.hpp>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "suite/trainer.hpp"
#include "support/communicator_rig.hpp"

namespace dp::test {

/// A Trainer and a thread for each rank.
class Trainers : public std::deque<Trainer> {
 public:
  explicit Trainers(const CommunicatorRig& ranks) : ranks_(ranks) {
    for (int rank = 0; rank < ranks.size(); ++rank)
      emplace_back(ranks.rig().platform(), ranks.rig().device(rank), rank);
  }
  Trainers(const CommunicatorRig& ranks, const ReplicaOptions& options) : Trainers(ranks) {
    ranks.run_on_threads([&](const Communicator& comm, Stream stream) {
      at(comm.rank()).start(comm, options, stream);
    });
  }

  void run(const std::function<void(Trainer&, int rank)>& body) {
    ranks_.run_on_threads(
        [&](const Communicator& comm, Stream) { body(at(comm.rank()), comm.rank()); });
  }
  void train_until(std::uint64_t steps) {
    run([&](Trainer& trainer, int) { trainer.train_until(steps); });
  }
  /// The same, with a fault that starts in the middle of the third backward pass.
  void train_until(std::uint64_t steps, const std::function<void()>& start_fault) {
    run([&](Trainer& trainer, int rank) {
      trainer.train_until(2);
      trainer.step(rank == 0 ? start_fault : nullptr);
      trainer.train_until(steps);
    });
  }

  /// CHECKs that all ranks have the same bits, which are close to one device's.
  Weights check(double tolerance = 1e-5) const {
    Weights weights = front().weights();
    CHECK(largest_difference(weights, trained_alone(front().steps)) <= tolerance);
    for (const Trainer& trainer : *this) CHECK(largest_difference(trainer.weights(), weights) == 0);
    return weights;
  }

  /// The message of the `Expected` that each rank's `body` throws, if it is the same on all.
  template <class Expected>
  std::string error_of(const std::function<void(Trainer&, const Communicator&, Stream)>& body) {
    std::vector<std::string> messages(size(), "no error");
    try {
      ranks_.run_on_threads([&](const Communicator& comm, Stream stream) {
        try {
          body(at(comm.rank()), comm, stream);
        } catch (const Expected& error) {
          messages[comm.rank()] = error.what();
        }
      });
    } catch (const Expected&) {  // NOLINT(bugprone-empty-catch): a final error is thrown again.
    }
    CHECK(messages == std::vector(size(), messages[0]));
    return messages[0];
  }

 private:
  const CommunicatorRig& ranks_;
};

}  // namespace dp::test
