// The functions of nccl.h and nccl_device.h, up to 2.32, that only the real NCCL serves. For one
// of dp's communicators they go to the real one underneath.

#include <array>
#include <vector>

#include "shim/library/entry.hpp"

/// Defines a function that has a parameter `comm` and no stream. It ends in a declaration, so that
/// a semicolon follows it.
#define DP_NCCL_PASS_ON(name, forwarding, parameters, arguments)                    \
  DP_NCCL_EXPORT(Result, name, parameters) {                                        \
    return pass_on(__func__, comm, Forwarding::forwarding, DP_NCCL_REAL arguments); \
  }                                                                                 \
  static_assert(true)

namespace dp::detail::shim {

/// NCCL's ncclTeam_t.
struct NcclTeam {
  int ranks;
  int rank;
  int stride;
};

using WaitSignal = std::array<int, 4>;

namespace {

/// For functions that return a value, and so cannot fail: `otherwise` comes with a last error.
template <class Value, class... Arguments>
Value value_of(const char* name, Value otherwise, Comm comm, Arguments... arguments) noexcept {
  const auto real = [&] {
    void* function = process_shim().host().require_real(name);
    otherwise = reinterpret_cast<Value (*)(Comm, Arguments...)>(function)(comm, arguments...);
    return 0;
  };
  pass_on(name, comm, Forwarding::query, [&] { return real; });
  return otherwise;
}

}  // namespace

DP_NCCL_PASS_ON(ncclCommGetUniqueId, at_once, (Comm comm, UniqueId* id), (comm, id));
DP_NCCL_PASS_ON(ncclCommGrow, at_once,
                (Comm comm, int ranks, const UniqueId* id, int rank, Comm* grown, void* config),
                (comm, ranks, id, rank, grown, config));
DP_NCCL_PASS_ON(ncclCommSuspend, in_order, (Comm comm, int flags), (comm, flags));
DP_NCCL_PASS_ON(ncclCommResume, in_order, (Comm comm), (comm));
DP_NCCL_PASS_ON(ncclCommMemStats, query, (Comm comm, int statistic, std::uint64_t* value),
                (comm, statistic, value));
DP_NCCL_PASS_ON(ncclCommWindowRegister, at_once,
                (Comm comm, void* buffer, std::size_t bytes, void* window, int flags),
                (comm, buffer, bytes, window, flags));
DP_NCCL_PASS_ON(ncclCommWindowDeregister, in_order, (Comm comm, void* window), (comm, window));
DP_NCCL_PASS_ON(ncclWinGetUserPtr, query, (Comm comm, void* window, void** buffer),
                (comm, window, buffer));
DP_NCCL_PASS_ON(ncclDevCommCreate, at_once, (Comm comm, const void* needs, void* device_comm),
                (comm, needs, device_comm));
DP_NCCL_PASS_ON(ncclDevCommDestroy, at_once, (Comm comm, const void* device_comm),
                (comm, device_comm));
DP_NCCL_PASS_ON(ncclGinBarrierCreateRequirement, query,
                (Comm comm, NcclTeam team, int barriers, void* handle, void* need),
                (comm, team, barriers, handle, need));

DP_NCCL_EXPORT(Result, ncclPutSignal,
               (const void* from, std::size_t count, int type, int peer, void* window,
                std::size_t offset, int signal, int context, unsigned flags, Comm comm,
                Stream stream)) {
  return pass_on(
      __func__, comm, Forwarding::in_order,
      DP_NCCL_REAL(from, count, type, peer, window, offset, signal, context, flags, comm, stream),
      stream);
}

DP_NCCL_EXPORT(Result, ncclSignal,
               (int peer, int signal, int context, unsigned flags, Comm comm, Stream stream)) {
  return pass_on(__func__, comm, Forwarding::in_order,
                 DP_NCCL_REAL(peer, signal, context, flags, comm, stream), stream);
}

DP_NCCL_EXPORT(Result, ncclWaitSignal,
               (int count, const WaitSignal* signals, Comm comm, Stream stream)) {
  const auto real = [&] {
    std::vector<WaitSignal> kept;
    if (signals != nullptr && count > 0) kept.assign(signals, signals + count);
    return [=] {
      return process_shim().host().call_real("ncclWaitSignal", count, kept.data(), comm, stream);
    };
  };
  return pass_on(__func__, comm, Forwarding::in_order, real, stream);
}

DP_NCCL_EXPORT(void, ncclResetDebugInit, ()) {
  process_shim().enter(__func__, [] {
    void* real = process_shim().host().find_real("ncclResetDebugInit");
    if (real != nullptr) reinterpret_cast<void (*)()>(real)();
    return 0;
  });
}

DP_NCCL_EXPORT(NcclTeam, ncclTeamWorld, (Comm comm)) {
  return value_of(__func__, NcclTeam{}, comm);
}

DP_NCCL_EXPORT(NcclTeam, ncclTeamLsa, (Comm comm)) { return value_of(__func__, NcclTeam{}, comm); }

DP_NCCL_EXPORT(NcclTeam, ncclTeamRail, (Comm comm)) { return value_of(__func__, NcclTeam{}, comm); }

DP_NCCL_EXPORT(NcclTeam, ncclTeamCft, (Comm comm, int mode)) {
  return value_of(__func__, NcclTeam{}, comm, mode);
}

DP_NCCL_EXPORT(NcclTeam, ncclTeamCftMultimem, (Comm comm)) {
  return value_of(__func__, NcclTeam{}, comm);
}

DP_NCCL_EXPORT(int, ncclTeamRankToWorld, (Comm comm, NcclTeam team, int rank)) {
  return value_of(__func__, -1, comm, team, rank);
}

DP_NCCL_EXPORT(int, ncclTeamRankToLsa, (Comm comm, NcclTeam team, int rank)) {
  return value_of(__func__, -1, comm, team, rank);
}

}  // namespace dp::detail::shim
