// When a Replica's buckets leave, what it survives, and what it refuses. All on the simulator.

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "suite/common.hpp"
#include "suite/trainers.hpp"

namespace dp::test::replica_alone {

using Catch::Matchers::ContainsSubstring;

TEST_CASE("A fault in mid-backward changes no bit of a repeatable run", "[replica]") {
  const int mode = GENERATE(0, 1, 2, 3);
  const auto train = [&](const char* fault, bool repeatable) {
    CAPTURE(mode, fault, repeatable);
    Rig rig(sim::Machine("k80-x4"));
    Options options = CommunicatorRig::options_for(rig);
    options.repeatable = repeatable;
    options.bucket_bytes = 4 << 10;
    options.transports = {Transport::nccl, Transport::p2p, Transport::staged};
    const CommunicatorRig ranks(rig, options);
    Trainers trainers(ranks, {4 << 10, mode % 2 == 0, mode >= 2});
    trainers.train_until(4, [&] { rig.machine()->inject(fault); });
    CHECK((ranks.handles()[0].report().fallback_count != 0) == (*fault != 0));
    return trainers.check();
  };
  const Weights healthy = train("", true);
  for (const char* fault : {"peer-corrupt:0-1", "peer-hang:2-3"})
    CHECK(largest_difference(train(fault, true), healthy) == 0);
  for (const char* fault : {"nccl-op", "nccl-hang", "nccl-corrupt"}) train(fault, false);
}

/// One array of gradients, which backward fills a layer at a time, in raw pointers.
struct FlatModel {
  static constexpr std::int64_t layer = 256;
  static constexpr std::int64_t layers = 4;

  FlatModel(const sim::Machine& machine, Device gpu)
      : device(gpu),
        weights(static_cast<float*>(machine.allocate(gpu, layers * layer * sizeof(float)))),
        gradients(static_cast<float*>(machine.allocate(gpu, layers * layer * sizeof(float)))) {}

  void visit_tensors(Visitor& visit) {
    visit.parameter("all", {weights, device, {layers, layer}},
                    {gradients, device, {layers, layer}});
  }
  TensorView gradient(int number) const { return {gradients + number * layer, device, {layer}}; }

  Device device;
  float* weights;
  float* gradients;
};

/// One rank, so that one thread can watch it.
struct LoneRank {
  static Options options_on(const sim::Machine& machine) {
    Options options;
    options.backend = machine.backend();
    options.log = nullptr;
    return options;
  }
  std::uint64_t reductions() const {
    machine.drain();
    return comm.report().operations - 1;
  }

