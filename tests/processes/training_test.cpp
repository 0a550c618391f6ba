// Training with a process for each rank.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <csignal>

#include "processes/job.hpp"
#include "suite/trainer.hpp"

namespace dp::test {

TEST_CASE("Processes on two machines train as one device does", "[processes][replica]") {
  JobSetup setup;
  setup.machines = "aabb";
  const bool shard = GENERATE(false, true);
  run_job(setup, [&](const RankProcess& self) {
    const auto platform = simulated_platform(self.machine);
    Trainer trainer(*platform, self.device, self.rank);
    const Communicator comm = self.join();
    trainer.start(comm, {8 << 10, true, shard});
    trainer.train_until(2);
    trainer.replica().check_drift();
    self.expect(largest_difference(trainer.weights(), trained_alone(2)) < 1e-5);
    self.expect(comm.host_all_reduce(self.rank, Reduction::mean) == 1.5);
  });
}

TEST_CASE("Three processes finish the training that four began", "[processes][replica]") {
  const bool shard = GENERATE(false, true);
  const int victim = shard ? 2 : 0;
  Job job({}, [&](const RankProcess& self) {
    const auto platform = simulated_platform(self.machine);
    Trainer trainer(*platform, self.device, self.rank);
    trainer.start(self.join(), {8 << 10, true, shard});
    Replica& replica = trainer.replica();
    trainer.train_until(1);
    const Weights saved_weights = trainer.weights();
    const std::vector<Tensor> saved_state = replica.gather_state(trainer.momenta);
    trainer.train_until(2);
    self.expect_error<RankLost>("has died", [&] {
      trainer.step([&] {
        self.say("in backward");
        self.await_release();
      });
    });
    // This one stands for a rank that the loss reached a step earlier.
    if (self.rank == 1) {
      trainer.steps = 1;
      trainer.write(trainer.values[0], saved_weights[0]);
      trainer.write(trainer.momenta[0], Numbers(trainer.momenta[0].elements()));
    }

    const std::optional<std::uint64_t> steps = replica.shrink(trainer.steps, trainer.momenta);
    self.expect(replica.communicator().size() == 3 && (shard ? !steps : steps == 2U));
    trainer.steps = steps.value_or(1);
    if (!steps) {
      for (std::size_t i = 0; i < saved_weights.size(); ++i)
        trainer.write(trainer.values[i], saved_weights[i]);
      trainer.momenta = replica.make_state(DType::float64);
      replica.load_state(saved_state, trainer.momenta);
    }
    trainer.train_until(4);
    replica.check_drift();
    self.expect(largest_difference(trainer.weights(), trained_alone(4)) < 1e-5);
  });
  for (int rank = 0; rank < 4; ++rank) job.await(rank, "in backward");
  job.signal(victim, SIGKILL);
  for (int rank = 0; rank < 4; ++rank) {
    if (rank != victim) job.release(rank);
  }
  job.finish();
}

}  // namespace dp::test
