#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "dp/detail/planning/chunks.hpp"
#include "dp/detail/planning/router.hpp"

namespace dp::detail {

/// A spanning tree for each of some chunks, and the order in which to issue their hops.
struct Forest {
  std::vector<Tree> trees;
  std::vector<std::size_t> order;  ///< Each entry stands for the next hop of that tree.
};

/// Packs trees into the NVLinks that join a group's ranks, so that all links work at once.
///
/// It plays the transfer through at nominal rates. Whenever a link is free, it carries the rarest
/// chunk that its sender has and its receiver lacks, and the hops that a chunk took are its tree.
/// So a root sends each chunk only once while it has new ones, and a faster link is in more trees.
///
/// Behind a switch it is a rank's port that is busy. There the ranks go in rounds, and in each all
/// send the same distance ahead. The distances about double up to half the ranks, and start again.
class TreePacker {
 public:
  struct Source {
    int root;
    std::uint64_t bytes;

    friend bool operator<(const Source& a, const Source& b) {
      return std::tie(a.root, a.bytes) < std::tie(b.root, b.bytes);
    }
  };

  /// How a forest's hops are sorted. A reduction plays them backwards, so it needs their ends.
  enum class Order : std::uint8_t { by_start, by_end };

  static constexpr std::size_t largest_window = 64;

  /// Nothing unless NVLinks alone join the ranks.
  static std::optional<TreePacker> of(const Router& router) {
    if (!router.linked()) return std::nullopt;
    Rates rates = only_nvlinks(router.rates());
    const std::vector<int> islands = islands_of(rates);
    if (*std::max_element(islands.begin(), islands.end()) != 0) return std::nullopt;
    return TreePacker(std::move(rates), router.fast_mesh());
  }

  bool switched() const { return !distances_.empty(); }
  /// What the worst placed rank can send or receive, in bytes per nanosecond.
  double rate() const { return rate_; }
  /// How many chunks it then has under way.
  std::uint64_t width() const { return static_cast<std::uint64_t>(rate_ / slowest_); }

  /// The chunk size that gets `bytes` to every rank soonest. Large chunks take long to spread from
  /// the root, and the host cannot issue small ones as fast as the links carry them.
  std::uint64_t best_chunk(std::uint64_t bytes) const {
    constexpr double latency = 4000;
    const double copy_rate = 0.92 * slowest_;  // The rest of a link's rate goes to its protocol.
    int relays = -1;
    for (int reached = 1; reached < ranks(); reached *= 2) ++relays;
    std::uint64_t best = 1;
    double least = std::numeric_limits<double>::max();
    for (std::uint64_t count = 1;; count += count < width() ? 1 : width()) {
      const double issue = static_cast<double>(count * (ranks() - 1)) * issue_time;
      if (issue > least) return round_up(divide_up(bytes, best), chunk_alignment);
      const double hop = latency + static_cast<double>(divide_up(bytes, count)) / copy_rate;
      const double time =
          std::max(issue + hop, static_cast<double>(divide_up(count, width()) + relays) * hop);
      if (time < least) std::tie(least, best) = std::pair(time, count);
    }
  }

  /// At most `window` chunks are under way at once, and they start in their order.
  Forest pack(const std::vector<Source>& sources, Order order,
              std::size_t window = largest_window) const {
    Spread spread(ranks(), sources, std::clamp<std::size_t>(window, 1, largest_window));
    switched() ? pack_in_rounds(spread) : pack_by_link(spread, sources);
    return std::move(spread).forest(order);
  }

 private:
  /// Which rank has which chunk. A chunk that is under way has a slot, which is a bit in each set.
  class Spread {
   public:
    /// What a link could carry next. The least is the most urgent: the rarest chunk, then the
    /// receiver that has least, and then the link with the fewest chunks to choose from.
    struct Offer {
      std::size_t copies;
      std::size_t received;
      int choices;
      std::size_t chunk;
      int slot;

      auto urgency() const { return std::tie(copies, received, choices); }
    };

    Spread(int ranks, const std::vector<Source>& sources, std::size_t window)
        : sources_(sources), ranks_(ranks), slots_(window) {
      for (int slot = 0; slot < static_cast<int>(window); ++slot) start_next(slot);
    }

    bool done() const { return copies_.size() == sources_.size() * (ranks_.size() - 1); }

    Forest forest(Order order) && {
      if (order == Order::by_end) {
        std::stable_sort(copies_.begin(), copies_.end(),
                         [](const Copy& a, const Copy& b) { return a.end < b.end; });
      }
      Forest forest{std::vector<Tree>(sources_.size()), {}};
      for (const Copy& copy : copies_) {
        forest.trees[copy.chunk].push_back(copy.hop);
        forest.order.push_back(copy.chunk);
      }
      return forest;
    }

    std::optional<Offer> offer(int from, int to) const {
      std::optional<Offer> best;
      const std::uint64_t useful = ranks_[from].arrived & ~ranks_[to].sent;
      for (std::uint64_t rest = useful; rest != 0; rest &= rest - 1) {
        const int slot = __builtin_ctzll(rest);
        const std::size_t chunk = slots_[slot].chunk;
        const std::size_t copies = slots_[slot].copies;
        if (best && std::tie(best->copies, best->chunk) < std::tie(copies, chunk)) continue;
        best = Offer{copies, ranks_[to].received, __builtin_popcountll(useful), chunk, slot};
      }
      return best;
    }

    void send(int from, int to, const Offer& offer, double end) {
      copies_.push_back({offer.chunk, {from, to, false}, end});
      ++slots_[offer.slot].copies;
      ranks_[to].sent |= bit(offer.slot);
      ++ranks_[to].received;
    }

