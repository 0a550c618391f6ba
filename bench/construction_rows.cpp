#include "../tests/emulator/control.hpp"
#include "rows.hpp"

namespace dp::bench {
namespace {

constexpr double construction_budget_ms = 250;

/// Runs a broadcast too, to show that what was built works.
double construction_ms(Rig& rig, Transport first, const std::string& child,
                       const TensorList& tensors) {
  Options options;
  options.child_prover = child;
  options.measure_budget = Duration::zero();  // The rows named choice show what that takes.
  options.transports.assign(std::find(all_transports.begin(), all_transports.end(), first),
                            all_transports.end());
  rig.clear();
  std::unique_ptr<Replicator> replicator;
  const double time = time_of(
      [&] { replicator = std::make_unique<Replicator>(rig.devices(Rig::most_ranks), options); });
  const Report built = replicator->report();
  if (built.fallback_count != 0) {
    throw std::runtime_error("dp fell back: " + built.fallbacks.back().reason);
  }
  if (!built[first].available) throw Skip(built[first].reason);
  const Expectation goal = Expectation::broadcast(singly(tensors));
  goal.reset();
  replicator->broadcast(tensors[0], tensors);
  goal.check("dp");
  check_carrier(built, replicator->report(), first);
  return time / 1000;
}

/// NCCL connects on first use, so its init ends with its first collective.
double nccl_init_ms(Rig& rig, const TensorList& tensors) {
  rig.clear();
  std::optional<BareNccl> nccl;
  const TensorLists lists = singly(tensors);
  const double time = time_of([&] {
    nccl.emplace(rig.devices(Rig::most_ranks), false);
    nccl->broadcast(lists);
  });
  return time / 1000;
}

Result construction(Rig& rig, Transport first) {
  rig.require(first);
  const bool nccl = first == Transport::nccl;
  const bool shared = rig.shares_gpu(Rig::most_ranks);
  if (nccl && shared) throw Skip("8 ranks of NCCL on one GPU may run out of blocks and hang");
  TensorArena store;  // Its allocations create the contexts.
  const TensorList tensors = store.flat_on_each(rig.devices(Rig::most_ranks), mib);
  std::vector<double> ours;
  std::vector<double> theirs;
  for (int round = 0; round < 3; ++round) {
    if (nccl) theirs.push_back(nccl_init_ms(rig, tensors));
    ours.push_back(construction_ms(rig, first, "", tensors));
  }
  const char* gpus = emulator::is_loaded() ? "emulated devices" : "GPUs";
  Line line{std::string("construction for 8 ") + (shared ? "ranks on one GPU" : gpus) +
                ", ms: 250 + NCCL's own init (the first of three)",
            std::string(to_string(first)) + " first", median(ours)};
  if (nccl) line.baseline = median(theirs);
  line.target = construction_budget_ms + line.baseline.value_or(0);
  line.note = figure(ours.front());
  return {line.dp * 1000, {{"nccl_init", line.baseline.value_or(0) * 1000}}, {line}};
}

/// The command is named, so that the child also runs behind an NVSwitch, and its absence is an
/// error.
Result construction_with_child(Rig& rig, Transport first) {
  rig.require(first);
  if (rig.shares_gpu(Rig::most_ranks)) throw Skip("ranks on one GPU start no child");
  TensorArena store;
  const TensorList tensors = store.flat_on_each(rig.devices(Rig::most_ranks), mib);
  std::vector<double> with;
  std::vector<double> without;
  for (int round = 0; round < 3; ++round) {
    without.push_back(construction_ms(rig, first, "", tensors));
    with.push_back(construction_ms(rig, first, "dp", tensors));
  }
  const char* gpus = emulator::is_loaded() ? "emulated devices" : "GPUs";
  Line line{std::string("construction for 8 ") + gpus + " with a child process, ms, and without",
            std::string(to_string(first)) + " first", median(with)};
  line.baseline = median(without);
  return {line.dp * 1000, {{"without_child", median(without) * 1000}}, {line}};
}

}  // namespace

void add_construction_rows(Table& table, Rig& rig) {
  for (const Transport first : {Transport::p2p, Transport::nccl}) {
    table.add("construction/" + std::string(to_string(first)),
              [&rig, first] { return construction(rig, first); });
    table.add("construction/child/" + std::string(to_string(first)),
              [&rig, first] { return construction_with_child(rig, first); });
  }
}

}  // namespace dp::bench
