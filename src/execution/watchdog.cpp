#include "dp/detail/execution/watchdog.hpp"

#include <string>

#include "dp/detail/values/log_line.hpp"
#include "execution/call_text.hpp"

namespace dp::detail {
namespace {

/// The kernels run long after their calls, so their fallbacks name no operation.
constexpr const char* communicator_operation = "Communicator";

/// `role` is an index into RankStatus::awaited.
std::string purpose_text(std::size_t role, std::uint64_t call) {
  return std::array{"to reach ", "to receive ", "to send "}.at(role) + call_text(call);
}

}  // namespace

Watchdog::Watchdog(Executor& executor, StreamTransports& transports, const ProtocolMemory& memory,
                   ProcessGroup* processes)
    : driver_(executor.driver()),
      devices_(transports.devices()),
      options_(executor.options()),
      monitor_(executor.monitor()),
      transports_(transports),
      memory_(memory),
      processes_(processes),
      seen_(devices_.size()) {
  for (Seen& seen : seen_) seen.doubts.resize(memory.statuses(0).size());
  publish_links();
}

Duration Watchdog::look() noexcept try {
  const std::lock_guard lock(mutex_);
  if (paused_) return Duration::max();
  watch_processes();
  find_errors();
  transports_.follow_verdicts(communicator_operation);
  retire_links();
  const Duration due = std::min(watch_network(), watch_nccl());
  nccl_due_ = !failed_ && transports_.is_nccl_due();
  show_status();
  return failed_ ? due : std::min(due, log_waits());
} catch (const std::exception&) {
  // Memory is short. The kernels' reports stay where they are, for the next look.
  return driver_.now() + std::chrono::milliseconds(1);
}

void Watchdog::leave_unused(const std::vector<protocol::RankSet>& links) {
  const std::lock_guard lock(mutex_);
  // A link that the kernels have given up must not go unnoticed behind the change.
  retire_links();
  for (std::size_t rank = 0; rank < links.size(); ++rank) seen_[rank].unused = links[rank];
  published_ = 0;
  publish_links();
}

void Watchdog::pause() {
  const std::lock_guard lock(mutex_);
  paused_ = true;
}

void Watchdog::resume(GuardedNccl* nccl) {
  {
    const std::lock_guard lock(mutex_);
    paused_ = false;
    nccl_ = nccl;
  }
  look();
}

void Watchdog::fail(const std::exception_ptr& error) noexcept {
  look();  // A kernel's own error may have come first.
  {
    const std::lock_guard lock(mutex_);
    fail_locked(error);
  }
  look();
}

void Watchdog::fail_locked(const std::exception_ptr& error) {
  if (failed_) return;
  error_ = error;
  failed_ = true;
  if (processes_ != nullptr) processes_->fail(error);
  for (const int rank : memory_.own_ranks()) memory_.tell(rank, &protocol::Control::stopped, 1);
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& cause) {
    monitor_.warn(cause.what(), "");
    monitor_.status().update(
        [&](StatusRecord& record) { record.error = FixedText<1000>(cause.what()); });
  }
}

std::string Watchdog::name_of_rank(std::uint64_t rank) const {
  if (processes_ != nullptr) return processes_->name_of(static_cast<int>(rank));
  return "rank " + std::to_string(rank) + " (" + to_string(devices_.at(rank)) + ")";
}

