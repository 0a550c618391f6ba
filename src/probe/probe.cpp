#include "probe/probe.hpp"

#include "dp/detail/driver/check.hpp"
#include "dp/detail/driver/devices.hpp"
#include "dp/detail/execution/engine.hpp"
#include "dp/detail/links/link_table.hpp"
#include "probe/copy_rates.hpp"
#include "values/text.hpp"

namespace dp::detail {
namespace {

class MachineProbe {
 public:
  MachineProbe(const Backend& backend, ProbeRequest request, const ProbeHooks& hooks,
               const std::function<void(const ProbeRecord&)>& send)
      : backend_(backend), request_(std::move(request)), hooks_(hooks), send_(send) {}

  void run() {
    const auto read_cards = [this] { send_(inspector_of(driver_).cards()); };
    if (request_.libraries) step({"nvml"}, read_cards);
    if (!step({"cuda"}, [this] { find_gpus(); })) return;
    if (request_.libraries) {
      step({"library"}, [this] { send_(driver_.load_nccl(options().nccl_path)); });
    }
    // Staging comes first: if it works, a failure on a link is that link's fault.
    if (request_.operations && !try_transport(Transport::staged)) return;
    if (request_.links) probe_links();
    if (request_.operations) try_transport(Transport::p2p);
    if (request_.operations && step({"rates"}, [this] { time_host_copies(); }))
      step({loaded_cards_step}, read_cards);
    if (request_.nccl) step({"nccl"}, [this] { try_nccl(); });
    if (!failed_for_good_ && !driver_.process().poisoned()) send_(ProbeEnd{});
  }

 private:
  static constexpr const char* call = "dp::diagnose";

  /// Runs a step unless an earlier probe did, and returns false if it failed.
  bool step(const ProbeStep& which, const std::function<void()>& body) {
    if (std::count(request_.done.begin(), request_.done.end(), which.name) != 0) return true;
    if (failed_for_good_) return false;
    send_(current_ = which);
    ProbeFailure failure{which, ProbeFailure::Kind::error, ""};
    try {
      body();
      return true;
    } catch (const Error& error) {
      failed_for_good_ = driver_.process().poisoned();
      if (failed_for_good_) failure.kind = ProbeFailure::Kind::poisoned;
      const bool lost = failed_for_good_ && error.code() == cuda_code::unknown;
      if (lost || dynamic_cast<const OutOfMemory*>(&error) != nullptr) {
        failure.kind = ProbeFailure::Kind::gpu_failed;
        failed_for_good_ = true;
      }
      if (const auto* missing = dynamic_cast<const NoDevice*>(&error)) {
        failure.kind = ProbeFailure::Kind::no_device;
        failure.cause = missing->cause();
      }
      failure.what = without_call(error.what());
      failure.devices = error.devices();
      failure.code = error.code();
    }
    send_(failure);
    return false;
  }

  /// Whatever the DP_* variables say, the probe tests every link, writes no file and starts no
  /// child.
  Options options() const {
    Options options;
    options.backend = backend_;
    options.avoid_links = request_.avoided;
    options.transfer_timeout = request_.transfer_timeout;
    options.nccl_timeout = request_.nccl_timeout;
    if (!request_.nccl_path.empty()) options.nccl_path = request_.nccl_path;
    options.prove = true;
    // Only the doctor asks which links are slow.
    options.measure_budget = std::chrono::seconds(request_.operations ? 2 : 0);
    options.verify_every = 0;
    options.peer_cap = 8;
    options.max_busy_gpus = 0;
    options.journal.clear();
    options.child_prover.clear();
    options.log = nullptr;
    return options;
  }

  void find_gpus() {
    send_(driver_.environment());
    found_.visible = count_gpus(driver_, call);
    found_.ranks = request_.devices;
    for (int gpu = 0; request_.devices.empty() && gpu < std::min(found_.visible, max_ranks);
         ++gpu) {
      found_.ranks.emplace_back(gpu);
    }
    std::vector<Device> gpus;
    for (std::size_t rank = 0; rank < found_.ranks.size(); ++rank) {
      send_(current_);
      open_devices(driver_, call, gsl::span<const Device>(found_.ranks).first(rank + 1));
      const Device gpu = found_.ranks[rank];
      if (std::count(gpus.begin(), gpus.end(), gpu) == 0) gpus.push_back(gpu);
    }
    check(driver_, driver_.detect(gpus, found_.topology), call, gpus.front());
    send_(found_);
  }