  sim::Machine machine{"k80-x4"};
  Communicator comm = Communicator::all({0}, options_on(machine)).front();
  FlatModel model{machine, 0};
};

TEST_CASE("A bucket leaves once it is ready, in the order of the first backward", "[replica]") {
  LoneRank rank;
  Replica replica = replicate(rank.model, rank.comm, {FlatModel::layer * sizeof(float)});
  const auto after_each = [&](const std::vector<int>& order) {
    const std::uint64_t before = rank.reductions();
    std::vector<std::uint64_t> counts;
    for (const int layer : order) {
      replica.ready(rank.model.gradient(layer));
      counts.push_back(rank.reductions() - before);
    }
    replica.reduce_gradients();
    CHECK(rank.reductions() - before == 4);
    return counts;
  };
  using Counts = std::vector<std::uint64_t>;
  // Layer 3 is not used, and must not hold up the rest.
  CHECK(after_each({0, 2, 1}) == Counts{0, 0, 0});
  CHECK(after_each({0, 2, 1}) == Counts{1, 2, 3});
  CHECK(after_each({1, 2, 0, 3}) == Counts{0, 0, 3, 4});
}

TEST_CASE("A bucket waits for the caller's stream, and holds up none of its backward",
          "[replica]") {
  LoneRank rank;
  const sim::Machine& machine = rank.machine;
  ReplicaOptions options{FlatModel::layer * sizeof(float)};
  options.send_bfloat16 = true;
  options.wait = false;
  const Stream stream = machine.create_stream(0, false);
  Replica replica = replicate(rank.model, rank.comm, options, stream);
  replica.reduce_gradients(stream);
  float* const last = rank.model.gradients + 3 * FlatModel::layer;
  const float late = 257;  // It comes back as 256.
  machine.write(0, stream, last, &late, sizeof late, std::chrono::seconds(1));
  sim::Hold transfers = machine.hold(0, replica.stream());
  replica.ready(rank.model.gradient(3), stream);
  CHECK(machine.synchronize(0, stream));
  transfers.release();

  machine.write(0, stream, rank.model.gradients, &late, sizeof late, std::chrono::seconds(1));
  replica.reduce_gradients(stream);
  std::pair<float, float> seen;
  machine.enqueue(0, stream, [&] { seen = {*rank.model.gradients, *last}; });
  CHECK(machine.synchronize(0, stream));
  CHECK(seen == std::pair(256.0F, 256.0F));
}

TEST_CASE("A gradient's stream is waited for without overlap too", "[replica]") {
  LoneRank rank;
  ReplicaOptions options;
  options.overlap = false;
  const Stream side = rank.machine.create_stream(0, false);
  Replica replica = replicate(rank.model, rank.comm, options);
  const float late = 3;
  rank.machine.write(0, side, rank.model.gradients, &late, sizeof late, std::chrono::seconds(1));
  replica.ready(rank.model.gradients, side);
  replica.reduce_gradients();
  CHECK(*rank.model.gradients == late);
}

TEST_CASE("Buckets of another replica or another step are not averaged", "[replica]") {
  const bool other_step = GENERATE(false, true);
  Rig rig(sim::Machine("k80-x4"), {0, 1});
  const CommunicatorRig ranks(rig);
  Trainers first(ranks, {});
  Trainers second(ranks, {});
  CHECK_THAT(first.error_of<Mismatch>([&](Trainer& trainer, const Communicator& comm, Stream) {
    if (comm.rank() == 1 && other_step) trainer.replica().gather_parameters();
    (comm.rank() == 1 && !other_step ? second[1] : trainer).replica().reduce_gradients();
  }),
             ContainsSubstring("another replica or step"));
}

TEST_CASE("A failure holds up no backward pass, and lets no optimizer run", "[replica]") {
  const bool wait = GENERATE(true, false);
  Rig rig(sim::Machine("k80-x4"), {0, 1});
  Options impatient = CommunicatorRig::options_for(rig);
  impatient.error_grace = std::chrono::milliseconds(10);
  const CommunicatorRig ranks(rig, impatient);
  ReplicaOptions options = Trainer::options();
  options.wait = wait;
  Trainers trainers(ranks, options);
  trainers.train_until(1);
  Replica& replica = trainers[0].replica();
  for (const std::size_t layer : {5, 4, 2}) replica.ready(trainers[0].gradients[layer]);
  if (!wait) replica.reduce_gradients();
  bool updated = false;
  rig.machine()->enqueue(0, nullptr, [&] { updated = true; });
  ranks.handles()[1].abort();
  // Nothing releases a hold here, so one ends in a trap.
  rig.machine()->drain();
  CHECK(updated == wait);
  if (!wait) return;
  CHECK_THROWS_AS(replica.reduce_gradients(), Aborted);
}

TEST_CASE("Clipping returns the norm, and leaves gradients that are not finite", "[replica]") {
  LoneRank rank;
  Replica replica = replicate(rank.model, rank.comm);
  float* const gradients = rank.model.gradients;
  gradients[0] = 3;
  gradients[1000] = -4;
  CHECK(replica.clip_gradients(5) == 5);
  CHECK(replica.clip_gradients(2.5) == 5);
  rank.machine.drain();
  CHECK(std::pair(gradients[0], gradients[1000]) == std::pair(1.5F, -2.0F));
  gradients[1] = INFINITY;
  CHECK(std::isinf(replica.clip_gradients(1)));
  rank.machine.drain();
  CHECK(gradients[0] == 1.5F);
  CHECK(refusal([&] { replica.clip_gradients(NAN); }) == "max_norm");
}

TEST_CASE("A Replica refuses what would train on wrong bytes", "[replica]") {
  LoneRank rank;
  FlatModel& model = rank.model;
  const FlatModel before = model;
  Replica replica = replicate(model, rank.comm, Trainer::options(true, true));
  CHECK(refusal([&] { replica.ready(before.gradients); }, "rebound") == "gradient");
  CHECK(refusal([&] { replica.ready(before.gradient(0)); }, "rebound") == "gradient");
  CHECK(refusal([&] { replica.ready({model.gradients + 1000, 0, {25}}); }) == "gradient");
  replica.ready(model.gradient(1));
  CHECK(refusal([&] { replica.ready(model.gradients); }, "ready already") == "module.all.grad");
  replica.zero_gradients();
  replica.ready(model.gradient(1));
  replica.reduce_gradients();
  replica.ready(model.gradients);
  CHECK(refusal([&] { replica.zero_gradients(); }, "in flight") == "this rank");
  CHECK(refusal([&] { replica.gather_parameters(); }, "in flight") == "this rank");
  replica.reduce_gradients();

  float* const bound = std::exchange(model.gradients, before.gradients);
  CHECK(refusal([&] { replica.reduce_gradients(); }) == "module.all.grad");
  model.gradients = bound;
  float* const flat = std::exchange(model.weights, before.weights);
  model.weights[5] = 42;
  CHECK(refusal([&] { replica.gather_parameters(); }, "sync()") == "module.all");
  CHECK(refusal([&] { replica.shards(); }, "sync()") == "module.all");
  replica.sync();
  CHECK(std::pair(model.weights, flat[5]) == std::pair(flat, 42.0F));

  const std::vector<Tensor> state = replica.make_state();
  CHECK(refusal([&] { replica.gather_state({}); }, "1 shards") == "state");
  CHECK(refusal([&] { replica.gather_state({model.gradient(0)}); }) == "state[0]");
  CHECK(refusal([&] { replica.load_state(state, state); }, "[4, 256]") == "whole[0]");
  CHECK(refusal([&] { replica.sync(1); }) == "root");
  CHECK(refusal([&] { static_cast<void>(replica.shrink(0)); }) == "this Communicator");

  Replica moved = std::move(replica);
  // NOLINTNEXTLINE(bugprone-use-after-move)
  CHECK(refusal([&] { replica.zero_gradients(); }) == "this object");
  moved.ready(model.gradients);
  { const Replica last = std::move(moved); }
  CHECK_THROWS_AS(rank.comm.check(), Aborted);
}

TEST_CASE("A module that cannot be replicated is named, and no rank waits for it", "[replica]") {
  const auto refused = [](bool shard, const auto& visit, const char* words) {
    LoneRank rank;
    const FlatModel before = rank.model;
    std::string argument = refusal(
        [&] {
          static_cast<void>(replicate(described(rank.model, visit), rank.comm, {99, true, shard}));
        },
        words);
    CHECK(rank.model.gradients == before.gradients);
    CHECK_THROWS_AS(rank.comm.check(), Aborted);
    return argument;
  };
  CHECK(refused(
            false,
            [](FlatModel& m, Visitor& v) {
              v.buffer("b", {m.weights, 1, {4}});
            },
            "this rank on") == "module.b");
  CHECK(refused(
            false,
            [](FlatModel& m, Visitor& v) { v.buffer("b", TensorView(m.weights, 0, {4}, {2})); },
            "has gaps") == "module.b");
  CHECK(refused(
            false,
            [](FlatModel& m, Visitor& v) {
              v.parameter("w", {m.weights, 0, {4}}, TensorView(m.gradients, 0, DType::int32, {4}));
            },
            "floats") == "module.w.grad");
  CHECK(refused(
            false,
            [](FlatModel& m, Visitor& v) {
              v.parameter("w", {m.weights, 0, {4}}, m.gradient(0));
            },
            "did not keep") == "module.w.grad");
  CHECK(refused(
            true,
            [](FlatModel& m, Visitor& v) {
              v.parameter("w", {m.weights, 0, {4}}, {m.gradients, 0, {2, 2}});
            },
            "shards") == "module.w.grad");
  CHECK(refused(
            true,
            [](FlatModel& m, Visitor& v) {
              v.parameter("a", {m.weights, 0, {256}}, m.gradient(0));
              v.parameter("b", {m.weights, 0, {256}}, m.gradient(1));
            },
            "share memory") == "module.b.grad");
}

}  // namespace dp::test::replica_alone
