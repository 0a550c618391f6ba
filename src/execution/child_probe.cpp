#include "dp/detail/execution/child_probe.hpp"

#include <algorithm>
#include <mutex>

#include "dp/detail/execution/allowed_transports.hpp"
#include "dp/detail/links/avoid_links.hpp"
#include "dp/detail/links/link_table.hpp"

namespace dp::detail {
namespace {

/// The topology of the ranks' GPUs, if there are several and CUDA knows them all.
std::optional<Topology> topology_without_contexts(Driver& driver, const DeviceList& ranks) {
  const std::set<Device> distinct(ranks.begin(), ranks.end());
  const std::vector<Device> gpus(distinct.begin(), distinct.end());
  int count = 0;
  Topology topology;
  if (gpus.size() < 2 || gpus.front().ordinal() < 0 || !driver.count_devices(count).ok() ||
      gpus.back().ordinal() >= count || !driver.detect(gpus, topology).ok()) {
    return std::nullopt;
  }
  return topology;
}

bool is_behind_nvswitch(const Topology& topology) {
  const std::vector<Link>& first = topology.links.front();
  return std::all_of(first.begin() + 1, first.end(),
                     [](const Link& link) { return link.kind == LinkKind::nvswitch; });
}

/// Decides what a child is to try.
class ChildRequestBuilder {
 public:
  ChildRequestBuilder(const Options& options, const Topology& topology, Verdicts known, bool again)
      : options_(options),
        topology_(topology),
        known_(std::move(known)),
        again_(again),
        routine_(options.child_prover != automatic_child ||
                 (options.prove && !is_behind_nvswitch(topology))) {}

  ChildProbeRequest build(int ranks) && {
    for (const Gpu& gpu : topology_.gpus) request_.gpus.push_back(gpu.device);
    if (!routine_ && !again_) return std::move(request_);
    NcclLibrary library;
    if (is_allowed(options_, Transport::nccl)) {
      library = options_.backend.driver()->load_nccl(options_.nccl_path);
    }
    if (why_links_unused(options_, library.p2p_disabled).empty()) add_links();
    const bool shared = static_cast<int>(request_.gpus.size()) < ranks;
    request_.nccl = why_nccl_unneeded(options_, ranks).empty() && library.problem.empty() &&
                    (!shared || library.shares_gpus) &&
                    (request_.avoided.empty() || library.p2p_disabled) && wants_nccl();
    request_.nccl_path = library.path;
    return std::move(request_);
  }

 private:
  void add_links() {
    const std::vector<Device>& gpus = request_.gpus;
    for (std::size_t a = 0; a < gpus.size(); ++a) {
      for (std::size_t b = a + 1; b < gpus.size(); ++b) {
        if (topology_.links[a][b].capable) add_link({gpus[a], gpus[b]});
      }
    }
  }

  void add_link(const GpuPair& link) {
    const LinkVerdict* verdict = known_.find(link);
    if (has_link(options_.avoid_links, link.first, link.second)) {
      request_.avoided.push_back(link);
    } else if (again_) {
      if (routine_ || (verdict != nullptr && verdict->needs_child())) request_.links.insert(link);
    } else if (verdict != nullptr) {
      if (verdict->state != LinkState::failed) request_.avoided.push_back(link);
    } else if (known_.tried_links.count(link) == 0) {
      request_.links.insert(link);
    }
  }

  bool wants_nccl() const {
    if (known_.nccl) return again_ && known_.nccl->needs_child;
    return routine_ && !std::includes(known_.tried_nccl.begin(), known_.tried_nccl.end(),
                                      request_.gpus.begin(), request_.gpus.end());
  }

  const Options& options_;
  const Topology& topology_;
  Verdicts known_;
  bool again_;
  bool routine_;  // Without this, only what is already under suspicion goes to a child.
  ChildProbeRequest request_;
};

void record_child_result(const ChildProbeResult& child, Verdicts& verdicts) {
  for (const GpuPair& link : child.ended) {
    verdicts.tried_links.insert(link);
    const LinkVerdict* old = verdicts.find(link);
    if (old != nullptr && old->needs_child()) verdicts.links.erase(link);
  }
  for (const LinkReport& hung : child.hung) {
    verdicts.links[std::minmax(hung.a, hung.b)] = {LinkState::hung, 0,
                                                   "between " + to_string(hung.a) + " and " +
                                                       to_string(hung.b) +
                                                       ", in a child process, " + hung.reason};
  }
  if (child.nccl_ended) verdicts.nccl.reset();
  if (child.nccl) verdicts.nccl = child.nccl;
}

}  // namespace

UnprovedLinks consult_child(ChildProbe child_probe, const Options& options, const DeviceList& ranks,
                            Probing probing) {
  if (child_probe == nullptr || options.child_prover.empty()) return {};
  Driver& driver = *options.backend.driver();
  const std::optional<Topology> topology = topology_without_contexts(driver, ranks);
  if (!topology) return {};
  LinkTable& table = LinkTable::of(driver);
  const std::lock_guard one_child(table.child_mutex());
  const ChildProbeRequest request =
      ChildRequestBuilder(options, *topology, table.verdicts(), probing == Probing::again_in_child)
          .build(static_cast<int>(ranks.size()));
  if (request.links.empty() && !request.nccl) return {};

  const ChildProbeResult child = child_probe(options, request);
  UnprovedLinks unproved{{}, "not proved in a child process (DP_CHILD_PROVER): " + child.problem};
  const Duration now = driver.now();
  table.change_verdicts([&](Verdicts& verdicts) {
    record_child_result(child, verdicts);
    for (const GpuPair& link : request.links) {
      const LinkVerdict* old = verdicts.find(link);
      if (verdicts.tried_links.count(link) != 0 || (old != nullptr && old->expires > now)) continue;
      if (!child.hung.empty()) {
        // Beside a link that hangs, one that the child did not get to is not worth the risk.
        verdicts.links[link] = {LinkState::unproved, 0, unproved.reason};
      } else if (options.child_prover != automatic_child) {
        unproved.links.insert(link);
      }
    }
  });
  return unproved;
}

}  // namespace dp::detail
