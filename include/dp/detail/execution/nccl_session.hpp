#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dp/detail/driver/check.hpp"
#include "dp/detail/execution/failure.hpp"

namespace dp::detail {

/// NCCL's communicators from init to abort, each under a deadline.
class NcclSession {
 public:
  NcclSession(Driver& driver, Duration limit) : driver_(driver), limit_(limit) {}
  NcclSession(const NcclSession&) = delete;
  NcclSession& operator=(const NcclSession&) = delete;
  ~NcclSession() {
    if (driver_.process().poisoned()) return;
    abort(communicators_);
    abort(revoked_);
  }

  /// Pending means that the deadline passed. Anything but ok calls for abort().
  Status start(const DeviceList& ranks) {
    return start_with([&](auto& made) { return driver_.connect(ranks, made); });
  }
  template <class Connect>
  Status start_with(Connect connect) {
    const Status status = begin(connect);
    if (!status.ok() && !status.pending()) return status;
    return poll_for(driver_, limit_, [this] { return poll(); });
  }

  /// The same without the wait.
  template <class Connect>
  Status begin(Connect connect) {
    abort(revoked_);
    return connect(communicators_);
  }

  /// Communicators::poll, which also fails once `condition` holds.
  Status poll() {
    return giving_up_ && giving_up_() ? Status::nccl(nccl_code::remote_error, "another rank")
                                      : communicators_->poll();
  }
  void give_up_if(std::function<bool()> condition) { giving_up_ = std::move(condition); }

  /// Launches a group on `queues`, and waits for it.
  std::optional<Failure> run(const std::vector<NcclOperation>& group,
                             const std::vector<Queue>& queues) {
    Status status = communicators_->launch(group);
    if (status.ok() || status.pending()) status = poll_for(driver_, limit_, [&] { return poll(); });
    for (std::size_t rank = 0; rank < queues.size() && status.ok(); ++rank) {
      status = poll_for(driver_, limit_, [&] {
        const Status own = poll();
        return own.ok() ? driver_.query_stream(queues[rank]) : own;
      });
    }
    if (status.ok()) return std::nullopt;
    return status.pending()
               ? Failure::nccl_timeout(limit_)
               : Failure::of_call(Failure::Kind::nccl_error, status, {}, explain(status));
  }

  Duration limit() const { return limit_; }
  bool running() const { return communicators_ != nullptr; }
  Communicators& communicators() { return *communicators_; }

  /// Hands the communicators to a borrower, who must not abort and wait. Meanwhile this session
  /// counts as not running, and it aborts them at its end.
  std::unique_ptr<Communicators> lend() { return std::move(communicators_); }
  void take_back(std::unique_ptr<Communicators> lent) { revoked_ = std::move(lent); }

  /// A failed call, with NCCL's own words on it.
  std::string explain(Status status) {
    const std::string words =
        communicators_ && status.api == Status::Api::nccl ? communicators_->last_message() : "";
    return detail::explain(driver_, status) + (words.empty() ? "" : "; NCCL says: " + words);
  }

  /// False if the abort is stuck or has failed, so that NCCL may yet launch or write.
  bool abort() noexcept { return abort(communicators_); }

  /// Ends the work that NCCL has on `queues`, with the same result. Where it can, it revokes the
  /// communicators, which waits for no other work. They then keep their memory until the next
  /// start() or the session's end.
  bool stop(const std::vector<Queue>& queues) noexcept {
    if (!communicators_ || !communicators_->revoke()) return abort();
    revoked_ = std::move(communicators_);
    const Status status = poll_for(driver_, limit_, [&] {
      for (const Queue queue : queues) {
        const Status own = driver_.query_stream(queue);
        if (!own.ok()) return pending_unless_fatal(own);
      }
      return Status{};
    });
    return status.ok();
  }

 private:
  bool abort(std::unique_ptr<Communicators>& communicators) noexcept {
    if (!communicators) return true;
    const std::unique_ptr<Communicators> dying = std::move(communicators);
    const auto attempt = [&] {
      dying->begin_abort();
      return poll_for(driver_, limit_, [&] { return dying->poll_abort(); });
    };
    const Status first = attempt();
    return first.ok() || (!first.pending() && attempt().ok());
  }

  Driver& driver_;
  Duration limit_;
  std::function<bool()> giving_up_;
  std::unique_ptr<Communicators> communicators_;
  std::unique_ptr<Communicators> revoked_;
};

}  // namespace dp::detail
