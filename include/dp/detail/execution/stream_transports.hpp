#pragma once

#include <cstdint>
#include <string>

#include "dp/detail/driver/communicators.hpp"
#include "dp/detail/execution/failure.hpp"
#include "dp/detail/planning/router.hpp"

namespace dp::detail {

/// What a Communicator asks of the transports among its ranks, wherever those run. It is for one
/// thread at a time.
class StreamTransports {
 public:
  virtual ~StreamTransports() = default;

  /// Each rank's GPU, by the number that it has in reports.
  virtual const DeviceList& devices() const = 0;
  virtual const Router& router() const = 0;
  /// Changes whenever the router does.
  virtual std::uint64_t generation() const = 0;
  virtual bool has_nccl() const = 0;
  virtual const NcclLibrary& nccl_library() const = 0;

  /// Takes out of use what other groups have caught since the last call.
  virtual void follow_verdicts(const char* operation) = 0;
  /// Does without NCCL in this group alone. With an `operation`, that counts as a fallback.
  virtual void decline_nccl(const std::string& reason, const char* operation) = 0;
  /// Takes what failed out of use. It waits for nothing but the abort of an NCCL that is running.
  virtual void take_out(const Failure& failure, const char* operation) = 0;

  /// Whether NCCL gave an error, and may now be tried again.
  virtual bool is_nccl_due() const = 0;

  // Every process calls these in the same order, while no kernel of the Communicator's runs.

  /// Whether all ranks have NCCL. If not, none has.
  virtual bool agree_on_nccl() { return has_nccl(); }
  /// Starts NCCL, if that was left until all ranks wanted it.
  virtual void start_nccl() {}
  /// Starts NCCL again once it is due, and moves no bytes.
  virtual void restart_nccl(const char* operation) = 0;
};

}  // namespace dp::detail
