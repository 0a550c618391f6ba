#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "dp/detail/driver/check.hpp"
#include "dp/detail/links/avoid_links.hpp"

namespace dp::detail {

/// Why an execution stopped.
struct Failure {
  enum class Kind : std::uint8_t {
    nccl_error,
    nccl_timeout,
    nccl_mismatch,
    link_error,
    link_mismatch,
    local,  ///< Within one GPU, or between one and the host.
    hang,   ///< Work that nothing can cancel is still in flight.
    fatal,
  };

  Kind kind = Kind::local;
  std::vector<Device> devices;  ///< Two different ones are the ends of a link.
  int code = 0;
  std::string what;

  bool from_nccl() const {
    return kind == Kind::nccl_error || kind == Kind::nccl_timeout || kind == Kind::nccl_mismatch;
  }
  bool recoverable() const { return kind != Kind::hang && kind != Kind::fatal; }

  /// A driver call that failed. A sticky error is fatal, whatever `kind` and `devices` say.
  static Failure of_call(Kind kind, Status status, std::vector<Device> devices,
                         const std::string& explanation) {
    if (status.fatal()) return {Kind::fatal, {}, status.code, fatal_text(explanation)};
    std::string where;
    if (devices.size() == 1) where = "on " + to_string(devices[0]) + ", ";
    if (devices.size() == 2) {
      where = "from " + to_string(devices[0]) + " to " + to_string(devices[1]) + ", ";
    }
    return {kind, std::move(devices), status.code, where + explanation};
  }

  static Failure nccl_timeout(Duration limit) {
    return {Kind::nccl_timeout, {}, 0, "NCCL made no progress in " + duration_text(limit)};
  }

  static Failure hang(const std::vector<Device>& devices, Duration limit) {
    const std::string work = devices.size() == 2 ? "a peer copy from " + to_string(devices[0]) +
                                                       " to " + to_string(devices[1])
                                                 : "dp's work on " + to_string(devices[0]);
    return {Kind::hang, devices, 0, work + " made no progress in " + duration_text(limit)};
  }

  /// What a kernel has found of a link, which it has gone round.
  static Failure bad_stores(Device a, Device b) {
    const std::string ends = a == b
                                 ? "ranks on " + to_string(a)
                                 : to_string(std::min(a, b)) + " and " + to_string(std::max(a, b));
    return {a == b ? Kind::local : Kind::link_mismatch,
            {a, b},
            0,
            "stores between " + ends + " were lost, late or changed"};
  }

  static Failure mismatch(Device from, Device to, Transport transport) {
    Kind kind = transport == Transport::nccl ? Kind::nccl_mismatch : Kind::local;
    if (transport == Transport::p2p && from != to) kind = Kind::link_mismatch;
    return {kind,
            {from, to},
            0,
            "bytes that went from " + to_string(from) + " to " + to_string(to) + " by " +
                std::string(to_string(transport)) + " arrived changed"};
  }
};

inline constexpr const char* doubtful_sum_text =
    "NCCL's result was not quite the sum of its inputs, perhaps through rounding or overflow; dp's "
    "own has replaced it";

/// For a failure that is not recoverable: poisons the process, and throws.
[[noreturn]] inline void give_up(const Options& options, std::string_view call,
                                 const Failure& failure) {
  std::string remedy = restart_remedy;
  if (failure.kind == Failure::Kind::hang) {
    remedy = "Nothing can cancel it, so restart the process";
    if (failure.devices.size() == 2) {
      const GpuPair link(failure.devices[0], failure.devices[1]);
      remedy +=
          " with " + avoid_links_setting(options.avoid_links, {link}) + " or DP_TRANSPORTS=staged.";
    } else {
      remedy += failure.devices.empty()
                    ? " with DP_TRANSPORTS=staged."
                    : "; if other work keeps that GPU busy for so long, raise DP_TRANSFER_TIMEOUT.";
    }
  }
  const Unrecoverable error(std::string(call) + ": " + failure.what + ". " + remedy,
                            failure.devices, failure.code);
  options.backend.driver()->process().poison(error);
  throw Unrecoverable(error);
}

}  // namespace dp::detail
