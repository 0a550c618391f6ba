#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "dp/options.hpp"
#include "shim/abi.hpp"

namespace dp::detail::shim {

/// What the shim asks of its process. Members are thread-safe.
class Host {
 public:
  virtual ~Host() = default;

  virtual Options options() = 0;
  /// Whether the user has declared that all ranks of every communicator are in this process.
  virtual bool single_process() = 0;
  /// Whether calls return at once and any job is dp's, as under dp run.
  virtual bool stream_mode() = 0;
  /// Where dp run wants a record of each communicator; empty without it.
  virtual std::string job_folder() = 0;
  /// Has Shim::write_records called when the process exits. CUDA has been started by now.
  virtual void write_records_at_exit() {}
  virtual void log(std::string_view message) = 0;

  /// The calling thread's; nothing if CUDA does not work.
  virtual std::optional<Device> current_device() = 0;
  virtual void set_device(Device device) noexcept = 0;
  /// Whether its kernels can use memory from malloc.
  virtual bool reaches_pageable(Device device) = 0;

  /// A function of the real NCCL, or null.
  virtual void* find_real(const char* name) = 0;

  /// Calls one, or throws if there is none.
  template <class... Arguments>
  Result call_real(const char* name, Arguments... arguments) {
    return reinterpret_cast<Result (*)(Arguments...)>(require_real(name))(arguments...);
  }

  /// The same for one that the program has not asked for, so that its failure needs words.
  template <class... Arguments>
  void must_call_real(const char* name, Arguments... arguments) {
    if (const Result result = call_real(name, arguments...))
      throw NcclError(result, std::string("this needs the real NCCL, whose ") + name + " failed");
  }

  void* require_real(const char* name) {
    if (void* function = find_real(name)) return function;
    throw NcclError(
        nccl_code::invalid_usage,
        std::string("this needs the real NCCL's ") + name +
            ", which was not found (DP_NCCL_PATH). Under dp run, dp itself serves most jobs");
  }
};

}  // namespace dp::detail::shim
