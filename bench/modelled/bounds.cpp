#include "modelled/bounds.hpp"

#include <algorithm>
#include <chrono>
#include <limits>
#include <map>

namespace dp::bench {
namespace {

constexpr double endless = std::numeric_limits<double>::infinity();

/// The machine as a flow network. Each GPU is a node, and each resource of the model is two, with
/// its capacity between them.
class FlowNetwork {
 public:
  FlowNetwork(const sim::Model& model, int gpus) : model_(model), gpus_(gpus) {
    for (int a = 0; a < gpus; ++a) {
      for (int b = 0; b < gpus; ++b) {
        if (a != b) add({a, b});
      }
      // These two meet in that socket's memory.
      for (int socket = 0; socket < model.sockets(); ++socket) {
        add({a, Device::host(), false, socket});
        add({Device::host(), a, false, socket});
      }
    }
  }

  /// By the method of Edmonds and Karp.
  double max_flow(const std::vector<int>& sources, int sink) const {
    Edges spare = edges_;
    for (double total = 0;;) {
      std::vector<int> before(spare.size(), -1);
      std::vector<int> queue = sources;
      for (const int source : sources) before[source] = source;
      for (std::size_t i = 0; i < queue.size() && before[sink] < 0; ++i) {
        const int node = queue[i];
        for (const auto& [next, rate] : spare[node]) {
          if (rate <= 0 || before[next] >= 0) continue;
          before[next] = node;
          queue.push_back(next);
        }
      }
      if (before[sink] < 0) return total;
      double flow = endless;
      for (int at = sink; before[at] != at; at = before[at])
        flow = std::min(flow, spare[before[at]][at]);
      for (int at = sink; before[at] != at; at = before[at]) {
        spare[before[at]][at] -= flow;
        spare[at][before[at]] += flow;
      }
      total += flow;
    }
  }

 private:
  using Edges = std::vector<std::map<int, double>>;

  void connect(int from, int to, double rate) {
    edges_.resize(std::max<std::size_t>(edges_.size(), std::max(from, to) + 1));
    edges_[from][to] = rate;
  }

  void add(const sim::Hop& hop) {
    int last = hop.from.ordinal();
    for (const std::size_t resource : model_.path(hop).resources) {
      const int entry = gpus_ + 2 * static_cast<int>(resource);
      if (last >= 0) connect(last, entry, endless);
      last = entry + 1;
      connect(entry, last, model_.capacity(resource));
    }
    if (!hop.to.is_host()) connect(last, hop.to.ordinal(), endless);
  }

  const sim::Model& model_;
  int gpus_;
  Edges edges_;
};

}  // namespace

double broadcast_bound(const sim::Model& model, int gpus) {
  const FlowNetwork network(model, gpus);
  // Any cut parts some GPU from the next.
  double least = endless;
  for (int gpu = 0; gpu < gpus; ++gpu)
    least = std::min(least, network.max_flow({gpu}, (gpu + 1) % gpus));
  return least;
}

double all_reduce_bound(const sim::Model& model, int gpus) {
  const FlowNetwork network(model, gpus);
  double intake = 0;
  for (int gpu = 0; gpu < gpus; ++gpu) {
    std::vector<int> others;
    for (int i = 1; i < gpus; ++i) others.push_back((gpu + i) % gpus);
    intake += network.max_flow(others, gpu);
  }
  return std::min(broadcast_bound(model, gpus), intake / (2 * (gpus - 1)));
}

double star_seconds(const sim::Model& model, int gpus, int root, bool outward,
                    std::uint64_t bytes) {
  std::vector<sim::Hop> hops;
  for (int gpu = 0; gpu < gpus; ++gpu) {
    if (gpu != root) hops.push_back(outward ? sim::Hop{root, gpu} : sim::Hop{gpu, root});
  }
  std::vector<double> left(hops.size(), static_cast<double>(bytes));
  double seconds = std::chrono::duration<double>(model.path(hops.front()).latency).count();
  while (!hops.empty()) {
    const std::vector<double> rates = model.rates(hops);
    std::size_t first = 0;
    for (std::size_t i = 0; i < hops.size(); ++i) {
      if (left[i] / rates[i] < left[first] / rates[first]) first = i;
    }
    const double step = left[first] / rates[first];
    seconds += step;
    for (std::size_t i = 0; i < hops.size(); ++i) left[i] -= step * rates[i];
    hops.erase(hops.begin() + static_cast<std::ptrdiff_t>(first));
    left.erase(left.begin() + static_cast<std::ptrdiff_t>(first));
  }
  return seconds;
}

}  // namespace dp::bench