void Watchdog::watch_processes() {
  if (processes_ == nullptr) return;
  if (const std::exception_ptr error = failed_ ? nullptr : processes_->failure())
    fail_locked(error);
  try {
    driver_.process().throw_if_poisoned();
  } catch (const Unrecoverable&) {
    fail_locked(std::current_exception());
    // Even if something else failed first, no shrink() may wait for this rank.
    processes_->fail(std::current_exception());
  }
  if (failed_) return;
  const Duration now = driver_.now();
  for (int rank = 0; rank < memory_.ranks(); ++rank) {
    Seen& seen = seen_[rank];
    const bool stopped = processes_->is_stopped(rank);
    if (stopped) last_stop_ = now;
    if (!std::exchange(seen.stopped, stopped) && stopped) {
      monitor_.warn(
          std::string(communicator_operation) + ": ",
          name_of_rank(rank) + " is stopped, as by a signal or a debugger. Calls wait for it");
    }
    const std::exception_ptr loss = processes_->loss_of(rank);
    seen.left_since =
        loss && is_needed(rank) ? std::optional(seen.left_since.value_or(now)) : std::nullopt;
    // It may have made the call before it left, and the kernel may not have seen that yet.
    if (seen.left_since && now - *seen.left_since >= std::chrono::milliseconds(500))
      return fail_locked(loss);
  }
}

void Watchdog::find_errors() {
  if (failed_) return;
  for (const int rank : memory_.own_ranks()) {
    if (const std::uint64_t call = load_word(memory_.context(rank).status->overlap)) {
      return fail_locked(std::make_exception_ptr(Mismatch(
          communicator_call, number_of(rank),
          "ran " + call_text(call) + " at the same time as another of its calls. Order a graph's " +
              "launch after the rank's other calls and graphs." + final_remedy)));
    }
    for (const protocol::ChannelStatus& status : memory_.statuses(rank)) {
      if (load_word(status.cause) != 0) return fail_locked(error_in(rank, status));
    }
  }
}

std::exception_ptr Watchdog::error_in(int rank, const protocol::ChannelStatus& status) const {
  const auto cause = static_cast<protocol::Cause>(load_word(status.cause));
  const std::uint64_t culprit = load_word(status.culprit);
  const std::string call = call_text(load_word(status.call));
  const std::string head = std::string(communicator_call) + ": ";
  if (cause == protocol::Cause::mismatch) {
    return std::make_exception_ptr(
        Mismatch(communicator_call, number_of(static_cast<int>(culprit)),
                 mismatch_text(load_word(status.culprit_call),
                               name_of_rank(load_word(status.witness)), load_word(status.call)) +
                     " That call wrote no output." + final_remedy));
  }
  if (cause == protocol::Cause::network)
    return network_->error_from(static_cast<int>(load_word(status.witness)));
  if (cause == protocol::Cause::absent) {
    return std::make_exception_ptr(
        Timeout(head + name_of_rank(rank) + " waited " + duration_text(options_.caller_timeout) +
                    " for " + name_of_rank(culprit) + " to reach " + call +
                    ". If that rank is only slow, raise DP_CALLER_TIMEOUT." + final_remedy,
                {devices_.at(culprit)}));
  }
  const std::string what =
      cause == protocol::Cause::silent
          ? name_of_rank(culprit) + " fell silent in " + call +
                ". If other work keeps its GPU from running dp's kernel, raise DP_TRANSFER_TIMEOUT."
          : "in " + call + ", bytes from " + name_of_rank(culprit) + " reached " +
                name_of_rank(rank) +
                " changed through the host. No other route avoids that; check those GPUs and the "
                "host's memory.";
  return std::make_exception_ptr(
      TransferError(head + what + final_remedy, {devices_.at(culprit), devices_[rank]}));
}

void Watchdog::retire_links() {
  for (const int rank : memory_.own_ranks()) {
    for (protocol::RankSet rest = memory_.bad_links(rank); rest != 0; rest &= rest - 1) {
      const int peer = __builtin_ctz(rest);
      // Ranks that share GPUs share their link, which may have just gone.
      if (!protocol::has(memory_.links(rank), peer)) continue;
      const std::string what = "stores between " + name_of_rank(std::min(rank, peer)) + " and " +
                               name_of_rank(std::max(rank, peer)) + " were lost, late or changed";
      if (devices_[rank] != devices_[peer]) {
        transports_.take_out(
            {Failure::Kind::link_mismatch, {devices_[peer], devices_[rank]}, 0, what},
            communicator_operation);
      } else {
        seen_[rank].unusable |= protocol::only(peer);
        seen_[peer].unusable |= protocol::only(rank);
        published_ = 0;
        monitor_.fell_back({Fallback::Cause::retry,
                            communicator_operation,
                            {devices_[rank]},
                            0,
                            what + "; they go through the host"});
      }
      publish_links();
    }
  }
  publish_links();
}