    void arrive(int rank, int slot) {
      ranks_[rank].arrived |= bit(slot);
      if (++slots_[slot].holders == ranks_.size()) start_next(slot);
    }

   private:
    struct Rank {
      std::uint64_t arrived = 0;
      std::uint64_t sent = 0;  ///< Those and the ones on their way to it.
      std::size_t received = 0;
    };
    struct Slot {
      std::size_t chunk = 0;
      std::size_t copies = 0;  ///< That have begun.
      std::size_t holders = 0;
    };
    struct Copy {
      std::size_t chunk;
      Hop hop;
      double end;
    };

    static std::uint64_t bit(int slot) { return std::uint64_t{1} << slot; }

    void start_next(int slot) {
      if (started_ == sources_.size()) return;
      for (Rank& rank : ranks_) {
        rank.arrived &= ~bit(slot);
        rank.sent &= ~bit(slot);
      }
      Rank& root = ranks_[sources_[started_].root];
      root.arrived |= bit(slot);
      root.sent |= bit(slot);
      slots_[slot] = {started_++, 0, 1};
    }

    const std::vector<Source>& sources_;
    std::vector<Rank> ranks_;
    std::vector<Slot> slots_;
    std::size_t started_ = 0;
    std::vector<Copy> copies_;
  };

  struct LinkUse {
    int from;
    int to;
    int slot = -1;  ///< Of the chunk that it is carrying.
    double start = 0;
    double end = 0;
  };

  TreePacker(Rates rates, bool mesh) : rates_(std::move(rates)) {
    double most = 0;
    for (const std::vector<double>& row : rates_) {
      const double sum = std::accumulate(row.begin(), row.end(), 0.0);
      rate_ = std::min(rate_, sum);
      most = std::max(most, sum);
      for (const double each : row) slowest_ = each > 0 ? std::min(slowest_, each) : slowest_;
    }
    // No GPU has more NVLinks than this, so they are counted once for each peer behind a switch.
    if (most <= nominal_rate({LinkKind::nvlink, 18, true})) return;
    rate_ = slowest_;
    for (int distance = ranks(); mesh && distance > 1;) {
      distance = (distance + 1) / 2;
      distances_.insert(distances_.begin(), distance);
    }
  }

  int ranks() const { return static_cast<int>(rates_.size()); }

  void pack_in_rounds(Spread& spread) const {
    std::vector<std::pair<int, int>> arrivals;
    for (std::size_t round = 0; !spread.done(); ++round) {
      std::vector<std::optional<Spread::Offer>> offers;
      const int distance = distances_[round % distances_.size()];
      for (int from = 0; from < ranks(); ++from)
        offers.push_back(spread.offer(from, (from + distance) % ranks()));
      for (int from = 0; from < ranks(); ++from) {
        const std::optional<Spread::Offer>& offer = offers[from];
        if (!offer) continue;
        spread.send(from, (from + distance) % ranks(), *offer, static_cast<double>(round));
        arrivals.emplace_back((from + distance) % ranks(), offer->slot);
      }
      for (const auto& [rank, slot] : std::exchange(arrivals, {})) spread.arrive(rank, slot);
    }
  }

  void pack_by_link(Spread& spread, const std::vector<Source>& sources) const {
    std::vector<LinkUse> links;
    for (int distance = 1; distance < ranks(); ++distance) {
      for (int from = 0; from < ranks(); ++from) {
        const int to = (from + distance) % ranks();
        if (rates_[from][to] > 0) links.push_back({from, to});
      }
    }
    for (double now = 0; !spread.done();) {
      start_copies(spread, sources, links, now);
      now = end_copies(spread, links);
    }
  }

  /// Ends the first copy and any that is nearly done then, since a few bytes more in a chunk must
  /// not decide which link chooses first. Returns when the last of them ends, so that no chunk is
  /// sent on before it has arrived.
  static double end_copies(Spread& spread, std::vector<LinkUse>& links) {
    double first = std::numeric_limits<double>::max();
    for (const LinkUse& link : links) first = link.slot < 0 ? first : std::min(first, link.end);
    double last = first;
    for (LinkUse& link : links) {
      if (link.slot < 0 || link.end - first > (link.end - link.start) / 32) continue;
      spread.arrive(link.to, std::exchange(link.slot, -1));
      last = std::max(last, link.end);
    }
    return last;
  }

  /// Gives work to every free link that has any, the most urgent first.
  void start_copies(Spread& spread, const std::vector<Source>& sources, std::vector<LinkUse>& links,
                    double now) const {
    const auto key = [this](const LinkUse& link, const Spread::Offer& offer) {
      return std::tuple(offer.urgency(), -rates_[link.from][link.to], offer.chunk);
    };
    for (;;) {
      std::optional<std::pair<LinkUse*, Spread::Offer>> best;
      for (LinkUse& link : links) {
        const auto offer = link.slot < 0 ? spread.offer(link.from, link.to) : std::nullopt;
        if (offer && (!best || key(link, *offer) < key(*best->first, best->second)))
          best.emplace(&link, *offer);
      }
      if (!best) return;
      const auto& [link, offer] = *best;
      link->slot = offer.slot;
      link->start = now;
      link->end =
          now + static_cast<double>(sources[offer.chunk].bytes) / rates_[link->from][link->to];
      spread.send(link->from, link->to, offer, link->end);
    }
  }

  Rates rates_;
  double rate_ = std::numeric_limits<double>::max();
  double slowest_ = std::numeric_limits<double>::max();
  std::vector<int> distances_;  // Empty without a switch.
};

}  // namespace dp::detail
