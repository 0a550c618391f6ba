#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>

#include "dp/detail/driver/status.hpp"
#include "dp/detail/values/collective_kind.hpp"
#include "dp/stream.hpp"

// NCCL's binary interface. It is spelled out here so that the shim's logic needs nothing of
// CUDA, and so that the library exports the same functions whichever nccl.h is installed.

struct ncclComm;
struct CUevent_st;

namespace dp::detail::shim {

/// The version reported where there is no real NCCL.
inline constexpr int interface_version = 22809;

using Comm = ncclComm*;

/// An ncclResult_t: 0, or one of nccl_code.
using Result = int;

struct UniqueId {
  std::array<char, 128> bytes;
};

/// The start of an ncclConfig_t. Callers' structs end after `size` bytes, sooner or later.
struct Config {
  static constexpr unsigned initialised = 0xcafebeef;

  std::size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
  std::array<int, 3> numbers;
  const char* net_name;
  std::array<int, 2> more_numbers;
  const char* comm_name;
};

/// The same for an ncclCollConfig_t.
struct CallConfig {
  std::size_t size;
  unsigned magic;
  unsigned version;
  void* extensions;
  std::array<int, 4> numbers;
  const char* algorithms;
  std::array<int, 2> more_numbers;
  std::uint64_t profiler_tag;
  CUevent_st* launch_event;
};

/// The start of an ncclCommProperties_t. What follows says what the device API can do.
struct Properties {
  std::size_t size;
  unsigned magic;
  unsigned version;
  int rank;
  int ranks;
  int device;
  int nvml_device;
};

/// The flag of ncclCommShrink that first ends the parent's calls.
inline constexpr int shrink_abort = 1;
/// The ncclScalarResidence_t of a scalar that is read at once.
inline constexpr int scalar_on_host = 1;

/// The arguments of a call that moves data. Those that it does not have are 0.
struct DataCall {
  CollectiveKind kind;
  const void* from;
  void* to;
  std::size_t count;
  int type;
  int reduction = 0;
  int peer = 0;  ///< Or the root.
};

/// An error that has a result of its own.
class NcclError : public std::runtime_error {
 public:
  NcclError(Result result, const std::string& message) : runtime_error(message), result_(result) {}

  Result result() const noexcept { return result_; }

 private:
  Result result_;
};

/// The result that stands for any exception.
Result result_of(const std::exception_ptr& error) noexcept;

/// The exception is a std::exception.
std::string message_of(const std::exception_ptr& error);

/// Whether a call neither succeeded nor is still in progress.
inline bool is_failure(Result result) { return result != 0 && result != nccl_code::in_progress; }

}  // namespace dp::detail::shim