void Watchdog::publish_links() {
  if (std::exchange(published_, transports_.generation()) == transports_.generation()) return;
  for (const int rank : memory_.own_ranks()) {
    memory_.tell(
        rank, &protocol::Control::links,
        transports_.router().links_of(rank) & ~(seen_[rank].unusable | seen_[rank].unused));
  }
}

Duration Watchdog::watch_network() {
  Duration due = Duration::max();
  if (network_ == nullptr) return due;
  if (const std::exception_ptr error = failed_ ? nullptr : network_->look(due)) fail_locked(error);
  // Ranks on other machines learn of a failure only by NCCL's connections closing.
  if (failed_)
    return network_->stop() ? Duration::max() : driver_.now() + std::chrono::milliseconds(1);
  return due;
}

Duration Watchdog::watch_nccl() {
  if (nccl_ == nullptr) return Duration::max();
  const Duration now = driver_.now();
  const Duration limit = nccl_transfer_limit(options_);
  Duration due = Duration::max();
  std::optional<Failure> failure;
  bool unmatched = false;
  for (const int rank : memory_.own_ranks()) {
    Seen& seen = seen_[rank];
    const protocol::RankStatus& status = *memory_.context(rank).status;
    unmatched = unmatched || load_word(status.nccl_unmatched) != 0;
    const std::uint64_t in_nccl = load_word(status.in_nccl);
    if (std::exchange(seen.in_nccl, in_nccl) != in_nccl) seen.in_nccl_since = now;
    // A process that is stopped may not have launched its part, which is no fault of NCCL's.
    const Duration since =
        std::clamp(last_stop_, seen.in_nccl_since, seen.in_nccl_since + options_.caller_timeout);
    if (in_nccl != 0) due = std::min(due, since + limit);
    for (std::size_t i = 0; i < memory_.context(rank).layout.channels; ++i) {
      const protocol::ChannelStatus& channel = memory_.statuses(rank)[i];
      if (load_word(channel.nccl_corrupt) != 0) {
        failure = {Failure::Kind::nccl_mismatch,
                   {},
                   0,
                   "NCCL's result on " + name_of_rank(rank) + " was wrong"};
      }
      const std::uint64_t doubts = load_word(channel.nccl_doubts);
      if (std::exchange(seen.doubts[i], doubts) == doubts) continue;
      monitor_.fell_back(
          {Fallback::Cause::retry, communicator_operation, {}, 0, doubtful_sum_text});
    }
  }

  if (transports_.has_nccl() && !failed_) {
    if (!failure) failure = nccl_->failure(due != Duration::max());
    if (!failure && now >= due) failure = Failure::nccl_timeout(limit);
    if (failure && failure->kind == Failure::Kind::fatal) {
      try {
        give_up(options_, communicator_call, *failure);
      } catch (const Unrecoverable&) {
        fail_locked(std::current_exception());
      }
    } else if (failure) {
      transports_.take_out(*failure, communicator_operation);
    } else if (unmatched && !nccl_->has_failed_launch()) {
      transports_.decline_nccl(
          "some ranks made a call in a graph or on cudaStreamPerThread, which NCCL "
          "does not serve, and others did not",
          communicator_operation);
    } else {
      return unmatched ? now + std::chrono::milliseconds(1) : due;
    }
  }
  // The guards must find the links as they now are, since NCCL may have hung on one.
  publish_links();
  return nccl_->stop() ? Duration::max() : now + std::chrono::milliseconds(1);
}

