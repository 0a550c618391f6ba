#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "dp/detail/planning/collective.hpp"
#include "dp/detail/planning/plan.hpp"
#include "dp/detail/values/projection.hpp"
#include "dp/detail/values/ring.hpp"
#include "dp/transport.hpp"

namespace dp::detail {

struct Hop {
  int from;
  int to;
  bool staged;  ///< Through the host, or to or from it.
};

/// Hops that carry bytes from a root, each after the hop that reaches its sender.
using Tree = std::vector<Hop>;

/// The copies in a row on the way to the furthest rank.
inline int stages_of(const Tree& tree, int ranks) {
  std::vector<int> depth(ranks + 1);
  for (const Hop& hop : tree) {
    const bool down_and_up = hop.staged && hop.from != host_rank && hop.to != host_rank;
    depth[hop.to + 1] = depth[hop.from + 1] + (down_and_up ? 2 : 1);
  }
  return *std::max_element(depth.begin(), depth.end());
}

inline std::uint64_t staged_hops(const Tree& tree) {
  return std::count_if(tree.begin(), tree.end(), [](const Hop& hop) { return hop.staged; });
}

/// A way to turn a collective into a plan. Each has its file in algorithms/ and its case in
/// make_plan.cpp.
enum class Algorithm : std::uint8_t {
  nccl,         ///< NCCL's own calls.
  nccl_gather,  ///< NCCL all-gathers the inputs of a reduction, and dp's kernels reduce them.
  kernels,      ///< A Communicator's kernels make those calls of a reduction in NCCL's place.
  copy,         ///< Peer copies and copies through the host, down broadcast trees.
  reduce,       ///< The same copies and reduce kernels, up one tree and down another.
};

/// What NCCL can do for the ranks right now.
struct NcclSupport {
  bool available = false;
  bool sends = true;   ///< The root has the peer slots to send to every rank.
  bool float8 = true;  ///< It can reduce 8-bit floats.
};

/// The transports that work among some ranks at one moment. It picks a collective's algorithm, and
/// finds the trees that dp's own algorithms use. A tree crosses the host only to reach another
/// island.
class Router {
 public:
  Router() = default;
  /// `order` is Options::transports.
  explicit Router(Rates rates, std::vector<Transport> order = {}, NcclSupport nccl = {})
      : rates_(std::move(rates)),
        ring_(find_ring(rates_)),
        islands_(islands_of(rates_)),
        order_(std::move(order)),
        nccl_(nccl) {
    for (int a = 0; a < ranks(); ++a) {
      for (int b = 0; b < a; ++b) {
        fast_mesh_ = fast_mesh_ && is_nvlink_rate(rates_[a][b]);
        mesh_ = mesh_ && rates_[a][b] > 0;
        linked_ = linked_ || rates_[a][b] > 0;
      }
    }
  }

  /// The algorithm of the first transport that can carry the collective, if one can.
  std::optional<Algorithm> choose(const Collective& collective, Checking checking) const {
    const Algorithm own = is_reduction(collective.kind) ? Algorithm::reduce : Algorithm::copy;
    if (!crosses_ranks(collective)) return Algorithm::copy;
    const std::optional<Transport> first = first_transport(why_not_nccl(collective) == nullptr);
    if (!first) return std::nullopt;
    if (first != Transport::nccl) return own;
    if (own == Algorithm::copy || nccl_may_reduce(collective, checking)) return Algorithm::nccl;
    // Gathering sends more bytes than dp's own route, but a link that hangs under it can be
    // survived.
    return checking == Checking::confirming && first_transport(false) ? own
                                                                      : Algorithm::nccl_gather;
  }

  /// Whether a Communicator's kernels can take the collective, and are faster than the host's
  /// copies and NCCL. They save launches, which count for little beyond `largest`. They relay
  /// nothing, and copy engines are better at reaching the host, so without a mesh it is much less.
  bool suits_kernels(const Collective& collective, std::uint64_t largest) const {
    const auto ends_on_gpu = [](const Transfer& t) { return t.targets.front().rank != host_rank; };
    return is_reduction(collective.kind) && collective.exact && crosses_ranks(collective) &&
           std::all_of(collective.transfers.begin(), collective.transfers.end(), ends_on_gpu) &&
           collective.bytes() <= (mesh_ ? largest : std::min<std::uint64_t>(largest, 64 << 10));
  }

