#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "dp/detail/execution/allowed_transports.hpp"
#include "dp/detail/execution/child_probe.hpp"
#include "dp/detail/execution/link_timer.hpp"
#include "dp/detail/links/link_table.hpp"
#include "dp/detail/planning/route_times.hpp"

namespace dp::detail {

inline constexpr const char* over_budget_reason = "left closed to save peer slots";

inline const char* corrupt_link_hint(const Link& link) {
  return link.nvlinks > 0 ? "" : " (an IOMMU or ACS is the usual cause)";
}

/// For a link that is taken out of use.
inline Fallback::Cause link_cause_of(LinkState state) {
  if (state == LinkState::refused) return Fallback::Cause::peer_refused;
  if (state == LinkState::corrupt) return Fallback::Cause::peer_corrupt;
  return state == LinkState::hung ? Fallback::Cause::peer_hang : Fallback::Cause::peer_error;
}

/// Changes the state of a link that is not to be opened.
inline void exclude_if_unwanted(LinkReport& link, const Options& options,
                                const std::string& why_unused) {
  if (!link.link.capable) {
    link.state = LinkState::incapable;
    link.reason = "CUDA allows no peer access";
  } else if (has_link(options.avoid_links, link.a, link.b)) {
    link.state = LinkState::avoided;
    link.reason = "named in avoid_links";
  } else if (!why_unused.empty()) {
    link.state = LinkState::unused;
    link.reason = why_unused;
  }
}

/// The links among one group's GPUs, and the state that the group's options and probes leave each
/// in. It opens them through the process's LinkTable, and shares its verdicts there.
class GroupLinks {
 public:
  GroupLinks(Executor& executor, const char* call)
      : executor_(executor),
        options_(executor.options()),
        monitor_(executor.monitor()),
        table_(LinkTable::of(executor.driver())) {
    for (const Device device : executor.ranks()) {
      if (std::find(gpus_.begin(), gpus_.end(), device) == gpus_.end()) gpus_.push_back(device);
    }
    check(executor.driver(), executor.driver().detect(gpus_, topology_), call, gpus_.front());
    for (int a = 0; a < count(); ++a) {
      for (int b = a + 1; b < count(); ++b) {
        links_[{a, b}] = {gpus_[a], gpus_[b], topology_.links[a][b], LinkState::incapable, "",
                          0,        false};
      }
    }
    monitor_.update([this](Report& report) { report.topology = topology_; });
  }

  /// The GPUs, each once.
  const std::vector<Device>& gpus() const { return gpus_; }

  const Topology& topology() const { return topology_; }

  /// The first link in one of the states, if any.
  const LinkReport* find(std::initializer_list<LinkState> states) const {
    for (const auto& [pair, link] : links_) {
      if (std::count(states.begin(), states.end(), link.state) != 0) return &link;
    }
    return nullptr;
  }

  /// Whether some GPU lacks the slots for all its links, whatever state those are in.
  bool short_of_slots() const {
    std::vector<int> slots(count());
    for (const auto& [pair, link] : links_) {
      if (link.state == LinkState::over_budget) return true;
      if (!link.link.capable || link.link.kind == LinkKind::nvswitch) continue;
      if (std::max(++slots[pair.first], ++slots[pair.second]) > options_.peer_cap) return true;
    }
    return false;
  }

  /// Starts afresh, and opens what the budget and the process's verdicts allow. `probe` may be
  /// null. Where `why_unused` is not empty, it opens nothing.
  void open(LinkProbe* probe, const std::string& why_unused, Probing probing,
            const UnprovedLinks& unproved, const char* operation) {
    for (auto& [pair, link] : links_) reset(link, why_unused);
    lagging_.clear();
    Verdicts verdicts = table_.verdicts();
    for (auto each = verdicts.links.begin(); each != verdicts.links.end();) {
      const bool retried = probing != Probing::first && !each->second.needs_child();
      each = retried ? verdicts.links.erase(each) : std::next(each);
    }
    for (const GpuPair& link : unproved.links) {
      verdicts.links.insert({link, {LinkState::unproved, 0, unproved.reason}});
    }
    follow(verdicts, operation);
    if (probe != nullptr) probe_staging(*probe);
    // A link that fails frees slots and may split an island, so the choice is made again.
    for (bool settled = false; !settled;) {
      settled = true;
      for (const Pair& pair : select()) {
        if (links_.at(pair).state != LinkState::over_budget) continue;
        settled = establish(pair, probe, operation) && settled;
      }
    }
    share_passes(probe != nullptr, probing != Probing::first);
    publish();
  }

