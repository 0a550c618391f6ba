#include <cstdlib>
#include <gsl/util>

#include "rows.hpp"
#include "shared_library.hpp"

namespace dp::bench {
namespace {

/// From beside this program. It is loaded privately, so the real NCCL's calls do not reach it.
detail::gpu::Nccl load_shim() {
  const detail::gpu::SharedLibrary library("libdp_nccl.so");
  detail::gpu::Nccl api;
  if (library && library.find("ncclGetUniqueId", api.get_unique_id) &&
      library.find("ncclCommInitRankConfig", api.init_rank) &&
      library.find("ncclCommAbort", api.abort) && library.find("ncclGroupStart", api.group_start) &&
      library.find("ncclGroupEnd", api.group_end) && library.find("ncclBroadcast", api.broadcast) &&
      library.find("ncclAllReduce", api.all_reduce)) {
    return api;
  }
  throw std::runtime_error(dlerror());
}

/// In blocking mode NCCL is its only transport, so that a fallback is an error and not a figure.
BareNccl through_shim(const DeviceList& ranks, const std::string& mode) {
  static const detail::gpu::Nccl api = load_shim();
  const char* set = std::getenv("DP_TRANSPORTS");
  const std::string former = set != nullptr ? set : "";
  const auto restore = gsl::finally([&] { setenv("DP_TRANSPORTS", former.c_str(), 1); });
  if (mode == "blocking") setenv("DP_TRANSPORTS", "nccl", 1);
  setenv("DP_NCCL_MODE", mode.c_str(), 1);
  return {api, ranks, true};
}

/// The same calls through both. Also counts how long each keeps the calling thread.
Result compare_shim(Rig& rig, const std::string& mode, const Expectation& expectation,
                    const std::function<void(BareNccl&)>& calls, After after = After::itself) {
  rig.replicator({Transport::nccl});  // Skips where NCCL cannot join these ranks.
  BareNccl& real = rig.bare_nccl(true);
  BareNccl shim = through_shim(rig.devices(), mode);
  std::vector<double> held_by_shim;
  std::vector<double> held_by_real;
  const auto run = [&](BareNccl& nccl, std::vector<double>& held) {
    calls(nccl);
    held.push_back(nccl.microseconds_in_group());
  };
  Result result = compare({{"dp", expectation, [&] { run(shim, held_by_shim); }},
                           {"nccl", expectation, [&] { run(real, held_by_real); }}},
                          after);
  result.counters.emplace_back("dp_held", median(held_by_shim));
  result.counters.emplace_back("nccl_held", median(held_by_real));
  return result;
}

Line held_line(const Result& result, const std::string& mode, const std::string& name) {
  return {mode + " shim, us until ncclGroupEnd returns: against NCCL, which only enqueues", name,
          time_in(result, "dp_held"), time_in(result, "nccl_held")};
}

/// Much of either side's time is the host's, and so depends on what its caches hold.
Result shim_model(Rig& rig, const std::string& mode, const Model& model, After after) {
  TensorArena arena;
  const TensorLists tensors = arena.list_on_each(rig.devices(), model.forms);
  Result result = compare_shim(
      rig, mode, Expectation::broadcast(tensors), [&](BareNccl& nccl) { nccl.broadcast(tensors); },
      after);
  const double real = time_in(result, "nccl");
  const bool cold = after == After::another_side;
  Line line{mode + " shim, us for a group of per-tensor broadcasts, " + (cold ? "cold" : "warm") +
                ": against the same calls to NCCL",
            model.name, result.microseconds, real};
  if (model.name == "resnet50") {
    line.target = real / 1.7;
    line.note = "must be 1.7 x as fast";
  }
  result.lines = {line};
  if (cold) result.lines.push_back(held_line(result, mode, model.name));
  return result;
}

Result shim_all_reduce(Rig& rig, const std::string& mode, std::uint64_t bytes) {
  TensorArena arena;
  const TensorList inputs = arena.flat_on_each(rig.devices(), bytes, DType::float32);
  const TensorList outputs = arena.flat_on_each(rig.devices(), bytes, DType::float32);
  Result result = compare_shim(rig, mode, Expectation::sum(singly(inputs), singly(outputs)),
                               [&](BareNccl& nccl) { nccl.all_reduce(inputs, outputs); });
  result.lines = {{mode + " shim, us for one all-reduce: against the same call to NCCL",
                   size_name(bytes), result.microseconds, time_in(result, "nccl")},
                  held_line(result, mode, "all-reduce of " + size_name(bytes))};
  if (mode == "stream" && bytes == 4 * kib) result.lines[0].target = time_in(result, "nccl");
  return result;
}

Result shim_threads(Rig& rig, const std::string& mode, std::uint64_t bytes) {
  constexpr int times = 100;  // Enough to hide the start of the threads.
  TensorArena arena;
  const TensorList inputs = arena.flat_on_each(rig.devices(), bytes, DType::float32);
  const TensorList outputs = arena.flat_on_each(rig.devices(), bytes, DType::float32);
  Result result =
      compare_shim(rig, mode, Expectation::sum(singly(inputs), singly(outputs)),
                   [&](BareNccl& nccl) { nccl.all_reduce_on_threads(inputs, outputs, times); });
  result.counters.resize(2);  // There is no group to be held in.
  result.lines = {{mode + " shim, us for an all-reduce from a thread per rank: against NCCL",
                   size_name(bytes), result.microseconds / times, time_in(result, "nccl") / times}};
  if (mode == "stream" && bytes == 4 * kib) result.lines[0].target = result.lines[0].baseline;
  return result;
}

}  // namespace

void add_shim_rows(Table& table, Rig& rig, const std::vector<Model>& models) {
  for (const std::string mode : {"blocking", "stream"}) {
    const std::string prefix = mode == "blocking" ? "shim/" : "shim/stream/";
    for (const Model& model : models) {
      table.add(prefix + "model/" + model.name,
                [&, mode] { return shim_model(rig, mode, model, After::itself); });
      table.add(prefix + "model_cold/" + model.name,
                [&, mode] { return shim_model(rig, mode, model, After::another_side); });
    }
    for (const std::uint64_t bytes : {4 * kib, 64 * mib}) {
      table.add(prefix + "all_reduce/" + size_name(bytes),
                [&rig, mode, bytes] { return shim_all_reduce(rig, mode, bytes); });
      table.add(prefix + "threads/" + size_name(bytes),
                [&rig, mode, bytes] { return shim_threads(rig, mode, bytes); });
    }
  }
}

}  // namespace dp::bench
