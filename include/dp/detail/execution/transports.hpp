#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "dp/detail/execution/group_links.hpp"
#include "dp/detail/execution/group_nccl.hpp"
#include "dp/detail/execution/stream_transports.hpp"

namespace dp::detail {

/// Keeps track of which transports work among a group's ranks. It opens them, retires those that
/// fail here or in another group, and after each change makes a new Router.
class Transports final : public StreamTransports {
 public:
  Transports(Executor& executor, const char* call)
      : executor_(executor),
        options_(executor.options()),
        monitor_(executor.monitor()),
        table_(LinkTable::of(executor.driver())),
        links_(executor, call) {}

  const DeviceList& devices() const override { return executor_.ranks(); }
  const Router& router() const override { return router_; }
  std::uint64_t generation() const override { return generation_; }

  /// The same without NCCL, and with `bypassing` also without the links that dp goes round. This
  /// and the next last until the generation changes.
  const Router& peer_router(bool bypassing = true) {
    bypassing = bypassing && links_.has_bypassed_link();
    if (!bypassing && !nccl_.in_use()) return router_;
    std::optional<Router>& router = peer_routers_.at(bypassing ? 1 : 0);
    if (!router) router.emplace(rates(!bypassing), options_.transports);
    return *router;
  }
  const Router& host_router() {
    if (!host_router_) host_router_.emplace(no_links(ranks()), std::vector{Transport::staged});
    return *host_router_;
  }
  bool has_slow_link() const { return links_.has_slow_link(); }
  std::vector<int> telling_roots() const { return links_.telling_roots(); }
  /// What the latest open() has used of Options::measure_budget.
  Duration time_spent_on_links() const { return time_spent_on_links_; }

  /// Opens and probes the links and then NCCL, as far as `probing` lets it pass the process's
  /// verdicts. Throws TransferError if no allowed transport then joins the ranks.
  void open(const char* call, const char* operation, Probing probing,
            const UnprovedLinks& unproved) {
    std::optional<LinkProbe> wanted;
    if (options_.prove && ranks() > 1) wanted.emplace(executor_, call, operation);
    LinkProbe* probe = wanted ? &*wanted : nullptr;
    try {
      hung_ = false;
      probed_bytes_ = LinkProbe::first_size(options_);
      // Its settings bear on the links too.
      if (allowed(Transport::nccl) && ranks() > 1) {
        nccl_.load();
      }
      links_.open(probe, why_links_unused(options_, nccl_.library().p2p_disabled), probing,
                  unproved, operation);
      const Duration start = executor_.driver().now();
      links_.confirm_slow_links(start + options_.measure_budget / 2, call, operation);
      time_spent_on_links_ = executor_.driver().now() - start;
      nccl_.start(probe, probing, call, operation);
    } catch (const Error& error) {
      // Whatever was not probed must carry nothing.
      links_.suspend("its proof was cut short");
      nccl_.set_off(std::string("its proof was cut short: ") + error.what());
      refresh();
      throw;
    }
    refresh();
    if (ranks() > 1 && !router_.first_transport()) throw_unjoined(call, nullptr);
  }

  /// No plan may be in flight.
  void follow_verdicts(const char* operation) override {
    const std::uint64_t version = table_.version();
    if (version == followed_) return;
    const Verdicts verdicts = table_.verdicts();
    const bool had_nccl = nccl_.in_use();
    if (const auto& nccl = verdicts.nccl; had_nccl && nccl) {
      nccl_.drop(nccl->cause, operation, nccl->code, nccl->reason);
    }
    const bool links_changed = links_.follow(verdicts, operation);
    nccl_.keep_off_bad_links(operation);
    if (links_changed || had_nccl != nccl_.in_use()) refresh();
    followed_ = version;
  }

  /// Probes the links and the NCCL that gave an error, if their wait has ended, and takes what
  /// passes back into use. It throws no Error but Unrecoverable. No plan may be in flight.
  void retry_if_due(const char* call) {
    if (!has_come(retry_at_)) return;
    constexpr const char* operation = "reprobe";
    follow_verdicts(operation);
    // Another group may have tried them since, and failed.
    retry_at_ = retry_time();
    if (!has_come(retry_at_)) return;
    const Monitor::Scope scope(executor_.driver(), Phase::setup, operation);
    try {
      monitor_.journal(operation, 0, "proofs", [&] {
        retry(call, operation);
        return true;
      });
    } catch (const Unrecoverable&) {
      throw;
    } catch (const Error& error) {
      refresh();
      retry_at_ = cut_short_.after_error(executor_.driver().now());
      monitor_.warn(operation, std::string(": put off, after this error: ") + error.what());
    }
  }

  bool is_nccl_due() const override {
    return has_come(retry_at_) && has_come(nccl_.retry_time(table_.verdicts()));
  }
  void restart_nccl(const char* operation) override {
    nccl_.retry(nullptr, communicator_call, operation);
    refresh();
  }

