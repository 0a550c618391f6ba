#include "dp/detail/execution/process_transports.hpp"

#include <algorithm>

#include "dp/detail/driver/devices.hpp"
#include "dp/detail/execution/group_links.hpp"
#include "dp/detail/execution/nccl_reasons.hpp"
#include "execution/shared_options.hpp"

namespace dp::detail {
namespace {

constexpr const char* construction = "construction";

bool may_carry(const LinkReport& link) {
  return link.state == LinkState::open || link.state == LinkState::over_budget;
}

}  // namespace

ProcessTransports::ProcessTransports(Executor& executor, ProcessGroup& processes)
    : executor_(executor),
      driver_(executor.driver()),
      sharing_(sharing_of(driver_)),
      options_(executor.options()),
      monitor_(executor.monitor()),
      table_(LinkTable::of(driver_)),
      processes_(processes),
      own_device_(executor.ranks().front()),
      starting_(construction) {
  require_same_options(processes_, options_);
  identify_gpus();
  monitor_.update([this](Report& report) {
    report.ranks = devices_;
    report.topology = topology_;
  });
}

void ProcessTransports::identify_gpus() {
  struct RankGpu {
    GpuIdentity identity;
    int ordinal;
    FixedText<256> name;
    int compute_capability;
    std::uint64_t memory_bytes;
  };
  std::vector<GpuIdentity> visible(count_gpus(driver_, communicator_call));
  for (int gpu = 0; gpu < static_cast<int>(visible.size()); ++gpu)
    check(driver_, sharing_.identify(gpu, visible[gpu]), communicator_call, gpu);
  const GpuIdentity& own = visible.at(own_device_.ordinal());
  const Gpu gpu = monitor_.snapshot().topology.gpus.at(0);
  const std::vector<RankGpu> gpus = processes_.all_gather(
      RankGpu{own, processes_.gpu_number().value_or(own_device_).ordinal(),
              FixedText<256>(gpu.name), gpu.compute_capability, gpu.memory_bytes});

  // Masks can give two GPUs one number, or one GPU two. They are then numbered by their first
  // ranks.
  bool numbers_agree = true;
  for (const RankGpu& a : gpus) {
    for (const RankGpu& b : gpus) {
      numbers_agree =
          numbers_agree && (a.ordinal == b.ordinal) == (a.identity.uuid == b.identity.uuid);
    }
  }
  std::array<Link, protocol::most_ranks> own_links;
  for (int rank = 0; rank < processes_.size(); ++rank) {
    const RankGpu& theirs = gpus[rank];
    const auto is_it = [&](const GpuIdentity& each) { return each.uuid == theirs.identity.uuid; };
    int first = 0;
    while (!is_it(gpus[first].identity)) ++first;
    devices_.emplace_back(numbers_agree ? theirs.ordinal : first);
    gpu_of_.push_back(first < rank ? gpu_of_[first] : static_cast<int>(in_table_.size()));
    if (first < rank) continue;
    topology_.gpus.push_back({devices_.back(), theirs.name.str(), theirs.identity.bus_id.data(),
                              theirs.compute_capability, theirs.memory_bytes});
    const auto seen = std::find_if(visible.begin(), visible.end(), is_it);
    in_table_.push_back(seen != visible.end() ? Device(static_cast<int>(seen - visible.begin()))
                                              : table_.number_for_hidden(theirs.identity.uuid));
    Link& link = own_links.at(gpu_of_.back());
    if (is_it(own)) {
      link = {LinkKind::self, 0, false};
    } else if (seen == visible.end()) {
      link = sharing_.link_to_hidden(own, theirs.identity);
    } else {
      Topology two;
      check(driver_, driver_.detect(DeviceList{own_device_, in_table_.back()}, two),
            communicator_call, own_device_);
      link = two.links[0][1];
    }
  }

  const auto rows = processes_.all_gather(own_links);
  topology_.links.assign(in_table_.size(), std::vector<Link>(in_table_.size()));
  for (int a = 0; a < processes_.size(); ++a) {
    for (int b = a + 1; b < processes_.size(); ++b) {
      const auto [low, high] = pair_of(a, b);
      Link link = rows[a].at(gpu_of_[b]);
      link.capable = link.capable && rows[b].at(gpu_of_[a]).capable;
      topology_.links[low][high] = topology_.links[high][low] = link;
      links_[{low, high}] = {topology_.gpus[low].device, topology_.gpus[high].device, link,
                             LinkState::over_budget, over_budget_reason};
    }
    topology_.links[gpu_of_[a]][gpu_of_[a]].kind = LinkKind::self;
  }
}

void ProcessTransports::open(ProtocolMemory& memory) {
  load_nccl();
  const std::vector<Pair> chosen = choose_links();
  import_inboxes(memory, chosen);
  processes_.barrier();
  follow_notices(construction);
  refresh();
}

void ProcessTransports::load_nccl() {
  why_no_nccl_ = why_nccl_unneeded(options_, processes_.size());
  if (!has_nccl()) return;
  library_ = driver_.load_nccl(options_.nccl_path);
  monitor_.update([this](Report& report) {
    report.versions.nccl = library_.version;
    report.versions.nccl_path = library_.path;
  });
  if (processes_.has_remote_ranks()) {
    why_no_nccl_ = "it is used only between machines";
    return;
  }
  const std::vector<int> versions = processes_.all_gather(library_.version);
  if (in_table_.size() < devices_.size() && !library_.shares_gpus) {
    post_nccl(std::nullopt, 0, nccl_shares_no_gpu);
  } else if (!library_.problem.empty()) {
    post_nccl(Fallback::Cause::nccl_missing, 0, library_.problem);
  } else if (versions[0] != 0 && library_.version != versions[0]) {
    post_nccl(Fallback::Cause::nccl_missing, 0,
              "NCCL is " + nccl_version_text(library_.version) + ", and rank 0 has " +
                  nccl_version_text(versions[0]));
  }
}

std::vector<ProcessTransports::Pair> ProcessTransports::choose_links() {
  struct Slots {
    FixedText<200> why_unused;
    bool nccl_p2p_disabled;
    int taken;
    protocol::RankSet open;  ///< The positions of the GPUs to which it has a link already.
  };
  Slots own{FixedText<200>(is_allowed(options_, Transport::p2p)
                               ? why_links_unused(options_, library_.p2p_disabled)
                               : why_not_allowed(options_, Transport::p2p)),
            library_.p2p_disabled, table_.slots_taken(own_device_), 0};
  for (unsigned gpu = 0; gpu < in_table_.size(); ++gpu) {
    if (table_.is_open(own_device_, in_table_[gpu])) own.open |= protocol::only(gpu);
  }
  post_verdicts();
  const std::vector<Slots> all = processes_.all_gather(own);

  std::string why_unused;
  std::vector<int> taken(in_table_.size());
  std::vector<protocol::RankSet> open(in_table_.size());
  for (int rank = 0; rank < processes_.size(); ++rank) {
    if (why_unused.empty()) why_unused = all[rank].why_unused.str();
    library_.p2p_disabled = library_.p2p_disabled && all[rank].nccl_p2p_disabled;
    taken[gpu_of_[rank]] = std::max(taken[gpu_of_[rank]], all[rank].taken);
    open[gpu_of_[rank]] |= all[rank].open;
  }
  for (auto& [pair, link] : links_) {
    if (link.a != link.b) exclude_if_unwanted(link, options_, why_unused);
    if (link.a == link.b && !is_allowed(options_, Transport::p2p)) link.state = LinkState::unused;
  }
  follow_notices(construction);
  // Later notices must not reach a rank that has yet to choose.
  processes_.barrier();

  std::vector costs(taken.size(), std::vector(taken.size(), LinkCost::excluded));
  std::vector<Pair> within_gpus;
  for (const auto& [pair, link] : links_) {
    const auto [a, b] = pair;
    if (link.state != LinkState::over_budget) continue;
    if (a == b) within_gpus.push_back(pair);
    const bool free = link.link.kind == LinkKind::nvswitch ||
                      (protocol::has(open[a], b) && protocol::has(open[b], a));
    costs[a][b] = free ? LinkCost::free : LinkCost::slot;
  }
  std::vector<Pair> chosen =
      LinkSelection(topology_, std::move(costs), std::move(taken), options_.peer_cap).choose();
  chosen.insert(chosen.end(), within_gpus.begin(), within_gpus.end());
  return chosen;
}

void ProcessTransports::import_inboxes(ProtocolMemory& memory, const std::vector<Pair>& chosen) {
  for (const Pair& pair : chosen) {
    links_.at(pair).state = LinkState::open;
    links_.at(pair).reason.clear();
  }
  struct Inbox {
    std::optional<IpcHandle> handle;
    protocol::Vector* address;
  };
  IpcHandle own{};
  const Status exported = chosen.empty() ? Status{} : memory.export_inbox(own);
  const std::vector<Inbox> inboxes = processes_.all_gather(
      Inbox{exported.ok() ? std::optional(own) : std::nullopt, memory.inbox()});
  for (int peer = 0; peer < processes_.size(); ++peer) {
    if (peer == processes_.rank()) continue;
    const Pair pair = pair_of(processes_.rank(), peer);
    if (links_.at(pair).state != LinkState::open) continue;
    Status status = exported;
    if (processes_.is_in_this_process(peer)) {
      status = {};
      memory.use_inbox(peer, inboxes[peer].address);
      if (pair.first != pair.second) {
        table_.open(
            own_device_, in_table_[gpu_of_[peer]], [] { return true; },
            [&](Device, Device, Status refusal) { status = refusal; });
      }
    } else if (const auto& handle = inboxes[peer].handle; status.ok() && handle) {
      // A peer that has no handle says so itself.
      status = memory.import_inbox(peer, *handle);
      if (status.ok() && pair.first != pair.second)
        table_.set_open(own_device_, in_table_[gpu_of_[peer]], true);
    }
    if (status.fatal()) fail(driver_, status, communicator_call, own_device_);
    if (status.ok()) continue;
    post_link(peer, LinkState::refused, status.code,
              "from " + processes_.name_of(processes_.rank()) + " to " + processes_.name_of(peer) +
                  ", " + explain(driver_, status));
  }
}

bool ProcessTransports::agree_on_nccl() {
  follow_verdicts(starting_);
  if (processes_.everywhere(has_nccl())) return true;
  follow_verdicts(starting_);
  executor_.nccl().abort();
  return false;
}

void ProcessTransports::start_nccl() {
  NcclId own{};
  Status status = processes_.rank() == 0 ? sharing_.make_nccl_id(own) : Status{};
  const auto id = processes_.all_gather(status.ok() ? std::optional(own) : std::nullopt).front();
  NcclSession& nccl = executor_.nccl();
  // Once one rank has given up, the others would wait for it until their deadlines.
  nccl.give_up_if([this] {
    follow_notices(starting_);
    return !has_nccl() || processes_.failure();
  });
  if (id) {
    status = nccl.start_with([&](std::unique_ptr<Communicators>& made) {
      return sharing_.connect_rank(own_device_, {*id, processes_.rank(), processes_.size()}, made);
    });
  }
  if (status.fatal()) fail(driver_, status, communicator_call, own_device_);
  if (status.ok()) return;
  post_nccl(Fallback::Cause::nccl_init, status.pending() ? 0 : status.code,
            nccl_start_text(executor_, status, topology_));
}

bool ProcessTransports::is_nccl_due() const {
  const auto is_obstacle = [this](const auto& entry) {
    return !library_.p2p_disabled && !why_nccl_must_avoid(entry.second).empty();
  };
  return nccl_gave_error_ && !table_.verdicts().nccl &&
         std::none_of(links_.begin(), links_.end(), is_obstacle);
}

void ProcessTransports::restart_nccl(const char* operation) {
  starting_ = operation;
  // The caller's barrier has made all notices of the old NCCL visible, so none can strike the new.
  follow_notices(operation);
  if (!processes_.everywhere(is_nccl_due())) return;
  why_no_nccl_.clear();
  nccl_gave_error_ = posted_nccl_ = false;
  refresh();
  start_nccl();
}

void ProcessTransports::follow_verdicts(const char* operation) {
  follow_notices(operation);
  if (std::exchange(followed_, table_.version()) == table_.version()) return;
  post_verdicts();
  follow_notices(operation);
}

void ProcessTransports::decline_nccl(const std::string& reason, const char* operation) {
  // What this rank has seen may be the effect of another's notice.
  follow_notices(operation != nullptr ? operation : construction);
  post_nccl(operation != nullptr ? std::optional(Fallback::Cause::nccl_unsafe) : std::nullopt, 0,
            reason);
  follow_notices(operation != nullptr ? operation : construction);
}

void ProcessTransports::take_out(const Failure& failure, const char* operation) {
  follow_notices(operation);
  // A rank that dies or fails makes NCCL and its links fail too, through no fault of theirs. One
  // that exits in the middle of a call does that to NCCL.
  if (processes_.failure()) return;
  for (int rank = 0; failure.from_nccl() && rank < processes_.size(); ++rank) {
    if (processes_.loss_of(rank) && failure.kind != Failure::Kind::nccl_mismatch) return;
  }
  if (failure.from_nccl()) {
    post_nccl(nccl_cause_of(failure), failure.code,
              nccl_failure_text(executor_, failure, topology_));
  } else {
    const auto peer = static_cast<int>(
        std::find(devices_.begin(), devices_.end(), failure.devices.at(0)) - devices_.begin());
    post_link(peer, LinkState::corrupt, failure.code,
              failure.what + corrupt_link_hint(links_.at(pair_of(processes_.rank(), peer)).link));
  }
  follow_notices(operation);
}

void ProcessTransports::post_link(int peer, LinkState state, int code, const std::string& reason) {
  if (!may_carry(links_.at(pair_of(processes_.rank(), peer))) || protocol::has(posted_links_, peer))
    return;
  posted_links_ |= protocol::only(peer);
  const bool suspected = state == LinkState::suspended || state == LinkState::unproved;
  processes_.post({processes_.rank(), peer, state,
                   suspected ? Fallback::Cause::peer_unproved : link_cause_of(state), code,
                   FixedText<1000>(reason)});
}

void ProcessTransports::post_nccl(std::optional<Fallback::Cause> cause, int code,
                                  const std::string& reason) {
  if (!has_nccl() || std::exchange(posted_nccl_, true)) return;
  const std::string where = cause ? "on " + processes_.name_of(processes_.rank()) + ", " : "";
  processes_.post({-1, -1, LinkState::failed, cause, code, FixedText<1000>(where + reason)});
}

void ProcessTransports::post_verdicts() {
  const Verdicts verdicts = table_.verdicts();
  if (verdicts.nccl) post_nccl(verdicts.nccl->cause, verdicts.nccl->code, verdicts.nccl->reason);
  for (int peer = 0; peer < processes_.size(); ++peer) {
    if (const LinkVerdict* verdict = verdicts.find(in_table(pair_of(processes_.rank(), peer)))) {
      post_link(peer, verdict->state, verdict->code,
                "earlier in the process of " + processes_.name_of(processes_.rank()) + ", " +
                    verdict->reason);
    }
  }
}

void ProcessTransports::follow_notices(const char* operation) {
  bool changed = false;
  const auto follow = [&] {
    while (const std::optional<Notice> notice = processes_.next_notice()) {
      notice->a < 0 ? apply_to_nccl(*notice, operation) : apply_to_link(*notice, operation);
      changed = true;
    }
  };
  follow();
  if (!changed && generation_ != 0) return;
  for (const auto& [pair, link] : links_) {
    const std::string reason = library_.p2p_disabled ? "" : why_nccl_must_avoid(link);
    if (reason.empty()) continue;
    const bool wanted = link.state == LinkState::avoided;
    post_nccl(wanted ? std::nullopt : std::optional(Fallback::Cause::nccl_unsafe), 0, reason);
  }
  follow();
  refresh();
}

void ProcessTransports::apply_to_link(const Notice& notice, const char* operation) {
  const Pair pair = pair_of(notice.a, notice.b);
  LinkReport& link = links_.at(pair);
  if (!may_carry(link)) return;
  link.state = notice.state;
  link.reason = notice.reason.str();
  if (link.state == LinkState::corrupt) {
    const Verdicts known = table_.verdicts();
    const LinkVerdict* old = known.find(in_table(pair));
    if (old == nullptr || old->state == LinkState::failed)
      table_.retire(in_table(pair), {link.state, notice.code, link.reason});
  }
  monitor_.fell_back({notice.cause.value_or(Fallback::Cause::peer_error),
                      operation,
                      {link.a, link.b},
                      notice.code,
                      link.reason + "; that link is out of use"});
}

void ProcessTransports::apply_to_nccl(const Notice& notice, const char* operation) {
  using Cause = Fallback::Cause;
  // One rank's error may be the effect of a hang or of wrong bytes on another.
  if ((notice.cause == Cause::nccl_timeout || notice.cause == Cause::nccl_corrupt) &&
      std::exchange(nccl_gave_error_, false)) {
    table_.retire({*notice.cause, notice.code, "earlier in this job, " + notice.reason.str()});
  }
  if (!has_nccl()) return;
  why_no_nccl_ = notice.reason.str();
  if (!notice.cause) return;
  const Cause cause = *notice.cause;
  nccl_gave_error_ = NcclVerdict{cause, notice.code, ""}.is_for_error();
  monitor_.fell_back({cause, operation, {}, notice.code, why_no_nccl_ + "; going on without NCCL"});
  if (cause == Cause::nccl_missing || cause == Cause::nccl_unsafe) return;
  if (!table_.verdicts().nccl)
    table_.retire({cause, notice.code, "earlier in this job, " + why_no_nccl_});
}

void ProcessTransports::refresh() {
  Rates rates = no_links(devices_.size());
  for (int a = 0; a < processes_.size(); ++a) {
    for (int b = 0; b < a; ++b) {
      const LinkReport& link = links_.at(pair_of(a, b));
      if (link.state == LinkState::open) rates[a][b] = rates[b][a] = nominal_rate(link.link);
    }
  }
  router_ = Router(std::move(rates), options_.transports, {has_nccl(), true});
  ++generation_;
  monitor_.update([&](Report& report) {
    report.links.clear();
    for (const auto& [pair, link] : links_) {
      if (link.a != link.b) report.links.push_back(link);
    }
    report[Transport::nccl] = {has_nccl(), has_nccl() ? "started" : why_no_nccl_};
    if (processes_.size() == 1) return;
    report[Transport::p2p] = {router_.linked(), router_.connected()
                                                    ? "peer links join all ranks"
                                                    : "peer links do not join all ranks"};
  });
}

}  // namespace dp::detail
