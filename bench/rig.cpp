#include "rig.hpp"

#include <cstdlib>

#include "../tests/emulator/control.hpp"
#include "dp/backend.hpp"
#include "dp/detail/links/link_table.hpp"
#include "dp/devices.hpp"

namespace dp::bench {

Rig::Rig() : gpus_(device_count()), emulated_(emulator::is_loaded()) {}

DeviceList Rig::devices(int count) const {
  DeviceList list;
  for (int rank = 0; rank < count; ++rank)
    list.emplace_back(shares_gpu() || shares_gpu(count) ? 0 : rank);
  return list;
}

std::string Rig::describe(int count) const {
  cudaDeviceProp properties{};
  must(cudaGetDeviceProperties(&properties, 0), "cudaGetDeviceProperties");
  const std::string name = properties.name;
  const std::string one_gpu = " one " + name + "; no figure is of a link between GPUs";
  if (emulated_) return "devices emulated on" + one_gpu;
  const std::string ranks = std::to_string(count);
  if (shares_gpu() || shares_gpu(count)) return ranks + " ranks sharing" + one_gpu;
  return ranks + " ranks on " + ranks + " x " + name + ", over real links";
}

void Rig::require(Transport transport) const {
  // The launcher sets this variable if NCCL is new enough.
  if (transport == Transport::nccl && emulated_ && !std::getenv("NCCL_MULTI_RANK_GPU_ENABLE")) {
    throw Skip("emulated devices need NCCL 2.30 or later, in .deps/nccl or in DP_NCCL_PATH");
  }
}

Replicator& Rig::replicator(Setup setup) {
  Shared& shared = replicators_[{setup.transport, setup.ranks, setup.verify_every}];
  if (!shared.refusal.empty()) throw Skip(shared.refusal);
  if (shared.replicator && shared.replicator->report().fallback_count == 0) {
    return *shared.replicator;
  }
  shared.replicator.reset();
  // Each further try could cost a whole timeout.
  if (++shared.builds > 2) throw std::runtime_error("its Replicator has fallen back twice");
  Options options;
  if (setup.transport) options.transports = {*setup.transport};
  options.verify_every = setup.verify_every;
  try {
    return shared.replicator.emplace(devices(setup.ranks), options);
  } catch (const TransferError& error) {
    shared.refusal = error.what();
    throw Skip(shared.refusal);
  }
}

BareNccl& Rig::bare_nccl(bool blocking) {
  return bare_.try_emplace(blocking, devices(), blocking).first->second;
}

void Rig::clear() {
  bare_.clear();
  replicators_.clear();
  detail::LinkTable::of(*Backend().driver()).change_verdicts([](detail::Verdicts& verdicts) {
    verdicts = {};
  });
  const int used = std::min(gpus_, most_ranks);
  for (int from = 0; from < used; ++from) {
    use(from);
    for (int to = 0; to < used; ++to) {
      if (to != from) cudaDeviceDisablePeerAccess(to);
    }
    cudaGetLastError();
  }
}

void check_carrier(const Report& before, const Report& after, std::optional<Transport> transport) {
  if (after.fallback_count != before.fallback_count) {
    throw std::runtime_error("dp fell back: " + after.fallbacks.back().reason);
  }
  bool right = transport || after.host_bytes > before.host_bytes;
  for (const Transport each : all_transports) {
    right = right && (after[each].bytes > before[each].bytes) == (transport == each);
  }
  if (right) return;
  throw std::runtime_error("the route was \"" + after.last_route + "\", not " +
                           std::string(transport ? to_string(*transport) : "the host") + " alone");
}

Result compare_on(const Replicator& replicator, std::optional<Transport> transport,
                  const std::vector<Side>& sides) {
  Report before = replicator.report();
  before.fallback_count = 0;  // One while preparing counts too.
  Result result = compare(sides);
  check_carrier(before, replicator.report(), transport);
  return result;
}

}  // namespace dp::bench