  /// Times the links that looked slow in their probes again, with larger copies, until `deadline`.
  void confirm_slow_links(Duration deadline, const char* call, const char* operation) {
    std::optional<LinkTimer> timer;
    std::map<Pair, LinkTimer::Rate> timed;
    const auto rate_of = [&](const Pair& pair) {
      if (timed.count(pair) == 0)
        timed[pair] = timer->between(rank_at(pair.first), rank_at(pair.second), false);
      return timed.at(pair);
    };
    try {
      for (auto& [pair, link] : links_) {
        if (link.state != LinkState::open || link.bytes_per_second == 0) continue;
        const Pair typical = typical_like(link.link);
        const bool behind_host =
            link.bytes_per_second < std::min(staged_rates_[pair.first], staged_rates_[pair.second]);
        const bool behind_kind =
            link.bytes_per_second < suspect_ratio * links_.at(typical).bytes_per_second;
        if (!behind_host && !behind_kind) continue;
        if (executor_.driver().now() >= deadline) break;
        if (!timer) timer.emplace(executor_, call, operation);
        const LinkTimer::Rate rate = rate_of(pair);
        const double staged =
            behind_host ? timer->between(rank_at(pair.first), rank_at(pair.second), true).at_least
                        : 0;
        link.slow = rate.at_most < slow_ratio * staged;
        if (!link.slow &&
            !(behind_kind && rate.at_most < lagging_ratio * rate_of(typical).at_least))
          continue;
        lagging_.insert(pair);
        link.bytes_per_second = rate.at_least;
        if (link.slow) warn_of_slow(link, staged, operation);
      }
    } catch (const LinkTimer::Failed& failed) {
      retire(failed.failure, operation);
    } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): no link is then called slow.
    }
    publish();
  }

  bool has_bypassed_link() const {
    return std::any_of(lagging_.begin(), lagging_.end(),
                       [this](const Pair& pair) { return links_.at(pair).bypassed; });
  }
  bool has_slow_link() const {
    return std::any_of(lagging_.begin(), lagging_.end(), [this](const Pair& pair) {
      return links_.at(pair).slow && links_.at(pair).bypassed;
    });
  }
  /// A rank that is like most others as a root, and then those that are not: the ends of a link
  /// that is slower than it should be.
  std::vector<int> telling_roots() const {
    if (lagging_.empty() || count() == 2) return {0};
    const auto [a, b] = *lagging_.begin();
    const int other = usual_root(count(), {lagging_.begin(), lagging_.end()});
    return {rank_at(other), rank_at(a), rank_at(b)};
  }

  /// When the first of the links that gave an error may be tried again.
  Duration retry_time(const Verdicts& verdicts) const {
    Duration first = Duration::max();
    for (const auto& [pair, link] : links_) {
      if (link.state != LinkState::failed) continue;
      const LinkVerdict* verdict = verdicts.find(ends_of(link));
      first = std::min(first, verdict != nullptr ? verdict->expires : Duration::zero());
    }
    return first;
  }

  /// Opens and probes the links that gave an error and have no verdict any more. If it throws, the
  /// one that it was probing stays out of use.
  void retry(LinkProbe* probe, const char* operation) {
    const Verdicts verdicts = table_.verdicts();
    for (auto& [pair, link] : links_) {
      if (link.state != LinkState::failed || verdicts.find(ends_of(link)) != nullptr) continue;
      const LinkReport before = link;
      link.state = LinkState::over_budget;
      link.reason = over_budget_reason;
      try {
        const std::vector<Pair> fitting = select();
        if (std::count(fitting.begin(), fitting.end(), pair) == 0) continue;
        if (!establish(pair, probe, operation)) continue;
      } catch (...) {
        link = before;
        throw;
      }
      monitor_.recovered(operation,
                         "the link between " + to_string(link.a) + " and " + to_string(link.b));
      publish();
    }
    publish();
  }

  /// Takes out of use each link that has a verdict. Returns whether any changed.
  bool follow(const Verdicts& verdicts, const char* operation) {
    bool changed = false;
    const LinkVerdict* doubt = nullptr;
    for (auto& [pair, link] : links_) {
      const LinkVerdict* verdict = verdicts.find(ends_of(link));
      if (verdict == nullptr || !applies(*verdict, link)) continue;
      changed = true;
      if (verdict->state == LinkState::suspended || verdict->state == LinkState::unproved) {
        link.state = verdict->state;
        link.reason = verdict->reason;
        doubt = verdict;
      } else {
        const char* when = verdict->state == LinkState::hung ? "" : "earlier in this process, ";
        take_out(link, verdict->state, operation, verdict->code, when + verdict->reason);
      }
    }
    if (doubt != nullptr) {
      monitor_.fell_back({Fallback::Cause::peer_unproved,
                          operation,
                          {},
                          0,
                          "links were " + doubt->reason + "; they are out of use"});
    }
    if (changed) publish();
    return changed;
  }

  /// Probes the open links again, for when wrong bytes have arrived in mid-run.
  void probe_again(LinkProbe& probe, const char* operation) {
    for (auto& [pair, link] : links_) {
      if (link.state == LinkState::open) passes(pair, probe, operation);
    }
    publish();
  }

  /// Probes the open links with larger copies than before, and leaves their rates as they are.
  void probe_larger(LinkProbe& probe, const char* operation) {
    for (auto& [pair, link] : links_) {
      for (const auto& [from, to] : {pair, Pair(pair.second, pair.first)}) {
        if (link.state != LinkState::open) break;
        const LinkProbe::Result result = probe.probe(rank_at(from), rank_at(to), false);
        if (result.failure) retire(*result.failure, operation);
      }
    }
  }

  /// Takes the link between the failure's two devices out of use in the whole process, unless it
  /// is out already.
  void retire(const Failure& failure, const char* operation) {
    LinkReport& link =
        links_.at(std::minmax(position(failure.devices.at(0)), position(failure.devices.at(1))));
    if (link.state != LinkState::open) return;
    if (failure.kind == Failure::Kind::link_mismatch) {
      take_out(link, LinkState::corrupt, operation, failure.code,
               failure.what + corrupt_link_hint(link.link));
    } else {
      take_out(link, LinkState::failed, operation, failure.code, failure.what);
    }
    table_.retire(ends_of(link), {link.state, failure.code, link.reason});
    publish();
  }

  /// Takes every open link out of use until the next open().
  void suspend(const std::string& reason) {
    for (auto& [pair, link] : links_) {
      if (link.state != LinkState::open) continue;
      link.state = LinkState::suspended;
      link.reason = reason + "; reprobe() tries it again";
    }
    publish();
  }

  /// Tells the process that NCCL hung, perhaps on any of these links, open or not.
  void suspect_all() {
    const LinkVerdict suspicion{LinkState::suspended, 0,
                                "suspended when NCCL hung, perhaps on one of them, until reprobe() "
                                "has had the dp command try them in a child process"};
    table_.change_verdicts([&](Verdicts& verdicts) {
      for (auto& [pair, link] : links_) {
        if (!link.link.capable) continue;
        // The other verdicts say more than this one, and keep NCCL away too.
        const LinkVerdict* old = verdicts.find(ends_of(link));
        if (old == nullptr || old->state == LinkState::failed) {
          verdicts.links[ends_of(link)] = suspicion;
        }
        if (!applies(suspicion, link)) continue;
        link.state = suspicion.state;
        link.reason = suspicion.reason;
      }
    });
    publish();
  }

  /// Between ranks. Those that share a GPU are always joined.
  Rates rates(bool with_bypassed = true) const {
    const DeviceList& ranks = executor_.ranks();
    Rates rates = no_links(ranks.size());
    for (std::size_t a = 0; a < ranks.size(); ++a) {
      for (std::size_t b = 0; b < a; ++b) {
        if (ranks[a] == ranks[b]) {
          rates[a][b] = rates[b][a] = nominal_rate({LinkKind::self, 0, true});
          continue;
        }
        const LinkReport& link = links_.at(std::minmax(position(ranks[a]), position(ranks[b])));
        if (link.state == LinkState::open && (with_bypassed || !link.bypassed))
          rates[a][b] = rates[b][a] = nominal_rate(link.link);
      }
    }
    return rates;
  }

 private:
  using Pair = LinkTable::Pair;

  /// A link is slow below this share of staging's rate.
  static constexpr double slow_ratio = 0.5;
  /// It lags if it is slow, or below this share of the rate of its kind.
  static constexpr double lagging_ratio = 0.7;
  /// Much of a probe's time is its launch, so there a lagging link can come this close to its kind.
  static constexpr double suspect_ratio = 0.93;

  static GpuPair ends_of(const LinkReport& link) { return std::minmax(link.a, link.b); }
  int count() const { return static_cast<int>(gpus_.size()); }
  int position(Device device) const {
    return static_cast<int>(std::find(gpus_.begin(), gpus_.end(), device) - gpus_.begin());
  }
  int rank_at(int gpu) const {
    const DeviceList& ranks = executor_.ranks();
    return static_cast<int>(std::find(ranks.begin(), ranks.end(), gpus_[gpu]) - ranks.begin());
  }

  /// A link that may be opened starts out as over the budget.
  void reset(LinkReport& link, const std::string& why_unused) const {
    link = {link.a, link.b, link.link, LinkState::over_budget, over_budget_reason};
    exclude_if_unwanted(link, options_, why_unused);
  }

  /// Whether the verdict changes anything for this group.
  bool applies(const LinkVerdict& verdict, const LinkReport& link) const {
    // A mere suspicion must not leave the group without any route.
    if (verdict.state == LinkState::suspended && !is_allowed(options_, Transport::staged)) {
      return false;
    }
    if (link.state == LinkState::open || link.state == LinkState::over_budget) return true;
    // These verdicts also keep NCCL away, which a link that is merely out of use does not.
    return (verdict.state == LinkState::corrupt || verdict.state == LinkState::hung) &&
           (link.state == LinkState::refused || link.state == LinkState::failed ||
            link.state == LinkState::suspended);
  }

  /// Verdicts go only now, so that a reprobe which is cut short clears none. A link that could not
  /// be opened is open for no other group either, so its next user will probe it.
  void share_passes(bool probed, bool clear) {
    table_.change_verdicts([&](Verdicts& verdicts) {
      for (const auto& [pair, link] : links_) {
        const bool open = link.state == LinkState::open;
        if (open && probed) verdicts.tried_links.insert(ends_of(link));
        if (clear &&
            (open || link.state == LinkState::over_budget || link.state == LinkState::refused)) {
          verdicts.links.erase(ends_of(link));
        }
      }
    });
  }

  std::vector<Pair> select() const {
    std::vector<Pair> candidates;
    for (const auto& [pair, link] : links_) {
      if (link.state == LinkState::open || link.state == LinkState::over_budget)
        candidates.push_back(pair);
    }
    return table_.select(topology_, candidates, options_.peer_cap);
  }

  /// Opens and probes a link. False if it is of no use.
  bool establish(const Pair& pair, LinkProbe* probe, const char* operation) {
    LinkReport& link = links_.at(pair);
    link.state = LinkState::open;
    link.reason.clear();
    return table_.open(
        link.a, link.b, [&] { return probe == nullptr || passes(pair, *probe, operation); },
        [&](Device from, Device to, Status status) {
          if (status.fatal()) fail(executor_.driver(), status, operation, from);
          take_out(link, LinkState::refused, operation, status.code,
                   "from " + to_string(from) + " to " + to_string(to) + ", " +
                       explain(executor_.driver(), status));
        });
  }

  /// Probes and times both directions of an open link, and retires it if that fails.
  bool passes(const Pair& pair, LinkProbe& probe, const char* operation) {
    std::vector<double> rates;
    for (const auto& [from, to] : {pair, Pair(pair.second, pair.first)}) {
      const LinkProbe::Result result = probe.probe(rank_at(from), rank_at(to), false);
      if (result.failure) {
        retire(*result.failure, operation);
        return false;
      }
      rates.push_back(result.bytes_per_second);
    }
    links_.at(pair).bytes_per_second = std::min(rates[0], rates[1]);
    return true;
  }

  /// Of the open links of its kind, the one with the median rate.
  Pair typical_like(const Link& kind) const {
    std::vector<std::pair<double, Pair>> alike;
    for (const auto& [pair, link] : links_) {
      if (link.state == LinkState::open && link.link.kind == kind.kind &&
          link.link.nvlinks == kind.nvlinks) {
        alike.emplace_back(link.bytes_per_second, pair);
      }
    }
    std::sort(alike.begin(), alike.end());
    return alike.at(alike.size() / 2).second;
  }

  void warn_of_slow(const LinkReport& link, double staged, const char* operation) const {
    const auto megabytes = [](double rate) { return std::to_string(std::llround(rate / 1e6)); };
    std::vector<GpuPair> slow;
    for (const auto& [pair, each] : links_) {
      if (each.slow) slow.push_back(ends_of(each));
    }
    monitor_.warn(operation, ": the link between " + to_string(link.a) + " and " +
                                 to_string(link.b) + " carries " +
                                 megabytes(link.bytes_per_second) + " MB/s, and staging " +
                                 megabytes(staged) + " MB/s. To keep all traffic off it, set " +
                                 avoid_links_setting(options_.avoid_links, slow));
  }

  /// dp's own routes go round a lagging link where the other links join its ends. Unless the user
  /// has put peer copies first, they also leave one that is slower than the host.
  void choose_bypasses() {
    if (lagging_.empty()) return;
    Rates good = no_links(count());
    for (const auto& [pair, link] : links_) {
      if (link.state == LinkState::open && lagging_.count(pair) == 0)
        good[pair.first][pair.second] = good[pair.second][pair.first] = 1;
    }
    const std::vector<int> island = islands_of(good);
    for (const Pair& pair : lagging_) {
      LinkReport& link = links_.at(pair);
      link.bypassed = link.state == LinkState::open && (island[pair.first] == island[pair.second] ||
                                                        (link.slow && !has_chosen_order(options_)));
    }
  }

  void take_out(LinkReport& link, LinkState state, const char* operation, int code,
                std::string reason) {
    link.state = state;
    link.reason = std::move(reason);
    monitor_.fell_back({link_cause_of(state),
                        operation,
                        {link.a, link.b},
                        code,
                        link.reason + "; that link is out of use"});
  }

  void publish() {
    choose_bypasses();
    monitor_.update([this](Report& report) {
      report.links.clear();
      for (const auto& [pair, link] : links_) report.links.push_back(link);
    });
  }

  /// Probes the way through the host from each GPU to the next, and times it.
  void probe_staging(LinkProbe& probe) {
    for (int gpu = 0; gpu < count() && count() > 1; ++gpu) {
      const LinkProbe::Result result =
          probe.probe(rank_at(gpu), rank_at((gpu + 1) % count()), true);
      if (result.failure) probe.throw_broken(*result.failure);
      staged_rates_[gpu] = result.bytes_per_second;
    }
  }

  Executor& executor_;
  const Options& options_;
  Monitor& monitor_;
  LinkTable& table_;
  std::vector<Device> gpus_;
  Topology topology_;
  std::map<Pair, LinkReport> links_;  // By positions in gpus_, lower first.
  std::map<int, double> staged_rates_;
  std::set<Pair> lagging_;  // Confirmed to be slower than staging or than their kind.
};

}  // namespace dp::detail
