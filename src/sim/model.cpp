#include "dp/sim/model.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "dp/error.hpp"

namespace dp::sim {
namespace {

bool is_pcie(LinkKind kind) { return kind >= LinkKind::pix && kind <= LinkKind::sys; }
bool is_nvlink(LinkKind kind) { return kind == LinkKind::nvlink || kind == LinkKind::nvswitch; }

void check_description(const Description& description) {
  const auto require = [](bool holds, const char* argument, const char* problem) {
    if (!holds) throw InvalidArgument("dp::sim::Description", argument, problem);
  };
  const auto& [gpus, links] = description.topology;
  require(!gpus.empty() && gpus.size() <= max_gpus, "topology.gpus", "must hold 1 to 64 GPUs");
  require(links.size() == gpus.size(), "topology.links", "must have one row per GPU");
  for (std::size_t a = 0; a < gpus.size(); ++a) {
    require(gpus[a].device == static_cast<int>(a), "topology.gpus", "must be numbered from 0");
    require(links[a].size() == gpus.size(), "topology.links", "must have one column per GPU");
    for (std::size_t b = 0; b < a; ++b) {
      const Link& link = links[a][b];
      const Link& back = links[b][a];
      require(
          link.kind == back.kind && link.nvlinks == back.nvlinks && link.capable == back.capable,
          "topology.links", "must be symmetric");
      require(link.kind != LinkKind::self, "topology.links", "has `self` between two GPUs");
      require(!is_nvlink(link.kind) || link.nvlinks > 0, "topology.links",
              "has an NVLink connection whose `nvlinks` is not positive");
    }
  }
  const Speeds& s = description.speeds;
  for (const double rate : {s.pcie, s.host_bridge, s.socket, s.nvlink, s.memory, s.pageable,
                            s.host_memory, s.remote_memory}) {
    require(std::isfinite(rate) && rate >= 1, "speeds", "has a rate below 1 byte per second");
  }
  require(std::min({s.pcie_latency, s.nvlink_latency, s.launch_latency, s.host_call, s.host_launch,
                    s.nccl_group}) >= Duration{},
          "speeds", "has a negative latency");
  const int code = description.quirks.incapable_code;
  require(code == 101 || code == 217, "quirks.incapable_code", "must be 101 or 217");
}

/// Groups GPUs that are at most `level` apart. An NVLink hides the PCIe level beneath it, so such
/// a pair is never evidence against a group, and is evidence for one only if `assume_near`.
std::vector<std::vector<int>> pcie_groups(const std::vector<std::vector<Link>>& links,
                                          LinkKind level, bool assume_near) {
  std::vector<std::vector<int>> groups;
  for (int gpu = 0; gpu < static_cast<int>(links.size()); ++gpu) {
    const auto fits = [&](const std::vector<int>& group) {
      bool near = assume_near;
      for (const int member : group) {
        const LinkKind kind = links[gpu][member].kind;
        if (!is_pcie(kind)) continue;
        if (kind > level) return false;
        near = true;
      }
      return near;
    };
    const auto found = std::find_if(groups.begin(), groups.end(), fits);
    (found == groups.end() ? groups.emplace_back() : *found).push_back(gpu);
  }
  return groups;
}

}  // namespace

Model::Model(const Description& description)
    : speeds_(description.speeds), links_(description.topology.links) {
  check_description(description);
  const std::size_t gpus = links_.size();
  for (std::size_t gpu = 0; gpu < gpus; ++gpu) ancestors_.push_back({add_duplex(speeds_.pcie)});
  add_switches(LinkKind::pix);
  add_switches(LinkKind::pxb);

  socket_of_.resize(gpus);
  for (const std::vector<int>& group : pcie_groups(links_, LinkKind::node, true)) {
    for (const int gpu : group) socket_of_[gpu] = sockets();
    sockets_.push_back(
        {add_duplex(speeds_.socket), add_duplex(speeds_.remote_memory), capacities_.size()});
    capacities_.push_back(speeds_.host_memory);
  }

  memory_ = capacities_.size();
  capacities_.resize(memory_ + gpus, speeds_.memory / 2);  // A copied byte is read and written.
  fabric_ = capacities_.size();
  for (const std::vector<Link>& row : links_) {
    int nvlinks = 0;
    for (const Link& link : row) {
      if (link.kind == LinkKind::nvswitch) nvlinks = std::max(nvlinks, link.nvlinks);
    }
    add_duplex(nvlinks * speeds_.nvlink);
  }
  nvlinks_ = capacities_.size();
  for (const std::vector<Link>& row : links_) {
    for (const Link& link : row) capacities_.push_back(link.nvlinks * speeds_.nvlink);
  }
}

std::size_t Model::add_duplex(double rate) {
  capacities_.insert(capacities_.end(), 2, rate);
  return capacities_.size() - 2;
}

void Model::add_switches(LinkKind level) {
  for (const std::vector<int>& group : pcie_groups(links_, level, false)) {
    if (group.size() == 1) continue;
    const std::size_t uplink = add_duplex(speeds_.pcie);
    for (const int gpu : group) ancestors_[gpu].push_back(uplink);
  }
}

void Model::climb(Path& path, int gpu, int other, bool up) const {
  const auto start = static_cast<std::ptrdiff_t>(path.resources.size());
  for (const std::size_t uplink : ancestors_[gpu]) {
    if (other >= 0 && std::count(ancestors_[other].begin(), ancestors_[other].end(), uplink) != 0) {
      break;
    }
    path.resources.push_back(uplink + (up ? 0 : 1));
  }
  if (!up) std::reverse(path.resources.begin() + start, path.resources.end());
}

void Model::cross_sockets(Path& path, int from, int to) const {
  if (from == to) return;
  path.resources.push_back(sockets_[from].link);
  path.resources.push_back(sockets_[to].link + 1);
}

void Model::reach_host(Path& path, int gpu, int socket, bool up) const {
  if (up) {
    climb(path, gpu, -1, true);
    cross_sockets(path, socket_of_[gpu], socket);
  }
  path.resources.push_back(sockets_[socket].memory);
  if (!up) {
    cross_sockets(path, socket, socket_of_[gpu]);
    climb(path, gpu, -1, false);
  }
}

Model::Path Model::path(const Hop& hop) const {
  for (const Device end : {hop.from, hop.to}) {
    if (!end.is_host() && static_cast<std::size_t>(end.ordinal()) >= links_.size()) {
      throw InvalidArgument("dp::sim::Model", "hop",
                            "names " + to_string(end) + ", which the machine does not have");
    }
  }
  const int from = hop.from.ordinal();
  const int to = hop.to.ordinal();
  const int socket = hop.socket.value_or(socket_of_[from >= 0 ? from : std::max(to, 0)]);
  if (socket < 0 || socket >= sockets()) {
    throw InvalidArgument("dp::sim::Model", "hop", "names a socket that the machine does not have");
  }
  Path way{{}, std::numeric_limits<double>::max(), speeds_.pcie_latency};
  if (from == to) {
    way.latency = speeds_.launch_latency;
    if (from < 0) way.limit = speeds_.pageable;
    if (from >= 0) way.resources = {memory_ + from};
  } else if (from < 0 || to < 0) {
    reach_host(way, std::max(from, to), socket, to < 0);
  } else if (const Link& link = links_[from][to]; hop.through_host || !link.capable) {
    reach_host(way, from, socket, true);
    reach_host(way, to, socket, false);
    way.latency *= 2;
  } else if (is_nvlink(link.kind)) {
    const bool switched = link.kind == LinkKind::nvswitch;
    if (switched) way.resources.push_back(fabric_ + std::size_t{2} * from);
    way.resources.push_back(nvlinks_ + from * links_.size() + to);
    if (switched) way.resources.push_back(fabric_ + std::size_t{2} * to + 1);
    way.latency = speeds_.nvlink_latency;
  } else {
    climb(way, from, to, true);
    if (link.kind == LinkKind::sys) {
      way.resources.push_back(sockets_[socket_of_[from]].peer_link);
      cross_sockets(way, socket_of_[from], socket_of_[to]);
      way.resources.push_back(sockets_[socket_of_[to]].peer_link + 1);
    }
    climb(way, to, from, false);
    if (link.kind >= LinkKind::phb) way.limit = speeds_.host_bridge;
  }
  for (const std::size_t used : way.resources) way.limit = std::min(way.limit, capacities_[used]);
  return way;
}

std::vector<double> Model::share(gsl::span<const Path* const> paths) const {
  std::vector<double> left = capacities_;
  std::vector<int> users(left.size());
  for (const Path* way : paths) {
    for (const std::size_t used : way->resources) ++users[used];
  }
  // Each round settles the transfers with the tightest bound, which frees the rest to take more.
  std::vector<double> settled(paths.size());
  std::vector<double> bounds(paths.size());
  std::vector<double> limits(paths.size());
  for (std::size_t i = 0; i < paths.size(); ++i) {
    limits[i] = paths[i]->limit / static_cast<double>(std::count(
                                      paths.data(), paths.data() + paths.size(), paths[i]));
  }
  for (std::size_t open = paths.size(); open > 0;) {
    double level = std::numeric_limits<double>::max();
    for (std::size_t i = 0; i < paths.size(); ++i) {
      if (settled[i] > 0) continue;
      bounds[i] = limits[i];
      for (const std::size_t used : paths[i]->resources) {
        bounds[i] = std::min(bounds[i], left[used] / users[used]);
      }
      level = std::min(level, bounds[i]);
    }
    for (std::size_t i = 0; i < paths.size(); ++i) {
      if (settled[i] > 0 || bounds[i] > level * (1 + 1e-9)) continue;
      settled[i] = std::max(level, std::numeric_limits<double>::min());
      --open;
      for (const std::size_t used : paths[i]->resources) {
        left[used] = std::max(0.0, left[used] - level);
        --users[used];
      }
    }
  }
  return settled;
}

std::vector<double> Model::rates(const std::vector<Hop>& hops) const {
  std::vector<Path> paths(hops.size());
  std::vector<const Path*> pointers(hops.size());
  for (std::size_t i = 0; i < hops.size(); ++i) {
    paths[i] = path(hops[i]);
    pointers[i] = &paths[i];
  }
  return share(pointers);
}

Duration Model::time(const Hop& hop, std::uint64_t bytes) const {
  const Path way = path(hop);
  const std::chrono::duration<double> seconds(static_cast<double>(bytes) / way.limit);
  return way.latency + std::chrono::ceil<Duration>(seconds);
}

}  // namespace dp::sim
