// Judges routes on the simulator's clock, since ranks that share a GPU say nothing about links.
// It takes every preset, and each file with the output of `nvidia-smi topo -m` that is named.

#include <filesystem>
#include <fstream>
#include <iostream>

#include "dp/replicator.hpp"
#include "dp/sim.hpp"
#include "dp/topology_text.hpp"
#include "modelled/bounds.hpp"
#include "modelled/choice_rows.hpp"
#include "table.hpp"

namespace dp::bench {
namespace {

constexpr std::uint64_t modelled_bytes = std::uint64_t{256} << 20;
constexpr double broadcast_allowance = 1.35;
constexpr double all_reduce_allowance = 1.6;

/// A machine that keeps time and moves no bytes, with NCCL left out.
class TimedMachine {
 public:
  explicit TimedMachine(const sim::Description& description)
      : machine_(timed(description)), replicator_(machine_.devices(), options()) {}

  int gpus() const { return machine_.gpu_count(); }
  const sim::Model& model() const { return machine_.model(); }
  Replicator& replicator() { return replicator_; }

  TensorList tensor_on_each() const {
    TensorList tensors;
    for (const Device device : machine_.devices()) {
      tensors.emplace_back(machine_.allocate(device, modelled_bytes), device, DType::float32,
                           Shape{modelled_bytes / sizeof(float)});
    }
    return tensors;
  }

  /// Throws unless it ran cleanly and the machine saw at least `copies` of the tensor arrive.
  double seconds(const Operation& operation, int copies) {
    operation.run();  // The first run uploads tables.
    const sim::Statistics before = machine_.statistics();
    operation.run();
    const sim::Statistics after = machine_.statistics();
    if (const Report report = replicator_.report(); report.fallback_count != 0) {
      throw std::runtime_error("dp fell back: " + report.fallbacks.back().reason);
    }
    if (!machine_.violations().empty()) throw std::runtime_error(machine_.violations().front());
    const std::uint64_t arrived =
        after.peer_bytes - before.peer_bytes + after.from_host_bytes - before.from_host_bytes;
    if (arrived < copies * modelled_bytes || after.bounced_bytes != 0 || after.nccl_bytes != 0) {
      throw std::runtime_error("peer copies and staging did not carry all the bytes");
    }
    return std::chrono::duration<double>(after.time - before.time).count();
  }

  std::string carriers() const {
    const Report report = replicator_.report();
    if (report[Transport::staged].bytes == 0) return "p2p";
    return report[Transport::p2p].bytes == 0 ? "staged" : "mixed";
  }

 private:
  static sim::Description timed(sim::Description description) {
    if (description.topology.gpus.size() == 1) throw Skip("one GPU has no route to judge");
    description.schedule = sim::Schedule::timed;
    description.move_bytes = false;
    return description;
  }
  Options options() const {
    Options chosen;
    chosen.backend = machine_.backend();
    chosen.transports = {Transport::p2p, Transport::staged};
    chosen.prove = false;
    chosen.verify_every = 0;
    return chosen;
  }

  sim::Machine machine_;
  Replicator replicator_;
};

/// `bound` is in bytes per second.
Result judged(const std::string& what, const std::string& machine, double seconds, double loop,
              double bound, double allowance, const std::string& note) {
  const double least = modelled_bytes / bound;
  const Line line{
      what + ", ms: " + figure(allowance) + " x the bound",
      machine,
      seconds * 1e3,
      loop * 1e3,
      allowance * least * 1e3,
      figure(seconds / least) + " x the bound of " + figure(bound / 1e9) + " GB/s, " + note};
  return {seconds * 1e6, {{"modelled_loop", loop * 1e6}, {"bound", least * 1e6}}, {line}};
}

Result modelled_broadcast(const sim::Description& description) {
  TimedMachine machine(description);
  const TensorList tensors = machine.tensor_on_each();
  std::vector<double> times;
  for (const TensorView& source : tensors) {
    times.push_back(machine.seconds(machine.replicator().prepare_broadcast(source, tensors),
                                    machine.gpus() - 1));
  }
  const auto root = static_cast<int>(std::max_element(times.begin(), times.end()) - times.begin());
  return judged("broadcast from the worst root", description.name, times[root],
                star_seconds(machine.model(), machine.gpus(), root, true, modelled_bytes),
                broadcast_bound(machine.model(), machine.gpus()), broadcast_allowance,
                machine.carriers() + ", root " + std::to_string(root));
}

Result modelled_all_reduce(const sim::Description& description, bool in_place) {
  TimedMachine machine(description);
  const int n = machine.gpus();
  const TensorList inputs = machine.tensor_on_each();
  const TensorList outputs = in_place ? inputs : machine.tensor_on_each();
  const double seconds =
      machine.seconds(machine.replicator().prepare_all_reduce(inputs, outputs), 2 * (n - 1));
  // The loop copies to the root and back, and is given its additions for free.
  const double loop = star_seconds(machine.model(), n, 0, false, modelled_bytes) +
                      star_seconds(machine.model(), n, 0, true, modelled_bytes);
  return judged(std::string("float32 all_reduce ") + (in_place ? "in place" : "out of place"),
                description.name, seconds, loop, all_reduce_bound(machine.model(), n),
                all_reduce_allowance, machine.carriers());
}

sim::Description read_machine(const std::filesystem::path& file) {
  std::ifstream text(file);
  if (!text) throw std::runtime_error("it cannot be opened");
  sim::Description description = sim::with_links(read_topology(text));
  description.name = file.stem().string();
  return description;
}

}  // namespace
}  // namespace dp::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  std::vector<dp::sim::Description> machines;
  for (const std::string& preset : dp::sim::preset_names())
    machines.push_back(dp::sim::preset(preset));
  for (int i = 1; i < argc; ++i) {
    try {
      if (argv[i][0] == '-') throw std::runtime_error("there is no such option");
      machines.push_back(dp::bench::read_machine(argv[i]));
    } catch (const std::exception& error) {
      std::cerr << "dp_bench_modelled: " << argv[i] << ": " << error.what() << '\n';
      return 1;
    }
  }
  dp::bench::Table table(
      "MODELLED on the simulator's clock, for 256 MiB; the baseline is the root-to-each loop");
  for (const dp::sim::Description& machine : machines) {
    table.add("modelled/broadcast/" + machine.name,
              [=] { return dp::bench::modelled_broadcast(machine); });
    table.add("modelled/all_reduce/" + machine.name,
              [=] { return dp::bench::modelled_all_reduce(machine, false); });
    table.add("modelled/all_reduce_in_place/" + machine.name,
              [=] { return dp::bench::modelled_all_reduce(machine, true); });
  }
  dp::bench::add_choice_rows(table);
  return table.run();
}
