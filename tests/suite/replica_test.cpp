// Training with dp::replicate(module, communicator), with a thread for each rank.

#include <catch2/matchers/catch_matchers_string.hpp>
#include <numeric>

#include "suite/common.hpp"
#include "suite/trainers.hpp"

namespace dp::test::replica {

using Catch::Matchers::ContainsSubstring;

TEST_CASE("Replicas train as one device does, however they reduce", "[suite][threads][replica]") {
  int turn = 0;
  for_each_communicator([&](CommunicatorRig& ranks) {
    for (const int mode : {0, 1, 2, 3}) {
      if (!on_real_gpus() && mode != turn % 4) continue;
      ReplicaOptions options = Trainer::options(mode % 2 == 0, mode >= 2);
      options.wait = turn % 3 != 2;
      CAPTURE(options.overlap, options.shard, options.wait);
      Trainers trainers(ranks, options);
      for (const Trainer& trainer : trainers) {
        CHECK(trainer.head.data() == trainer.values[0].data());
        CHECK(trainer.head_gradient.data() == trainer.gradients[0].data());
        CHECK(trainer.read(trainer.gradients[2]) == Numbers(trained_layers[2].elements()));
        CHECK(trainer.read(trainer.frozen) == Numbers(5, 1));
        CHECK(trainer.read(trainer.count) == Numbers{7});
      }
      trainers.train_until(on_real_gpus() ? 50 : 3);
      trainers.check();
      trainers.run([](Trainer& trainer, int) { trainer.replica().check_drift(trainer.stream); });
    }
    ++turn;
  });
}

TEST_CASE("On the host route, copy engines carry the buckets that overlap", "[machines][replica]") {
  const bool overlap = GENERATE(true, false);
  Rig rig(Case{"k80-x4", {0, 1, 2, 3}, {Transport::staged}});
  {
    Options options = CommunicatorRig::options_for(rig);
    options.copy_engines = false;
    const CommunicatorRig ranks(rig, options);
    Trainers trainers(ranks, {1 << 20, overlap});
    trainers.train_until(2);
    trainers.check();
    const std::uint64_t copies = rig.machine()->statistics().copies;
    trainers.run([](Trainer& trainer, int) { trainer.replica().reduce_gradients(trainer.stream); });
    CHECK((rig.machine()->statistics().copies > copies + 50) == overlap);
  }
  rig.finish();
}

/// Four ranks with the default transports.
static void on_four_ranks(const std::function<void(CommunicatorRig&)>& body) {
  const std::vector<Transport> transports(all_transports.begin(), all_transports.end());
  const int gpus = on_real_gpus() ? real_gpu_count() : 4;
  if (gpus == 0) SKIP("There is no GPU.");
  Rig rig(Case{on_real_gpus() ? "" : "k80-x4", {0, 1 % gpus, 2 % gpus, 3 % gpus}, transports});
  {
    CommunicatorRig ranks(rig);
    body(ranks);
  }
  rig.finish();
}

TEST_CASE("Gradients that travel as bfloat16 are added in float32", "[suite][replica]") {
  on_four_ranks([](CommunicatorRig& ranks) {
    for (const bool shard : {false, true}) {
      ReplicaOptions options{1 << 20, true, shard};
      const auto bytes_of_a_step = [&](Trainers& trainers) {
        const Report before = ranks.handles()[0].report();
        trainers.run([](Trainer& trainer, int) { trainer.backward(); });
        std::uint64_t bytes = 0;
        for (const Transport each : {Transport::nccl, Transport::p2p})
          bytes += ranks.handles()[0].report()[each].bytes - before[each].bytes;
        return bytes;
      };
      Trainers full(ranks, options);
      options.send_bfloat16 = true;
      Trainers half(ranks, options);
      CHECK(bytes_of_a_step(half) < bytes_of_a_step(full) * 6 / 10);
      half.train_until(3);
      half.check(2e-3);

      // In bfloat16, 256 + 1 is 256. The float64 layer keeps its bits.
      half.run([](Trainer& trainer, int rank) {
        for (const std::size_t layer : {0, 2}) {
          const double value = rank == 0 ? 256 : (rank == 3 ? 1 + 0x1p-20 : 0.5);
          trainer.write(trainer.gradients[layer], Numbers(trainer.values[layer].elements(), value));
        }
        trainer.replica().reduce_gradients(trainer.stream);
      });
      for (Trainer& trainer : half) {
        const Shard& narrow = trainer.replica().shards()[0];
        const Shard& wide = trainer.replica().shards()[2];
        CHECK(trainer.read(narrow.gradients) == Numbers(narrow.values.elements(), 64.5));
        CHECK(trainer.read(wide.gradients) == Numbers(wide.values.elements(), 64.5 + 0x1p-22));
      }
    }
  });
}

TEST_CASE("Sharded state is a share, and goes on with another number of ranks",
          "[suite][replica]") {
  on_four_ranks([](CommunicatorRig& ranks) {
    Trainers four(ranks, {1 << 20, true, true});
    std::uint64_t all = 0;
    for (const TrainedLayer& layer : trained_layers) all += layer.elements();
    std::uint64_t held = 0;
    for (Trainer& trainer : four) {
      std::uint64_t own = 0;
      for (const Tensor& momentum : trainer.momenta) own += momentum.elements();
      CHECK(own <= all * 3 / 10);
      held += own;
    }
    CHECK(held == all);

    four.train_until(2);
    std::vector<std::vector<Tensor>> saved(4);
    four.run([&](Trainer& trainer, int rank) {
      saved[rank] = trainer.replica().gather_state(trainer.momenta, 1, trainer.stream);
    });
    CHECK(saved[0].empty());
    REQUIRE(saved[1].at(0).shape() == Shape{37, 41});

    Rig rig(Case{ranks.rig().which().preset,
                 {ranks.rig().device(0), ranks.rig().device(1), ranks.rig().device(2)},
                 ranks.rig().which().transports});
    const CommunicatorRig fewer(rig);
    for (const bool shard : {true, false}) {
      Trainers three(fewer, Trainer::options(true, shard));
      const Weights weights = four[0].weights();
      for (std::size_t i = 0; i < weights.size(); ++i)
        three[2].write(three[2].values[i], weights[i]);
      std::vector<Tensor> again;
      three.run([&](Trainer& trainer, int rank) {
        trainer.replica().sync(2, trainer.stream);
        trainer.replica().load_state(saved[1], trainer.momenta, trainer.stream);
        std::vector<Tensor> whole = trainer.replica().gather_state(trainer.momenta);
        if (rank == 0) again = std::move(whole);
        trainer.steps = 2;
        trainer.train_until(4);
      });
      three.check();
      for (std::size_t i = 0; i < weights.size(); ++i)
        CHECK(std::memcmp(again.at(i).data(), saved[1][i].data(), again[i].bytes()) == 0);
    }
  });
}

TEST_CASE("Gradients accumulate with or without reducing in between", "[suite][replica]") {
  on_four_ranks([](CommunicatorRig& ranks) {
    for (const int mode : {0, 1, 2, 3}) {
      const bool between = mode % 2 == 0;
      Trainers trainers(ranks, {1 << 20, true, mode >= 2});
      const std::uint64_t before = ranks.handles()[0].report().operations;
      trainers.run([&](Trainer& trainer, int rank) {
        for (const int pass : {1, 2}) {
          trainer.replica().set_accumulating(pass == 1 && !between);
          Numbers sums = trainer.read(trainer.gradients[0]);
          for (double& sum : sums) sum += pass * rank;
          trainer.write(trainer.gradients[0], sums);
          trainer.replica().ready(trainer.gradients[0].data(), trainer.stream);
          trainer.replica().reduce_gradients(trainer.stream);
        }
      });
      // There is a bucket for each dtype.
      CHECK(ranks.handles()[0].report().operations - before == (between ? 4U : 2U));
      for (Trainer& trainer : trainers) {
        const TensorView& mean = trainer.replica().shards()[0].gradients;
        CHECK(trainer.read(mean) == Numbers(mean.elements(), 4.5));
      }
    }
  });
}

TEST_CASE("Ranks that differ are told the first difference, and keep their modules",
          "[suite][replica]") {
  on_four_ranks([](CommunicatorRig& ranks) {
    const auto refused = [&](const std::function<void(Trainer&, ReplicaOptions&)>& change) {
      Trainers trainers(ranks);
      ReplicaOptions changed;
      change(trainers[2], changed);
      const void* gradient = trainers[1].gradients[0].data();
      std::string message = trainers.error_of<Mismatch>(
          [&](Trainer& trainer, const Communicator& comm, Stream stream) {
            trainer.start(comm, comm.rank() == 2 ? changed : ReplicaOptions(), stream);
          });
      CHECK(trainers[1].gradients[0].data() == gradient);
      CHECK(trainers[1].weights()[0] == initial_weights(0, 1));
      return message;
    };
    CHECK_THAT(
        refused([](Trainer&, ReplicaOptions& options) { options.shard = true; }),
        ContainsSubstring("rank 2 has options.shard set where rank 0 has options.shard clear"));
    CHECK_THAT(
        refused([](Trainer& trainer, ReplicaOptions&) {
          trainer.frozen = {trainer.frozen.narrow(0, 0, 4), trainer.frozen.storage()};
        }),
        ContainsSubstring("rank 2 has the parameter frozen (bfloat16 [4]) without a gradient "
                          "where rank 0 has the parameter frozen (bfloat16 [5])"));
    CHECK_THAT(refused([](Trainer& trainer, ReplicaOptions&) { trainer.gradients[4] = {}; }),
               ContainsSubstring("has the parameter inner (float32 [10, 13]) without a gradient"));
    CHECK_THAT(refused([&](Trainer& trainer, ReplicaOptions&) {
                 trainer.head = Tensor::empty_like(trainer.head, trainer.head.device(),
                                                   ranks.options().backend);
               }),
               ContainsSubstring("rank 0 has the parameter head (float32 [37, 41], from byte 0 of "
                                 "embedding)"));
  });
}

TEST_CASE("The drift check names one wrong bit, and leaves buffers alone", "[suite][replica]") {
  on_four_ranks([](CommunicatorRig& ranks) {
    Trainers trainers(ranks, {});
    const auto drift = [&] {
      return trainers.error_of<Mismatch>([](Trainer& trainer, const Communicator&, Stream stream) {
        trainer.replica().check_drift(stream);
      });
    };
    trainers[1].write(trainers[1].count, {99});
    CHECK(drift() == "no error");
    Numbers bias = trainers[0].weights()[1];
    bias.back() = std::nextafter(static_cast<float>(bias.back()), 9.0F);
    trainers[0].write(trainers[0].values[1], bias);
    CHECK_THAT(drift(), ContainsSubstring("rank 0 has other values in bias than rank 1"));

    trainers.run([](Trainer& trainer, int) { trainer.replica().sync_buffers(trainer.stream); });
    CHECK(trainers[1].read(trainers[1].count) == Numbers{7});
    CHECK(drift() != "no error");
    trainers.run([](Trainer& trainer, int) { trainer.replica().sync(1, trainer.stream); });
    CHECK(drift() == "no error");
    trainers.check(0);
  });
}

TEST_CASE("Ranks reduce host values, and share out a data set", "[suite][threads][replica]") {
  on_four_ranks([](CommunicatorRig& ranks) {
    std::vector<Numbers> reduced(4);
    std::vector<std::vector<int>> gathered(4);
    ranks.run_on_threads([&](const Communicator& comm, Stream) {
      for (const Reduction reduction : all_reductions)
        reduced[comm.rank()].push_back(comm.host_all_reduce(comm.rank() + 1, reduction));
      gathered[comm.rank()] = comm.host_all_gather(10 * comm.rank());
    });
    CHECK(reduced == std::vector(4, Numbers{10, 2.5, 24, 1, 4}));
    CHECK(gathered == std::vector(4, std::vector{0, 10, 20, 30}));

    Trainers trainers(ranks);
    CHECK_THAT(trainers.error_of<Mismatch>([](Trainer&, const Communicator& comm, Stream) {
      comm.host_all_reduce(1, comm.rank() == 3 ? Reduction::max : Reduction::sum);
    }),
               ContainsSubstring("rank 3 gave another reduction"));
    CHECK_THAT(trainers.error_of<Mismatch>([](Trainer&, const Communicator& comm, Stream) {
      comm.rank() == 1 ? void(comm.host_all_gather('a')) : void(comm.host_all_gather(1.0));
    }),
               ContainsSubstring("rank 1 called dp::Communicator::host_all_gather with 1 bytes"));

    using Samples = std::vector<std::int64_t>;
    const std::vector<Communicator>& comms = ranks.handles();
    CHECK(share_of(10, comms[1]) == Samples{1, 5, 9});
    CHECK(share_of(10, comms[3]) == Samples{3, 7, 1});
    CHECK(share_of(1, comms[3]) == Samples{0});
    CHECK(share_of(0, comms[0]).empty());
    CHECK(refusal([&] { share_of(-1, comms[0]); }) == "samples");
    Samples seen;
    for (const Communicator& comm : comms) {
      CHECK(share_of(100, comm, 1) != share_of(100, comm, 2));
      for (const std::int64_t sample : share_of(100, comm, 1)) seen.push_back(sample);
    }
    Samples all(100);
    std::iota(all.begin(), all.end(), 0);
    CHECK(std::is_permutation(seen.begin(), seen.end(), all.begin(), all.end()));
  });
}

}  // namespace dp::test::replica
