#include "rows.hpp"

namespace dp::bench {
namespace {

constexpr std::uint64_t operation_bytes = 64 * mib;

/// What any of the operations needs, on each rank.
struct Operands {
  TensorList inputs;
  TensorList outputs;
  TensorList parts;
};

using Trial = std::pair<Operation, Goal>;
using MakeTrial = Trial (*)(Replicator&, const Operands&);

const std::vector<std::pair<std::string, MakeTrial>>& trials() {
  static const std::vector<std::pair<std::string, MakeTrial>> all{
      {"broadcast",
       [](Replicator& r, const Operands& o) -> Trial {
         return {r.prepare_broadcast(o.inputs[0], o.inputs), Goal::broadcast(singly(o.inputs))};
       }},
      {"scatter",
       [](Replicator& r, const Operands& o) -> Trial {
         return {r.prepare_scatter(o.inputs[0], o.parts),
                 {in_parts({o.inputs[0]}), in_parts(o.parts)}};
       }},
      {"gather",
       [](Replicator& r, const Operands& o) -> Trial {
         return {r.prepare_gather(o.parts, o.outputs[0]),
                 {in_parts(o.parts), in_parts({o.outputs[0]})}};
       }},
      {"all_gather",
       [](Replicator& r, const Operands& o) -> Trial {
         return {r.prepare_all_gather(o.parts, o.outputs),
                 {in_parts(o.parts), Goal::broadcast(singly(o.outputs)).outputs}};
       }},
      {"reduce",
       [](Replicator& r, const Operands& o) -> Trial {
         return {r.prepare_reduce(o.inputs, o.outputs[0]),
                 Goal::sum(singly(o.inputs), singly({o.outputs[0]}))};
       }},
      {"all_reduce",
       [](Replicator& r, const Operands& o) -> Trial {
         return {r.prepare_all_reduce(o.inputs, o.outputs),
                 Goal::sum(singly(o.inputs), singly(o.outputs))};
       }},
      {"all_reduce_in_place",
       [](Replicator& r, const Operands& o) -> Trial {
         return {r.prepare_all_reduce(o.inputs), Goal::sum(singly(o.inputs), singly(o.inputs))};
       }},
      {"reduce_scatter",
       [](Replicator& r, const Operands& o) -> Trial {
         return {r.prepare_reduce_scatter(o.inputs, o.parts),
                 {Goal::sum(singly(o.inputs), {}).inputs, in_parts(o.parts)}};
       }},
  };
  return all;
}

/// The loop that people write: a peer copy from the first tensor to each of the others.
Side root_to_each(const TensorList& tensors) {
  std::vector<Lane> lanes;
  for (std::size_t i = 1; i < tensors.size(); ++i) lanes.emplace_back(tensors[i].device());
  return {"loop", Goal::broadcast(singly(tensors)), [tensors, lanes] {
            const TensorView& root = tensors[0];
            for (std::size_t i = 1; i < tensors.size(); ++i) {
              must(
                  cudaMemcpyPeerAsync(tensors[i].data(), tensors[i].device().ordinal(), root.data(),
                                      root.device().ordinal(), root.bytes(), lanes[i - 1].stream()),
                  "cudaMemcpyPeerAsync");
            }
            for (const Lane& lane : lanes) lane.finish();
          }};
}

Result forced_operation(Rig& rig, Transport transport, const std::string& name, MakeTrial make) {
  Replicator& replicator = rig.replicator({transport});
  const DeviceList& ranks = replicator.devices();
  Store store;
  const Operands operands{
      store.flat_on_each(ranks, operation_bytes, DType::float32),
      store.flat_on_each(ranks, operation_bytes, DType::float32),
      store.flat_on_each(ranks, operation_bytes / ranks.size(), DType::float32)};
  const Trial trial = make(replicator, operands);
  Result result =
      race_on(replicator, transport,
              {{"dp", trial.second, [&] { trial.first.run(); }}, root_to_each(operands.outputs)});
  result.lines.push_back({"64 MiB of float32 over " + std::string(to_string(transport)) +
                              ", us, beside peer copies of it from the root to each",
                          name, result.microseconds, time_in(result, "loop")});
  return result;
}

/// Leaves no line in the table: dp_bench_plot draws these from the JSON output.
Result sweep_point(Rig& rig, Transport transport, std::uint64_t bytes) {
  Replicator& replicator = rig.replicator({transport});
  Store store;
  const TensorList tensors = store.flat_on_each(replicator.devices(), bytes);
  const Operation operation = replicator.prepare_broadcast(tensors[0], tensors);
  Result result = race_on(
      replicator, transport,
      {{"dp", Goal::broadcast(singly(tensors)), [&] { operation.run(); }}, root_to_each(tensors)});
  result.counters.emplace_back("bytes", static_cast<double>(bytes));
  return result;
}

}  // namespace

void add_operation_rows(Table& table, Rig& rig) {
  for (const Transport transport : all_transports) {
    const std::string prefix = "/" + std::string(to_string(transport)) + "/";
    for (const auto& trial : trials()) {
      table.add("operation" + prefix + trial.first, [&rig, transport, trial] {
        return forced_operation(rig, transport, trial.first, trial.second);
      });
    }
    for (std::uint64_t bytes = kib; bytes <= gib; bytes *= 4) {
      table.add("sweep" + prefix + size_name(bytes),
                [&rig, transport, bytes] { return sweep_point(rig, transport, bytes); });
    }
  }
}

}  // namespace dp::bench
