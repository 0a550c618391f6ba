#include "modelled/choice_rows.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include "dp/communicator.hpp"
#include "dp/detail/api/make_collective.hpp"
#include "dp/sim.hpp"

namespace dp::bench {
namespace {

using detail::CollectiveKind;

constexpr double choice_allowance = 1.1;

/// One kind and size of call. dp measures none of the sizes here, so it has to estimate.
struct CallKey {
  CollectiveKind kind;
  std::uint64_t bytes;
  int root;

  friend bool operator<(const CallKey& a, const CallKey& b) {
    return std::tie(a.kind, a.bytes, a.root) < std::tie(b.kind, b.bytes, b.root);
  }
};
using CallTimes = std::map<CallKey, double>;

/// A broadcast comes from both ends of the slow link, and from a third GPU.
std::vector<CallKey> calls_of(std::initializer_list<CollectiveKind> kinds,
                              gsl::span<const std::uint64_t> sizes, int gpus) {
  std::vector<CallKey> calls;
  for (const CollectiveKind kind : kinds) {
    for (int root = 0; root < (kind == CollectiveKind::broadcast ? std::min(gpus, 3) : 1); ++root) {
      for (const std::uint64_t bytes : sizes) calls.push_back({kind, bytes, root});
    }
  }
  return calls;
}

struct Impairment {
  std::string preset;
  sim::FaultKind kind;
  double slowdown;
};

/// A slow link is that of GPUs 0 and 1, which every preset has and NCCL's ring uses.
sim::Machine impaired_machine(const Impairment& impairment, bool for_streams) {
  sim::Description description = sim::preset(impairment.preset);
  description.schedule = sim::Schedule::timed;
  if (for_streams) description.largest_kernel_sample = UINT64_MAX;
  sim::Fault fault;
  fault.kind = impairment.kind;
  fault.slowdown = impairment.slowdown;
  if (fault.kind == sim::FaultKind::peer_slow) {
    fault.a = 0;
    fault.b = 1;
  }
  sim::Machine machine(description);
  machine.inject(fault);
  return machine;
}

/// No transport is forced if `first` is empty.
Options options_with(const sim::Machine& machine, std::optional<Transport> first) {
  Options options;
  options.backend = machine.backend();
  options.log = nullptr;
  if (first) options.transports = {*first};
  if (first && first != Transport::staged) options.transports.push_back(Transport::staged);
  return options;
}

/// A call's tensors on every rank, which hold zeros as far as a call with real bytes reads them.
class CallTensors {
 public:
  CallTensors(const sim::Machine& machine, std::uint64_t most, std::uint64_t zeroed)
      : ranks_(machine.gpu_count()) {
    for (const Device device : machine.devices()) {
      inputs_.push_back(static_cast<std::byte*>(machine.allocate(device, most)));
      outputs_.push_back(static_cast<std::byte*>(machine.allocate(device, most)));
      std::fill_n(inputs_.back(), zeroed, std::byte{});
    }
  }

  TensorList inputs(CallKey key) const {
    return views(inputs_, key.bytes, key.kind == CollectiveKind::all_gather);
  }
  TensorList outputs(CallKey key) const {
    return views(outputs_, key.bytes, key.kind == CollectiveKind::reduce_scatter);
  }

 private:
  TensorList views(const std::vector<std::byte*>& memory, std::uint64_t bytes, bool share) const {
    const auto elements = static_cast<std::int64_t>(bytes / sizeof(float) / ranks_);
    TensorList list;
    for (int rank = 0; rank < ranks_; ++rank)
      list.emplace_back(memory[rank], rank, DType::float32, Shape{elements * (share ? 1 : ranks_)});
    return list;
  }

