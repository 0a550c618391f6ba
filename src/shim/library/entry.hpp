#pragma once

#include <atomic>

#include "shim/library/process.hpp"

/// Defines an exported function, and its twin for profilers, whose name begins with a p.
#define DP_NCCL_EXPORT(Returned, name, parameters)                                            \
  extern "C" [[gnu::visibility("default")]] Returned name parameters noexcept;                \
  extern "C"                                                                                  \
      [[gnu::visibility("default"), gnu::alias(#name)]] Returned p##name parameters noexcept; \
  extern "C" Returned name parameters noexcept

/// Inside such a function: the same function of the real NCCL, which is looked up once. Calling the
/// result binds the arguments as they then are, so it follows a change of the communicator.
#define DP_NCCL_REAL(...)                                                   \
  [&, real_name = __func__] {                                               \
    static std::atomic<void*> function{nullptr};                            \
    return ::dp::detail::shim::real_call(real_name, function, __VA_ARGS__); \
  }

namespace dp::detail::shim {

/// A call that can be made later: it holds its arguments by value.
template <class... Arguments>
auto real_call(const char* name, std::atomic<void*>& function, Arguments... arguments) noexcept {
  return [name, &function, arguments...] {
    if (function == nullptr) function = process_shim().host().require_real(name);
    return reinterpret_cast<Result (*)(Arguments...)>(function.load())(arguments...);
  };
}

/// How a call reaches the real NCCL; see Shim.
enum class Forwarding : std::uint8_t { query, at_once, in_order };

/// For a call within Shim::enter. It first replaces one of dp's communicators by the real one
/// underneath.
template <class Real>
Result forward(const char* name, Comm& comm, Forwarding forwarding, const Real& real,
               std::optional<Stream> stream = std::nullopt, const DataCall* transfer = nullptr) {
  Shim& self = process_shim();
  if (self.owns(comm)) comm = self.underlying(name, comm);
  // The real NCCL has its own answer to a null communicator.
  if (comm == nullptr && self.host().find_real(name) == nullptr) {
    throw NcclError(nccl_code::invalid_argument, "the communicator is null");
  }
  if (forwarding == Forwarding::query) return self.ask_real(real());
  if (forwarding == Forwarding::at_once) return self.call_real(real());
  return self.order_real(comm, stream, real(), transfer);
}

/// Runs `own` for a communicator of dp's. Any other call, and one for which that gives no result,
/// goes to the real NCCL.
template <class Real, class Own>
Result dispatch(const char* name, Comm& comm, Forwarding forwarding, const Real& real,
                const Own& own) noexcept {
  Shim& self = process_shim();
  return self.enter(name, [&] {
    const std::optional<Result> result =
        self.owns(comm) ? std::optional<Result>(own(self)) : std::nullopt;
    return result ? *result : forward(name, comm, forwarding, real);
  });
}

template <class Real>
Result pass_on(const char* name, Comm& comm, Forwarding forwarding, const Real& real,
               std::optional<Stream> stream = std::nullopt,
               const DataCall* transfer = nullptr) noexcept {
  return process_shim().enter(
      name, [&] { return forward(name, comm, forwarding, real, stream, transfer); });
}

template <class Real>
Result move_data(const char* name, Comm& comm, Stream stream, const DataCall& transfer,
                 const Real& real) noexcept {
  Shim& self = process_shim();
  if (self.owns(comm) && self.serves(comm, stream, transfer))
    return self.transfer(name, comm, stream, transfer);
  return pass_on(name, comm, Forwarding::in_order, real, stream, &transfer);
}

}  // namespace dp::detail::shim
