#include "../tests/emulator/control.hpp"
#include "rows.hpp"

namespace dp::bench {
namespace {

using Cause = Fallback::Cause;

struct FaultCase {
  std::string fault;
  Transport first;  ///< The transport that carries a healthy call.
  Cause cause;
  Transport next;
};

Options options_for(const FaultCase& fault_case) {
  Options options;
  options.measure_budget = Duration::zero();  // The fault is meant for the first transport.
  options.verify_every = 1;  // Only a check finds a corrupt link, so DP_VERIFY must not count.
  options.transports.assign(
      std::find(all_transports.begin(), all_transports.end(), fault_case.first),
      all_transports.end());
  options.transfer_timeout = std::chrono::seconds(1);
  // Long enough for a healthy init, which the first construction of a process is slowest at.
  options.nccl_timeout = std::chrono::seconds(2);
  options.log = nullptr;
  // A child would not have the faults, which start in this process.
  options.child_prover.clear();
  return options;
}

/// A checked broadcast of 16 MiB between emulated devices, whose peer links start closed.
class Workload {
 public:
  Workload(Rig& rig, Transport first) {
    if (!emulator::is_loaded()) throw Skip("faults need the emulator; run ./dev bench");
    if (rig.shares_gpu()) throw Skip("faults need 4 devices");
    rig.require(first);
    rig.clear();
    tensors_ = store_.flat_on_each(rig.devices(), 16 * mib);
  }

  double broadcast(Replicator& replicator) const {
    const Expectation goal = Expectation::broadcast(singly(tensors_));
    goal.reset();
    const double time = time_of([&] { replicator.broadcast(tensors_[0], tensors_); });
    goal.check("dp");
    return time;
  }
  double broadcast_by(Replicator& replicator, Transport transport) const {
    const Report before = replicator.report();
    const double time = broadcast(replicator);
    check_carrier(before, replicator.report(), transport);
    return time;
  }

 private:
  TensorArena store_;
  TensorList tensors_;
};

Result fallback_result(const char* group, const FaultCase& fault_case, const Report& report,
                       double time, double healthy) {
  if (std::none_of(report.fallbacks.begin(), report.fallbacks.end(),
                   [&](const Fallback& fallback) { return fallback.cause == fault_case.cause; })) {
    throw std::runtime_error("the report has no " + std::string(to_string(fault_case.cause)));
  }
  const Line line{group,        fault_case.fault,
                  time / 1000,  healthy / 1000,
                  std::nullopt, "then " + std::string(to_string(fault_case.next))};
  return {time, {{"healthy", healthy}}, {line}};
}

/// NCCL is slow to start and to stop, so benchmarks with the same transports share the baseline.
using HealthyTimes = std::map<Transport, double>;

Result fallback_in_construction(Rig& rig, const FaultCase& fault_case, HealthyTimes& healthy) {
  const Workload workload(rig, fault_case.first);
  const emulator::ScopedFaults faults;
  std::unique_ptr<Replicator> replicator;
  const auto construct = [&](const Options& options) {
    replicator.reset();
    rig.clear();
    return time_of([&] { replicator = std::make_unique<Replicator>(rig.devices(), options); });
  };
  if (healthy.count(fault_case.first) == 0) {
    const Options options = options_for({"", fault_case.first, fault_case.cause, fault_case.next});
    construct(options);
    const double time = construct(options);
    workload.broadcast_by(*replicator, fault_case.first);
    replicator.reset();
    healthy[fault_case.first] = time;
  }
  faults.start(fault_case.fault.c_str());
  const double time = construct(options_for(fault_case));
  const Report report = replicator->report();
  workload.broadcast_by(*replicator, fault_case.next);
  return fallback_result(
      "one construction that falls back, ms, beside a healthy one; NCCL's timeout 2 s", fault_case,
      report, time, healthy[fault_case.first]);
}

Result fallback_in_call(Rig& rig, const FaultCase& fault_case) {
  const Workload workload(rig, fault_case.first);
  const emulator::ScopedFaults faults;
  Options options = options_for(fault_case);
  // Pinning can fail only in a call that is the first to need the ring.
  const bool first_call = fault_case.cause == Cause::staging_pageable;
  if (first_call) options.prove = false;

  Replicator replicator(rig.devices(), options);
  double healthy = workload.broadcast_by(replicator, fault_case.first);
  if (first_call) {
    replicator = Replicator(rig.devices(), options);
  } else {
    healthy = workload.broadcast_by(replicator, fault_case.first);
  }
  faults.start(fault_case.fault.c_str());
  const double time = workload.broadcast(replicator);
  const Report report = replicator.report();
  workload.broadcast_by(replicator, fault_case.next);
  return fallback_result(
      "one broadcast of 16 MiB that falls back, ms, beside a healthy one; timeout 1 s", fault_case,
      report, time, healthy);
}

}  // namespace

void add_fallback_rows(Table& table, Rig& rig) {
  constexpr Transport nccl = Transport::nccl;
  constexpr Transport p2p = Transport::p2p;
  constexpr Transport staged = Transport::staged;
  const auto healthy = std::make_shared<HealthyTimes>();
  for (const FaultCase& fault_case : {FaultCase{"nccl-init", nccl, Cause::nccl_init, p2p},
                                      {"nccl-init-hang", nccl, Cause::nccl_init, p2p},
                                      {"nccl-op", nccl, Cause::nccl_error, p2p},
                                      {"nccl-hang", nccl, Cause::nccl_timeout, p2p},
                                      {"peer-711", p2p, Cause::peer_refused, staged},
                                      {"peer-corrupt", p2p, Cause::peer_corrupt, staged}}) {
    table.add("fallback/construction/" + fault_case.fault, [&rig, fault_case, healthy] {
      return fallback_in_construction(rig, fault_case, *healthy);
    });
  }
  for (const FaultCase& fault_case : {FaultCase{"nccl-op", nccl, Cause::nccl_error, p2p},
                                      {"nccl-hang", nccl, Cause::nccl_timeout, staged},
                                      {"peer-corrupt", p2p, Cause::peer_corrupt, staged},
                                      {"no-pinned", staged, Cause::staging_pageable, staged}}) {
    table.add("fallback/call/" + fault_case.fault,
              [&rig, fault_case] { return fallback_in_call(rig, fault_case); });
  }
}

}  // namespace dp::bench