  /// The first one in the order that joins all ranks.
  std::optional<Transport> first_transport(bool with_nccl = true) const {
    for (const Transport transport : order_) {
      if (transport == Transport::nccl && !(with_nccl && nccl_.available)) continue;
      if (transport != Transport::p2p || connected()) return transport;
    }
    return std::nullopt;
  }

  /// Why even a working NCCL cannot take the collective, or null.
  const char* why_not_nccl(const Collective& collective) const {
    // Sends link the root to every rank, and NCCL never gives a slot back.
    if (!nccl_.sends && ranks() > 2 && is_point_to_point(collective.kind)) {
      return "it would overrun the root's peer slots";
    }
    for (const Transfer& transfer : collective.transfers) {
      for (const Chunk& section : transfer.sections) {
        if (nccl_.float8 || !is_float8(section.dtype)) continue;
        return "it reduces 8-bit floats only from version 2.24, on compute capability 9.0 or "
               "higher";
      }
    }
    return nullptr;
  }

  int ranks() const { return static_cast<int>(rates_.size()); }
  const Rates& rates() const { return rates_; }
  const std::vector<int>& ring() const { return ring_; }
  bool linked() const { return linked_; }
  bool has_link(int a, int b) const { return rates_[a][b] > 0; }
  /// A bit for each of the first 32 ranks.
  std::uint32_t links_of(int rank) const {
    std::uint32_t links = 0;
    for (int peer = 0; peer < std::min(ranks(), 32); ++peer)
      links |= peer != rank && has_link(rank, peer) ? 1U << peer : 0;
    return links;
  }
  /// Every two ranks have a link.
  bool mesh() const { return mesh_; }
  bool connected() const {
    return std::all_of(islands_.begin(), islands_.end(), [](int island) { return island == 0; });
  }
  /// Every two ranks have a link that shares no PCIe bus.
  bool fast_mesh() const { return fast_mesh_; }
  /// Every hop costs the same, so that when all ranks send at once relaying gains nothing.
  bool uniform() const { return fast_mesh_ || !linked_; }

  /// Reaches `targets` in the fewest hops.
  Tree shortest(int root, const std::vector<int>& targets) const {
    Tree tree;
    std::vector<bool> reached(ranks());
    if (root != host_rank) add_island(root, reached, tree);
    for (const int target : in_ring_order(root, targets)) {
      if (target != host_rank && reached[target]) continue;
      tree.push_back({root, target, true});
      if (target != host_rank) add_island(target, reached, tree);
    }
    return prune(std::move(tree), targets);
  }

  /// Reaches every rank along the ring. Ranks send once each where the links allow, so a pipeline
  /// runs at the speed of one link. With `shared_copy`, the last rank that the root reaches by peer
  /// links copies the chunk to the host once, and every other island reads it from there.
  Tree chain(int root, bool shared_copy) const {
    Tree tree;
    std::vector<int> reached;
    if (root != host_rank) reached.push_back(root);
    std::vector<int> waiting = in_ring_order(root, ring_);
    waiting.erase(std::remove(waiting.begin(), waiting.end(), root), waiting.end());
    std::vector<int> children(ranks());
    std::optional<int> host_sender;
    if (root == host_rank) host_sender = host_rank;
    while (!waiting.empty()) {
      std::optional<Hop> hop = next_link(reached, waiting, children);
      if (hop) {
        ++children[hop->from];
      } else {
        // The last rank of the chain has nothing else to send.
        if (!host_sender || !shared_copy) host_sender = reached.back();
        hop = Hop{*host_sender, waiting.front(), true};
      }
      tree.push_back(*hop);
      reached.push_back(hop->to);
      waiting.erase(std::find(waiting.begin(), waiting.end(), hop->to));
    }
    return tree;
  }