  void probe_links() {
    std::vector<GpuPair>& avoided = request_.avoided;
    for (const GpuPair& pair : capable_pairs(found_.topology)) {
      if (std::count(avoided.begin(), avoided.end(), pair) != 0) continue;
      const Device a = pair.first;
      const Device b = pair.second;
      if (!step({pair_text(a, b), {a, b}}, [&] { probe_link(a, b); })) avoided.push_back(pair);
    }
  }

  Report start_and_probe(const DeviceList& ranks, const Options& chosen) {
    const std::shared_ptr<Engine> engine = Engine::start(ranks, chosen);
    send_(current_);
    engine->probe_up_to(
        std::min(request_.large_bytes, inspector_of(driver_).largest_distinct_transfer()), call);
    return engine->report();
  }

  void probe_link(Device a, Device b) {
    Options pair = options();
    pair.transports = {Transport::p2p, Transport::staged};
    const Report report = start_and_probe({a, b}, pair);
    LinkReport link = report.links.front();
    if (link.state == LinkState::open && request_.operations) time_link(link);
    if (link.state == LinkState::open) {
      // Closing the link frees its peer slots for the links still to be tried.
      LinkTable::of(driver_).close(a, b);
    }
    if (link.state == LinkState::corrupt) request_.avoided.emplace_back(a, b);
    send_(link);
    for (const Fallback& fallback : report.fallbacks) send_(fallback);
  }

  double rate_of(Device from, Device to) {
    send_(current_);
    return copy_rates(options(), {{from, to}}, timed_bytes(driver_)).front();
  }

  /// The engine times a short copy, much of whose time is its launch.
  void time_link(LinkReport& link) {
    const double rate = std::min(rate_of(link.a, link.b), rate_of(link.b, link.a));
    if (rate != 0) link.bytes_per_second = rate;
  }

  void time_host_copies() {
    std::vector<HostRate> rates;
    std::vector<GpuPair> down;
    std::vector<GpuPair> up;
    for (const Gpu& gpu : found_.topology.gpus) {
      down.emplace_back(gpu.device, Device::host());
      up.emplace_back(Device::host(), gpu.device);
      rates.push_back(
          {gpu.device, rate_of(gpu.device, Device::host()), rate_of(Device::host(), gpu.device)});
    }
    if (down.size() > 1 && inspector_of(driver_).works_in_parallel()) {
      const std::vector<double> to_host = copy_rates(options(), down, timed_bytes(driver_));
      const std::vector<double> from_host = copy_rates(options(), up, timed_bytes(driver_));
      for (std::size_t i = 0; i < down.size(); ++i)
        rates[i].together = std::min(to_host[i], from_host[i]);
    }
    for (const HostRate& rate : rates) send_(rate);
  }

  void try_nccl() {
    Options alone = options();
    alone.transports = {Transport::nccl, Transport::staged};
    alone.peer_cap = 0;  // The links have had their own steps.
    const Report report = start_and_probe(found_.ranks, alone);
    for (const Fallback& fallback : report.fallbacks) send_(fallback);
    if (request_.operations) return run_operations(Transport::nccl);
    TransportTrial trial;
    trial.transport = Transport::nccl;
    if (!report[Transport::nccl].available) trial.unavailable = report[Transport::nccl].reason;
    send_(trial);
  }

  bool try_transport(Transport transport) {
    return step({std::string(to_string(transport))}, [&] { run_operations(transport); });
  }

  void run_operations(Transport transport) {
    send_(current_);
    TransportTrial trial;
    trial.transport = transport;
    const auto fallbacks = hooks_.run_trial(trial, found_.ranks, options(), request_.soak,
                                            [this] { send_(current_); });
    for (const Fallback& fallback : fallbacks) send_(fallback);
    send_(trial);
  }

  const Backend& backend_;
  Driver& driver_ = *backend_.driver();
  ProbeRequest request_;
  const ProbeHooks& hooks_;
  const std::function<void(const ProbeRecord&)>& send_;
  ProbeStep current_;
  FoundGpus found_;
  bool failed_for_good_ = false;
};

}  // namespace

void run_probe(const Backend& backend, ProbeRequest request, const ProbeHooks& hooks,
               const std::function<void(const ProbeRecord&)>& send) {
  MachineProbe(backend, std::move(request), hooks, send).run();
}

std::vector<GpuPair> capable_pairs(const Topology& topology) {
  const auto& [gpus, links] = topology;
  std::vector<GpuPair> pairs;
  for (std::size_t i = 0; i < gpus.size(); ++i) {
    for (std::size_t j = i + 1; j < gpus.size(); ++j) {
      if (links[i][j].capable) pairs.emplace_back(std::minmax(gpus[i].device, gpus[j].device));
    }
  }
  return pairs;
}

}  // namespace dp::detail