  /// Where operations may go unchecked, first probes at the size of the plan's largest transfer.
  /// Returns whether it probed, in which case the plan must be made again.
  bool probe_for(const Plan& plan, const Collective& collective) {
    if (!options_.prove || options_.verify_every == 1 || plan.by_kernels) return false;
    const std::uint64_t wanted = std::min(largest_transfer(plan), largest_copy);
    if (wanted <= probed_bytes_) return false;
    // Powers of two keep a series of growing plans to a few probes.
    std::uint64_t bytes = 1;
    while (bytes < wanted) bytes *= 2;
    const std::uint64_t before = generation_;
    probe_up_to(bytes, collective.call, collective.name);
    return generation_ != before;
  }

  /// Probes NCCL and the open links with transfers of this size, and retires what fails.
  void probe_up_to(std::uint64_t bytes, const char* call, const char* operation) {
    if (bytes <= probed_bytes_) return;
    if (!nccl_.in_use() && links_.find({LinkState::open}) == nullptr) return;
    std::uint64_t reached = 0;
    try {
      LinkProbe probe(executor_, call, operation, bytes);
      // NCCL goes first, because a link that hangs under NCCL can still be survived.
      if (nccl_.in_use()) {
        if (const std::optional<Failure> failure = probe.probe_nccl()) {
          retire_nccl(*failure, operation);
        }
      }
      links_.probe_larger(probe, operation);
      reached = probe.large_size();
    } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): the warning below covers it.
    } catch (const Error&) {
      nccl_.keep_off_bad_links(operation);
      refresh();
      throw;
    }
    if (reached < bytes) {
      monitor_.warn(operation, ": memory is too short to probe transfers of " +
                                   std::to_string(bytes) + " bytes; DP_VERIFY=always checks them");
    }
    probed_bytes_ = bytes;
    nccl_.keep_off_bad_links(operation);
    refresh();
  }

  /// Router::choose, or a TransferError that says why there is no way.
  Algorithm choose(const Collective& collective, Checking checking) const {
    const std::optional<Algorithm> algorithm = router_.choose(collective, checking);
    if (!algorithm) throw_unjoined(collective.call, router_.why_not_nccl(collective));
    return *algorithm;
  }

  bool has_nccl() const override { return nccl_.in_use(); }
  const NcclLibrary& nccl_library() const override { return nccl_.library(); }
  void decline_nccl(const std::string& reason, const char* operation) override {
    operation != nullptr ? nccl_.drop(Fallback::Cause::nccl_unsafe, operation, 0, reason)
                         : nccl_.set_off(reason);
    refresh();
  }

  void take_out(const Failure& failure, const char* operation) override {
    if (failure.from_nccl()) {
      retire_nccl(failure, operation);
    } else {
      links_.retire(failure, operation);
    }
    if (failure.kind == Failure::Kind::link_mismatch) nccl_.keep_off_bad_links(operation);
    refresh();
  }

  /// The same, and after wrong bytes it probes the other links. Nothing is in flight.
  void retire(const Failure& failure, const Collective& collective) {
    take_out(failure, collective.name);
    if (failure.kind != Failure::Kind::nccl_mismatch &&
        failure.kind != Failure::Kind::link_mismatch) {
      return;
    }
    // A corrupt link is seldom the only one, and operations that are not verified would use the
    // others.
    try {
      if (options_.prove && links_.find({LinkState::open}) != nullptr) {
        LinkProbe probe(executor_, collective.call, collective.name);
        links_.probe_again(probe, collective.name);
      }
    } catch (const Unrecoverable&) {
      throw;
    } catch (const Error& error) {
      links_.suspend("its proof was cut short");
      monitor_.fell_back(
          {Fallback::Cause::peer_unproved,
           collective.name,
           {},
           error.code(),
           std::string("the other links could not be proved again, and wait for reprobe(): ") +
               error.what()});
    }
    refresh();
  }

 private:
  int ranks() const { return static_cast<int>(executor_.ranks().size()); }

  bool allowed(Transport transport) const { return is_allowed(options_, transport); }

  bool has_come(Duration time) const {
    return time != Duration::max() && executor_.driver().now() >= time;
  }
  Duration retry_time() const {
    const Verdicts verdicts = table_.verdicts();
    return std::min(links_.retry_time(verdicts), nccl_.retry_time(verdicts));
  }

  void retry(const char* call, const char* operation) {
    std::optional<LinkProbe> wanted;
    if (options_.prove) wanted.emplace(executor_, call, operation);
    LinkProbe* probe = wanted ? &*wanted : nullptr;
    probed_bytes_ = LinkProbe::first_size(options_);
    links_.retry(probe, operation);
    nccl_.keep_off_bad_links(operation);
    if (has_come(nccl_.retry_time(table_.verdicts()))) {
      nccl_.retry(probe, call, operation);
      if (nccl_.in_use()) monitor_.recovered(operation, "NCCL");
      if (nccl_.has_hung()) suspect_links();
    }
    refresh();
  }

  /// The bytes of the plan's largest copy between two GPUs, or NCCL call.
  std::uint64_t largest_transfer(const Plan& plan) const {
    std::uint64_t largest = 0;
    for (const Step& step : plan.steps) {
      const PlanStream& stream = plan.streams[step.stream];
      if (stream.kind == PlanStream::Kind::link &&
          executor_.ranks()[stream.rank] != executor_.ranks()[stream.peer]) {
        largest = std::max(largest, step.bytes);
      }
      const auto* nccl = std::get_if<NcclStep>(&step.action);
      if (nccl == nullptr) continue;
      for (const NcclStep::Entry& entry : nccl->entries) {
        largest = std::max<std::uint64_t>(largest, entry.call.elements * size_of(entry.call.dtype));
      }
    }
    return largest;
  }

  [[noreturn]] void throw_unjoined(const char* call, const char* unfit) const {
    std::string reasons;
    int code = 0;
    if (allowed(Transport::nccl)) {
      reasons += " NCCL: " + (unfit != nullptr && nccl_.in_use() ? unfit : nccl_.why_off()) + ".";
      code = nccl_.code();
    }
    if (allowed(Transport::p2p)) reasons += " P2P: " + p2p_summary() + ".";
    throw TransferError(std::string(call) + ": no allowed transport joins the ranks." + reasons +
                            " Add staged to the transports (DP_TRANSPORTS).",
                        links_.gpus(), code);
  }

  /// For a failure on links that have not just passed their own probes.
  void retire_nccl(const Failure& failure, const char* operation) {
    nccl_.retire(failure, operation);
    if (nccl_.has_hung()) suspect_links();
  }

  void suspect_links() {
    if (allowed(Transport::staged)) {
      hung_ = true;
      links_.suspend("NCCL hung, perhaps on this link");
    }
    if (!nccl_.library().p2p_disabled) links_.suspect_all();
  }

  std::string p2p_summary() const {
    if (!allowed(Transport::p2p)) return why_not_allowed(options_, Transport::p2p);
    if (ranks() == 1) return "there is one rank";
    if (router_.connected()) return "peer links join all ranks";
    const LinkReport* broken =
        links_.find({LinkState::refused, LinkState::failed, LinkState::corrupt,
                     LinkState::suspended, LinkState::hung, LinkState::unproved});
    if (broken == nullptr) {
      broken = links_.find(
          {LinkState::avoided, LinkState::unused, LinkState::over_budget, LinkState::incapable});
    }
    if (broken == nullptr) return "NCCL hung, so transfers go through the host until reprobe()";
    return "peer links do not join all ranks (" + to_string(broken->a) + " and " +
           to_string(broken->b) + ": " + broken->reason + ")";
  }

  Rates rates(bool with_bypassed) const {
    return allowed(Transport::p2p) && !hung_ ? links_.rates(with_bypassed) : no_links(ranks());
  }

  void refresh() {
    NcclSupport nccl{nccl_.in_use(), nccl_.library().p2p_disabled || !links_.short_of_slots()};
    for (const Gpu& gpu : links_.topology().gpus) {
      nccl.float8 =
          nccl.float8 && nccl_reduces_float8(nccl_.library().version, gpu.compute_capability);
    }
    router_ = Router(rates(true), options_.transports, nccl);
    peer_routers_ = {};
    ++generation_;
    retry_at_ = retry_time();
    monitor_.update([&](Report& report) {
      const auto set = [&](Transport transport, bool available, const std::string& reason) {
        report[transport].available = available;
        report[transport].reason = reason;
      };
      set(Transport::nccl, nccl_.in_use(),
          nccl_.in_use() ? (options_.prove ? "started and proved" : "started") : nccl_.why_off());
      set(Transport::p2p, router_.linked(), p2p_summary());
      set(Transport::staged, allowed(Transport::staged),
          allowed(Transport::staged) ? "joins any two ranks"
                                     : why_not_allowed(options_, Transport::staged));
    });
  }

  Executor& executor_;
  const Options& options_;
  Monitor& monitor_;
  LinkTable& table_;
  GroupLinks links_;
  GroupNccl nccl_{executor_, links_};
  bool hung_ = false;  // NCCL timed out in an operation, and nothing has been probed since.
  std::uint64_t followed_ = 0;  // The version of the verdicts that this group has followed.
  std::uint64_t probed_bytes_ = 0;
  Duration retry_at_ = Duration::max();  // No route that gave an error is due before then.
  Backoff cut_short_;                    // For retries that could not be made, as without memory.
  Duration time_spent_on_links_{};
  Router router_;
  std::array<std::optional<Router>, 2> peer_routers_;
  std::optional<Router> host_router_;
  std::uint64_t generation_ = 0;
};

}  // namespace dp::detail
