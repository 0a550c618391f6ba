// A Communicator's calls, beside NCCL's on the same streams and beside a Replicator's.

#include <algorithm>

#include "graphs.hpp"
#include "rows.hpp"

namespace dp::bench {
namespace {

/// What one benchmark works on.
struct StreamCase {
  CollectiveKind kind;
  std::uint64_t bytes;
  bool in_place = false;

  Collective on(const StreamRig& rig) const { return {rig.devices(), kind, bytes, in_place}; }
  std::string name(const char* gap = " ") const {
    return std::string(in_place ? "in_place" : name_of(kind)) + gap + size_name(bytes);
  }
  /// Enough calls to hide the first launch and the last wait.
  Batch batch(bool in_graph = false) const {
    const std::uint64_t calls =
        bytes >= 64 * mib ? 1 : std::clamp<std::uint64_t>(4 * mib / bytes, 4, 50);
    return {static_cast<int>(calls), in_graph ? 4 : 0};
  }
};

/// dp's own kernels, which always check, beside NCCL. The line has no target yet.
Result beside_nccl(StreamRig& rig, StreamCase what, Transport transport, bool in_graph,
                   const std::string& group) {
  const Collective work = what.on(rig);
  Result result =
      rig.compare({rig.with_dp("dp", work, transport), rig.with_nccl(work)}, what.batch(in_graph));
  result.lines.push_back({group, what.name(), result.microseconds, time_in(result, "nccl")});
  return result;
}

Result small_calls(StreamRig& rig, StreamCase what, bool in_graph) {
  Result result = beside_nccl(rig, what, Transport::p2p, in_graph,
                              in_graph ? "small calls in a graph, us: 2.5 x as fast as NCCL"
                                       : "small eager calls, us: 2 x as fast as NCCL");
  result.lines[0].target = time_in(result, "nccl") / (in_graph ? 2.5 : 2);
  return result;
}

Result piece_calls(StreamRig& rig, StreamCase what) {
  Result result = beside_nccl(rig, what, Transport::p2p, false,
                              "pieces, always checked, us: up to 16 MiB, 1.25 x NCCL + 5");
  if (what.bytes <= 16 * mib) result.lines[0].target = 1.25 * time_in(result, "nccl") + 5;
  return result;
}

Result host_calls(StreamRig& rig, StreamCase what) {
  // Eager calls this small would time the launches, and not the way through the host.
  const bool in_graph = what.bytes <= 256 * kib;
  Result result =
      beside_nccl(rig, what, Transport::staged, in_graph,
                  "host only, checked, us: 1.05 x NCCL's SHM transport; at 4 KiB 1.5 x as fast");
  const double nccl = time_in(result, "nccl");
  result.lines[0].target = what.bytes == 4 * kib ? nccl / 1.5 : 1.05 * nccl;
  result.lines[0].note = in_graph ? "graph" : "";
  return result;
}

/// What checks may cost: a read of every input and output, and in place one copy.
Contender cost_of_checks(StreamRig& rig, Collective& work, StreamCase what) {
  const TensorList copies =
      what.in_place ? work.arena.flat_on_each(rig.devices(), what.bytes) : TensorList{};
  return {"reads", {}, [&work, copies, streams = rig.streams()] {
            for (std::size_t rank = 0; rank < streams.size(); ++rank) {
              const auto read = [&](const TensorView& tensor) {
                must(launch_read(tensor.data(), tensor.bytes(), streams[rank]), "the read kernel");
              };
              const TensorView& output = work.outputs[rank];
              use(output.device());
              if (work.kind != CollectiveKind::broadcast || rank == 0) read(work.inputs[rank]);
              read(output);
              if (copies.empty()) continue;
              must(cudaMemcpyAsync(copies[rank].data(), output.data(), output.bytes(),
                                   cudaMemcpyDeviceToDevice, streams[rank]),
                   "cudaMemcpyAsync");
            }
          }};
}

Result large_calls(StreamRig& rig, StreamCase what) {
  Collective work = what.on(rig);
  // Sums in place would grow until they overflowed, which NCCL's guard cannot check.
  Result result = rig.compare(
      {rig.with_dp("dp", work, Transport::nccl, false),
       rig.with_dp("checked", work, Transport::nccl), rig.with_dp("pieces", work, Transport::p2p),
       rig.with_nccl(work), cost_of_checks(rig, work, what)},
      what.batch(), what.in_place ? After::reset : After::itself);
  const double unchecked = result.microseconds;
  const double pieces = time_in(result, "pieces");
  const double nccl = time_in(result, "nccl");
  result.lines = {
      {"large calls, best route, unchecked, us: 1.15 x NCCL (each route's time)", what.name(),
       std::min(unchecked, pieces), nccl, 1.15 * nccl,
       "nccl " + figure(unchecked) + ", pieces " + figure(pieces)},
      {"checked nccl route, us: unchecked + a read of input and output + in place a copy",
       what.name(), time_in(result, "checked"), unchecked, unchecked + time_in(result, "reads")}};
  return result;
}

Result blocks_used(StreamRig& rig, StreamCase what) {
  const Collective work = what.on(rig);
  const std::vector<Contender> both{rig.with_dp("dp", work, Transport::p2p), rig.with_nccl(work)};
  Result result = rig.compare(both);
  for (const Contender& each : both) {
    result.counters.emplace_back(each.name + "_blocks",
                                 Graphs(rig.devices(), rig.streams(), each.enqueue).most_blocks());
  }
  result.lines.push_back({"SMs for each rank, as the blocks of dp's own kernel, beside NCCL's",
                          what.name(), time_in(result, "dp_blocks"),
                          time_in(result, "nccl_blocks")});
  return result;
}

/// A Replicator's checked calls with the default options, which give small reductions to the
/// kernels, beside those of one that may use only NCCL and one that may use only peer copies.
Result blocking_calls(Rig& shared, StreamRig& rig, StreamCase what) {
  const Collective work = what.on(rig);
  rig.require_nccl();
  const auto side = [&](const char* name, std::optional<Transport> transport) {
    const Operation operation = work.prepare(shared.replicator({transport, rig.ranks(), 1}));
    return Side{name, work.expectation, [operation] { operation.run(); }};
  };
  Result result = compare(
      {side("dp", std::nullopt), side("nccl", Transport::nccl), side("copies", Transport::p2p)},
      what.in_place ? After::reset : After::itself);
  const Report report = shared.replicator({std::nullopt, rig.ranks(), 1}).report();
  result.lines.push_back(
      {"a blocking call, checked, us: by default, beside over NCCL (the route; by copies)",
       what.name(), result.microseconds, time_in(result, "nccl"), std::nullopt,
       report.last_route + "; " + figure(time_in(result, "copies"))});
  return result;
}

/// The first time in the result is the default's, and the others are those of forced transports.
Result against_best_forced(Result result, const char* calls, StreamCase what,
                           const Report& report) {
  if (report.fallback_count != 0)
    throw std::runtime_error("dp fell back: " + report.fallbacks.back().reason);
  std::string best(to_string(all_transports[0]));
  for (const Transport transport : all_transports) {
    const std::string name(to_string(transport));
    if (time_in(result, name) < time_in(result, best)) best = name;
  }
  result.lines.push_back(
      {std::string(calls) + " by default, checked, us: 1.1 x the best forced transport",
       what.name(), result.microseconds, time_in(result, best), 1.1 * time_in(result, best),
       report.last_route + ", against " + best + "; timing " + report.measurement_summary});
  return result;
}

Result stream_choice(StreamRig& rig, StreamCase what) {
  const Collective work = what.on(rig);
  std::vector<Contender> contenders{rig.with_dp("dp", work, std::nullopt)};
  for (const Transport transport : all_transports) {
    contenders.push_back(rig.with_dp(std::string(to_string(transport)), work, transport));
    // Where NCCL comes first, smaller calls still go as packets and pieces.
    if (transport == Transport::nccl) contenders.back().transport.reset();
  }
  Result result = rig.compare(contenders, what.batch());
  return against_best_forced(std::move(result), "stream-ordered calls", what,
                             contenders[0].ranks[0].report());
}

Result blocking_choice(Rig& shared, StreamRig& rig, StreamCase what) {
  const Collective work = what.on(rig);
  rig.require_nccl();
  std::vector<Side> sides;
  const auto add = [&](const std::string& name, std::optional<Transport> transport) {
    const Operation operation = work.prepare(shared.replicator({transport, rig.ranks(), 1}));
    sides.push_back({name, work.expectation, [operation] { operation.run(); }});
  };
  add("dp", std::nullopt);
  for (const Transport transport : all_transports)
    add(std::string(to_string(transport)), transport);
  Result result = compare(sides);
  return against_best_forced(std::move(result), "blocking calls", what,
                             shared.replicator({std::nullopt, rig.ranks(), 1}).report());
}

using StreamMeasure = std::function<Result(StreamRig&, StreamCase)>;

void add_stream_case(Table& table, StreamRig& rig, const std::string& section, StreamCase what,
                     const StreamMeasure& measure) {
  table.add(rig.row_name(section + "/" + what.name("/")),
            [&rig, what, measure] { return measure(rig, what); });
}

void add_every_kind(Table& table, StreamRig& rig, const std::string& section,
                    const std::vector<std::uint64_t>& sizes, const StreamMeasure& measure) {
  for (const CollectiveKind kind : {CollectiveKind::all_reduce, CollectiveKind::broadcast,
                                    CollectiveKind::all_gather, CollectiveKind::reduce_scatter}) {
    for (const std::uint64_t bytes : sizes) {
      add_stream_case(table, rig, section, {kind, bytes}, measure);
    }
  }
}

void add_choice_rows(Table& table, Rig& shared, StreamRig& rig, const std::string& section) {
  const std::vector<std::uint64_t> sizes{4 * kib,  32 * kib, 256 * kib, 3 * mib,
                                         24 * mib, 64 * mib, 256 * mib};
  add_every_kind(table, rig, section + "/stream", sizes, stream_choice);
  add_every_kind(
      table, rig, section + "/blocking", sizes,
      [&shared](StreamRig& on, StreamCase what) { return blocking_choice(shared, on, what); });
}

}  // namespace

void add_stream_rows(Table& table, Rig& shared, StreamRig& rig) {
  // Short eager calls come first, since NCCL launches more slowly once it has been captured.
  add_every_kind(table, rig, "eager", {4 * kib, 16 * kib},
                 [](StreamRig& on, StreamCase what) { return small_calls(on, what, false); });
  add_every_kind(table, rig, "pieces", {64 * kib, mib, 16 * mib, 64 * mib}, piece_calls);
  add_every_kind(table, rig, "graph", {4 * kib, 16 * kib},
                 [](StreamRig& on, StreamCase what) { return small_calls(on, what, true); });
  for (const std::uint64_t bytes : {4 * kib, mib, 64 * mib}) {
    add_stream_case(table, rig, "sms", {CollectiveKind::all_reduce, bytes}, blocks_used);
  }
  for (const std::uint64_t bytes : {4 * kib, 256 * kib, 4 * mib, 16 * mib}) {
    for (const StreamCase& each : {StreamCase{CollectiveKind::all_reduce, bytes},
                                   StreamCase{CollectiveKind::all_reduce, bytes, true},
                                   StreamCase{CollectiveKind::reduce_scatter, bytes}}) {
      add_stream_case(table, rig, "blocking", each, [&shared](StreamRig& on, StreamCase what) {
        return blocking_calls(shared, on, what);
      });
    }
  }
  add_overlap_rows(table, rig);
  add_training_rows(table, rig);
  add_every_kind(table, rig, "large", {64 * mib, 256 * mib}, large_calls);
  add_stream_case(table, rig, "large", {CollectiveKind::all_reduce, 256 * mib, true}, large_calls);
  add_choice_rows(table, shared, rig, "choice");
}

void add_stream_host_rows(Table& table, Rig& shared, StreamRig& rig) {
  add_every_kind(table, rig, "host", {4 * kib, 16 * kib, 256 * kib, 4 * mib, 64 * mib, 256 * mib},
                 host_calls);
  add_choice_rows(table, shared, rig, "host-choice");
}

}  // namespace dp::bench