bool Watchdog::is_needed(int rank) const {
  const int own = memory_.own_ranks().front();
  return is_awaited(rank) || load_word(memory_.context(own).status->in_nccl) != 0 ||
         is_awaited_in_call(own, rank);
}

bool Watchdog::is_awaited_in_call(int by, int rank) const {
  const auto statuses = memory_.statuses(by);
  return std::any_of(statuses.begin(), statuses.end(), [rank](const auto& channel) {
    return load_word(channel.awaited.at(rank)) != 0;
  });
}

std::optional<Watchdog::Awaited> Watchdog::awaited_call(int rank) const {
  for (const int waiting : memory_.own_ranks()) {
    const auto& awaited = memory_.context(waiting).status->awaited;
    for (std::size_t role = 0; role < awaited.size(); ++role) {
      if (const std::uint64_t call = load_word(awaited[role][rank]))
        return Awaited{waiting, call, role};
    }
  }
  return std::nullopt;
}

StatusRecord::Wait Watchdog::wait_of(int rank) const {
  const protocol::RankStatus& status = *memory_.context(rank).status;
  std::string what;
  std::uint64_t ranks = 0;
  for (std::size_t role = 0; role < status.awaited.size() && ranks == 0; ++role) {
    for (int other = 0; other < memory_.ranks(); ++other) {
      const std::uint64_t call = load_word(status.awaited[role][other]);
      if (call != 0 && ranks == 0) what = purpose_text(role, call);
      if (call != 0) ranks |= protocol::only(other);
    }
  }
  for (int other = 0; other < memory_.ranks() && what.empty(); ++other) {
    if (is_awaited_in_call(rank, other)) ranks |= protocol::only(other);
  }
  if (ranks != 0 && what.empty()) what = "in the middle of a call";
  const Seen& seen = seen_[rank];
  if (what.empty() && seen.in_nccl != 0 &&
      driver_.now() - seen.in_nccl_since >= shortest_shown_wait) {
    what = "NCCL, which all ranks have reached";
  }
  if (what.empty() && network_ != nullptr) what = network_->long_wait();
  return {ranks, StatusRecord::Clock::now(), FixedText<200>(what)};
}

void Watchdog::show_status() {
  ProtocolMemory::Bytes bytes{};
  for (const int rank : memory_.own_ranks()) {
    Seen& seen = seen_[rank];
    const std::uint64_t operations = memory_.operations(rank);
    StatusRecord::Wait wait = failed_ ? StatusRecord::Wait{} : wait_of(rank);
    if (std::exchange(seen.shown_operations, operations) == operations && !seen.shown.what.empty())
      wait.since = seen.shown.since;
    seen.shown = wait;
    memory_.add_bytes(rank, bytes);
    monitor_.status().update([&](StatusRecord& record) {
      StatusRecord::Row& row = record.rows[rank];
      row.device = devices_[rank].ordinal();
      row.operations = operations;
      row.wait = wait;
    });
  }
  monitor_.status().update([&](StatusRecord& record) { record.bytes = bytes; });
}

Duration Watchdog::log_waits() {
  const Duration patience = patience_before_logging(options_);
  Duration due = Duration::max();
  for (int rank = 0; rank < memory_.ranks(); ++rank) {
    Seen& seen = seen_[rank];
    const std::optional<Awaited> awaited = awaited_call(rank);
    if (!awaited) {
      seen.awaited_since.reset();
      seen.logged = false;
      continue;
    }
    const Duration now = driver_.now();
    const Duration since = seen.awaited_since.value_or(now);
    seen.awaited_since = since;
    if (seen.logged) continue;
    if (now - since < patience) {
      due = std::min(due, since + patience);
      continue;
    }
    seen.logged = true;
    monitor_.warn(std::string(communicator_operation) + ": ",
                  name_of_rank(awaited->by) + " has waited " + duration_text(now - since) +
                      " for " + name_of_rank(rank) + " " +
                      purpose_text(awaited->role, awaited->call));
  }
  return due;
}

}  // namespace dp::detail
