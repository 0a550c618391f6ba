#pragma once

#include <string>
#include <string_view>

#include "dp/detail/driver/driver.hpp"
#include "dp/error.hpp"

namespace dp::detail {

inline constexpr const char* restart_remedy =
    "CUDA cannot be used again in this process: restart it from a checkpoint, and look for Xid "
    "lines in dmesg.";

/// A fatal status in words. It names no GPU, since the call that met it may have been on any.
inline std::string fatal_text(const std::string& explanation) {
  return explanation +
         ". CUDA gives that error on every GPU once one has failed, so it is not known which one "
         "did; dp doctor tries each";
}

/// Throws the error that fits a driver call which failed while nothing was in flight.
[[noreturn]] inline void fail(Driver& driver, Status status, std::string_view call, Device device) {
  if (status.fatal()) {
    driver.process().poison(Unrecoverable(
        std::string(call) + ": " + fatal_text(explain(driver, status)) + ". " + restart_remedy, {},
        status.code));
    driver.process().throw_if_poisoned();
  }
  const std::string message =
      std::string(call) + ": on " + to_string(device) + ", " + explain(driver, status) + ". ";
  if (status.is_cuda(cuda_code::out_of_memory)) {
    throw OutOfMemory(message + "Free some memory there and call again.", {device}, status.code);
  }
  throw TransferError(message + "Nothing is in flight, so the call can be repeated.", {device},
                      status.code);
}

inline void check(Driver& driver, Status status, std::string_view call, Device device) {
  if (!status.ok()) fail(driver, status, call, device);
}

/// For a query whose caller must see the work end. An error that passes says nothing about that, so
/// it counts as pending.
inline Status pending_unless_fatal(Status query) {
  return query.ok() || query.fatal() ? query : Status::cuda(cuda_code::not_ready, query.call);
}

/// Polls until `query` is no longer pending or `limit` has passed. The last poll comes after the
/// deadline, so a process that was merely suspended does not take that for a hang.
template <class Query>
Status poll_for(Driver& driver, Duration limit, Query query) {
  Status status = query();
  if (!status.pending()) return status;
  const Duration since = driver.now();
  for (bool late = false; status.pending() && !late;) {
    driver.pause(since, since + limit);
    late = driver.now() - since >= limit;
    status = query();
  }
  return status;
}

/// "250 ms", "10 s".
inline std::string duration_text(Duration duration) {
  const auto milliseconds = std::chrono::duration_cast<std::chrono::milliseconds>(duration).count();
  return milliseconds < 10000 ? std::to_string(milliseconds) + " ms"
                              : std::to_string(milliseconds / 1000) + " s";
}

}  // namespace dp::detail