  int ranks_;
  std::vector<std::byte*> inputs_;
  std::vector<std::byte*> outputs_;
};

template <class Run>
double second_run_seconds(const sim::Machine& machine, Run run) {
  run();
  const Duration before = machine.now();
  run();
  if (!machine.violations().empty()) throw std::runtime_error(machine.violations().front());
  return std::chrono::duration<double>(machine.now() - before).count();
}

void require_no_fallback(const Report& report) {
  if (report.fallback_count != 0)
    throw std::runtime_error("dp fell back: " + report.fallbacks.back().reason);
}

/// It uses a Replicator's Engine, so that checked calls of 256 MiB need not really move bytes.
CallTimes blocking_times(const Impairment& impairment, std::optional<Transport> first) {
  constexpr std::array<std::uint64_t, 5> sizes{16 << 10, 700 << 10, 5 << 20, 24 << 20, 256 << 20};
  const sim::Machine machine = impaired_machine(impairment, false);
  const auto engine = detail::Engine::start(machine.devices(), options_with(machine, first));
  const CallTensors tensors(machine, sizes.back(), 0);
  CallTimes times;
  for (const CallKey& key : calls_of({CollectiveKind::broadcast, CollectiveKind::all_gather,
                                      CollectiveKind::all_reduce, CollectiveKind::reduce_scatter},
                                     sizes, machine.gpu_count())) {
    const TensorList inputs = tensors.inputs(key);
    const TensorList outputs = tensors.outputs(key);
    detail::Call call;
    call.kind = key.kind;
    call.inputs =
        key.kind == CollectiveKind::broadcast ? detail::Tensors(inputs[key.root]) : inputs;
    call.outputs = outputs;
    detail::Engine::Prepared prepared{make_collective(detail::CallContext(*engine), call)};
    engine->prepare(prepared);
    detail::Executable& checked = prepared.cached.back().executable;
    checked.ignore_checks();
    times[key] = second_run_seconds(machine, [&] {
      const detail::Monitor::Scope scope(
          engine->driver(),
          checked.plan().by_kernels ? detail::Phase::setup : detail::Phase::timing, "benchmark");
      engine->run(prepared);
    });
  }
  require_no_fallback(engine->report());
  return times;
}

/// The simulator runs these kernels word by word, so the largest call is just one that NCCL takes.
CallTimes stream_times(const Impairment& impairment, std::optional<Transport> first) {
  constexpr std::array<std::uint64_t, 3> sizes{8 << 10, 700 << 10, 17 << 20};
  const sim::Machine machine = impaired_machine(impairment, true);
  const std::vector<Communicator> handles =
      Communicator::all(machine.devices(), options_with(machine, first));
  const CallTensors tensors(machine, sizes.back(), sizes.back());
  CallTimes times;
  for (const CallKey& key : calls_of({CollectiveKind::broadcast, CollectiveKind::all_reduce}, sizes,
                                     machine.gpu_count())) {
    const TensorList inputs = tensors.inputs(key);
    times[key] = second_run_seconds(machine, [&] {
      for (const Communicator& each : handles) {
        const TensorView& tensor = inputs[each.rank()];
        key.kind == CollectiveKind::broadcast ? each.broadcast(tensor, key.root)
                                              : each.all_reduce(tensor, Reduction::sum);
      }
      for (const Communicator& each : handles) each.synchronize();
    });
  }
  require_no_fallback(handles[0].report());
  return times;
}

/// The line is for the call in which the default does worst.
Result judge_choice(const std::string& calls, const Impairment& impairment,
                    CallTimes (*times_of)(const Impairment&, std::optional<Transport>)) {
  const CallTimes chosen = times_of(impairment, std::nullopt);
  std::map<CallKey, std::pair<double, Transport>> best;
  for (const Transport transport : all_transports) {
    for (const auto& [key, seconds] : times_of(impairment, transport)) {
      auto& own = best.try_emplace(key, seconds, transport).first->second;
      own = std::min(own, std::pair(seconds, transport));
    }
  }
  const auto ratio = [&](const auto& entry) { return entry.second / best.at(entry.first).first; };
  const auto worst = std::max_element(chosen.begin(), chosen.end(),
                                      [&](auto& a, auto& b) { return ratio(a) < ratio(b); });
  const auto& [forced, transport] = best.at(worst->first);
  const Line line{calls + " under " + std::string(to_string(impairment.kind)) +
                      ", us of the worst call: 1.1 x the baseline, the best forced transport",
                  impairment.preset + " " + std::to_string(std::lround(impairment.slowdown)) + "x",
                  worst->second * 1e6,
                  forced * 1e6,
                  choice_allowance * forced * 1e6,
                  figure(ratio(*worst)) + " x " + std::string(to_string(transport)) + ", " +
                      std::string(name_of(worst->first.kind)) + " of " +
                      std::to_string(worst->first.bytes >> 10) + " KiB" +
                      (worst->first.kind == CollectiveKind::broadcast
                           ? " from " + std::to_string(worst->first.root)
                           : "")};
  return {worst->second * 1e6, {{"modelled_best_forced", forced * 1e6}}, {line}};
}

}  // namespace

void add_choice_rows(Table& table) {
  for (const std::string& preset : sim::preset_names()) {
    const std::size_t gpus = sim::preset(preset).topology.gpus.size();
    if (gpus == 1) continue;
    const std::vector<Impairment> impairments{{preset, sim::FaultKind::peer_slow, 2},
                                              {preset, sim::FaultKind::peer_slow, 5},
                                              {preset, sim::FaultKind::peer_slow, 20},
                                              {preset, sim::FaultKind::host_slow, 6}};
    for (const Impairment& each : impairments) {
      const std::string name = preset + "/" + std::string(to_string(each.kind)) + "/" +
                               std::to_string(std::lround(each.slowdown));
      table.add("choice/blocking/" + name,
                [=] { return judge_choice("blocking calls", each, blocking_times); });
      // With more GPUs, each of these rows would take minutes.
      if (gpus > 4) continue;
      table.add("choice/stream/" + name,
                [=] { return judge_choice("stream-ordered calls", each, stream_times); });
    }
  }
}

}  // namespace dp::bench