  /// Strictly along the ring, through the host at every gap. Such paths from all roots load the
  /// ranks evenly, where chains would pile up on the rank by which they enter an island.
  Tree ring_path(int root) const {
    const std::vector<int> order = in_ring_order(root, ring_);
    Tree tree;
    for (std::size_t i = 1; i < order.size(); ++i) {
      tree.push_back({order[i - 1], order[i], rates_[order[i - 1]][order[i]] == 0});
    }
    return tree;
  }

  /// Whether any bytes pass from one rank to another, and so need a transport.
  static bool crosses_ranks(const Collective& collective) {
    return std::any_of(
        collective.transfers.begin(), collective.transfers.end(), [](const Transfer& t) {
          return t.sources.size() + t.targets.size() > 2 ||
                 (t.sources.front().rank != host_rank && t.targets.front().rank != host_rank);
        });
  }

 private:
  /// Whether NCCL's arithmetic gives the right result, and one that can be checked if need be.
  static bool nccl_may_reduce(const Collective& collective, Checking checking) {
    for (const Transfer& transfer : collective.transfers) {
      for (const Chunk& section : transfer.sections) {
        const bool wraps = is_integer(section.dtype) && collective.reduction == Reduction::mean;
        if (collective.exact && (wraps || section.dtype == DType::float8_e5m2)) return false;
        if (checking == Checking::on && !is_projectable(section.dtype, collective.reduction))
          return false;
      }
    }
    return checking != Checking::confirming;
  }

  /// Starting at the root, so that trees with different roots use different links at each step.
  std::vector<int> in_ring_order(int root, const std::vector<int>& members) const {
    if (members.size() == 1) return members;
    std::vector<bool> wanted(ranks());
    for (const int member : members) wanted[member] = true;
    const auto start = std::find(ring_.begin(), ring_.end(), root) - ring_.begin();
    std::vector<int> order;
    for (int i = 0; i < ranks(); ++i) {
      const int rank = ring_[(start + i) % ranks()];
      if (wanted[rank]) order.push_back(rank);
    }
    return order;
  }

  /// Adds the island of `start`, breadth first, each rank from its fastest sender.
  void add_island(int start, std::vector<bool>& reached, Tree& tree) const {
    reached[start] = true;
    if (!linked_) return;
    const std::vector<int> order = in_ring_order(start, ring_);
    for (std::vector<int> level{start}; !level.empty();) {
      std::vector<int> next;
      for (const int rank : order) {
        if (reached[rank]) continue;
        const int sender = *std::max_element(level.begin(), level.end(), [&](int a, int b) {
          return rates_[a][rank] < rates_[b][rank];
        });
        if (rates_[sender][rank] == 0) continue;
        reached[rank] = true;
        tree.push_back({sender, rank, false});
        next.push_back(rank);
      }
      level = std::move(next);
    }
  }

  Tree prune(Tree tree, const std::vector<int>& targets) const {
    std::vector<bool> needed(ranks() + 1);
    for (const int target : targets) needed[target + 1] = true;
    Tree kept;
    for (auto hop = tree.rbegin(); hop != tree.rend(); ++hop) {
      if (!needed[hop->to + 1]) continue;
      needed[hop->from + 1] = true;
      kept.push_back(*hop);
    }
    return {kept.rbegin(), kept.rend()};
  }

  /// The first waiting rank that has a link to a reached one, from the sender with most rate to
  /// spare, or the latest.
  std::optional<Hop> next_link(const std::vector<int>& reached, const std::vector<int>& waiting,
                               const std::vector<int>& children) const {
    if (!linked_) return std::nullopt;
    for (const int rank : waiting) {
      std::optional<Hop> best;
      double most = 0;
      for (const int sender : reached) {
        const double spare = rates_[sender][rank] / (1 + children[sender]);
        if (spare == 0 || spare < most) continue;
        most = spare;
        best = Hop{sender, rank, false};
      }
      if (best) return best;
    }
    return std::nullopt;
  }

  Rates rates_;
  std::vector<int> ring_;
  std::vector<int> islands_;
  std::vector<Transport> order_;
  NcclSupport nccl_;
  bool mesh_ = true;
  bool fast_mesh_ = true;
  bool linked_ = false;
};

}  // namespace dp::detail
