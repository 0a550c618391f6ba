// The functions of nccl.h that dp serves.

#include <array>
#include <cstring>
#include <memory>
#include <string>
#include <utility>

#include "nccl_library.hpp"
#include "shim/library/entry.hpp"
#include "shim/transfers.hpp"
#include "shim/unique_id.hpp"

namespace dp::detail::shim {
namespace {

using Kind = CollectiveKind;

template <class Real, class Own>
Result query(const char* name, Comm& comm, int* result, const Real& real, const Own& own) noexcept {
  return dispatch(name, comm, Forwarding::query, real, [&](Shim& self) {
    *required(result) = own(self);
    return 0;
  });
}

template <class Real>
Result free_comm(const char* name, Comm comm, bool abort, const Real& real) noexcept {
  if (comm == nullptr) return 0;
  Shim& self = process_shim();
  return self.enter(name, [&] {
    return self.owns(comm) ? self.destroy(comm, abort) : self.free_real(comm, real());
  });
}

/// A copy of an ncclConfig_t of any version, for an init that is made when its group ends.
class ConfigCopy {
 public:
  explicit ConfigCopy(const Config* config) {
    if (config == nullptr) return;
    // In one that was never initialised, the size and the names are junk.
    if (config->size < offsetof(Config, version) || config->magic != Config::initialised) {
      throw NcclError(nccl_code::invalid_argument,
                      "the ncclConfig_t was not initialised with NCCL_CONFIG_INITIALIZER");
    }
    const std::size_t size = config->size <= sizeof(copy_) ? config->size : sizeof(Config);
    std::memcpy(copy_.data(), config, size);
    config_ = copy_.data();
    config_->size = size;
    for (const auto& [name, kept] :
         {std::pair(&config_->net_name, &net_name_), std::pair(&config_->comm_name, &comm_name_)}) {
      if (*name != nullptr) *name = kept->assign(*name).c_str();
    }
  }
  ConfigCopy(const ConfigCopy&) = delete;
  ConfigCopy& operator=(const ConfigCopy&) = delete;

  Config* get() const { return config_; }
  bool is_blocking() const { return config_ == nullptr || config_->blocking != 0; }

 private:
  std::array<Config, 16> copy_{};
  std::string net_name_;
  std::string comm_name_;
  Config* config_ = nullptr;
};

}  // namespace

DP_NCCL_EXPORT(Result, ncclGetVersion, (int* version)) {
  return process_shim().enter(__func__, [&] { return process_shim().version(version); });
}

DP_NCCL_EXPORT(const char*, ncclGetErrorString, (Result result)) {
  if (result == gpu::shim_question) return gpu::shim_answer;
  const char* text = gpu::nccl_meaning(result);
  process_shim().enter(__func__, [&] {
    void* real = process_shim().host().find_real("ncclGetErrorString");
    if (real != nullptr) text = reinterpret_cast<const char* (*)(Result)>(real)(result);
    return 0;
  });
  return text;
}

DP_NCCL_EXPORT(const char*, ncclGetLastError, (Comm comm)) {
  return process_shim().last_error(comm);
}

DP_NCCL_EXPORT(Result, ncclGetUniqueId, (UniqueId * id)) {
  return process_shim().enter(__func__, [&] { return process_shim().unique_id(id); });
}

DP_NCCL_EXPORT(Result, ncclMemAlloc, (void** address, std::size_t bytes)) {
  return process_shim().enter(__func__, [&] { return process_shim().allocate(address, bytes); });
}

DP_NCCL_EXPORT(Result, ncclMemFree, (void* address)) {
  return process_shim().enter(__func__, [&] { return process_shim().release(address); });
}

DP_NCCL_EXPORT(Result, ncclGroupStart, ()) {
  return process_shim().enter(__func__, [] { return process_shim().group_start(); });
}

DP_NCCL_EXPORT(Result, ncclGroupEnd, ()) {
  return process_shim().enter(__func__, [] { return process_shim().group_end(); });
}

DP_NCCL_EXPORT(Result, ncclGroupSimulateEnd, (void* info)) {
  return process_shim().enter(__func__, [&] { return process_shim().group_simulate_end(info); });
}

DP_NCCL_EXPORT(Result, ncclCommInitAll, (Comm * comms, int count, const int* devices)) {
  return process_shim().enter(__func__,
                              [&] { return process_shim().init_all(comms, count, devices); });
}

DP_NCCL_EXPORT(Result, ncclCommInitRank, (Comm * comm, int ranks, UniqueId id, int rank)) {
  return process_shim().enter(__func__, [&] {
    const auto real = [=] {
      return process_shim().host().call_real("ncclCommInitRank", comm, ranks, id, rank);
    };
    return process_shim().init_rank({comm, rank, ranks, bytes_of(&id), std::nullopt, real});
  });
}

DP_NCCL_EXPORT(Result, ncclCommInitRankConfig,
               (Comm * comm, int ranks, UniqueId id, int rank, const Config* config)) {
  return process_shim().enter(__func__, [&] {
    const auto kept = std::make_shared<ConfigCopy>(config);
    const auto real = [=] {
      return process_shim().host().call_real("ncclCommInitRankConfig", comm, ranks, id, rank,
                                             kept->get());
    };
    return process_shim().init_rank(
        {comm, rank, ranks, bytes_of(&id), std::nullopt, real, kept->is_blocking()});
  });
}

DP_NCCL_EXPORT(Result, ncclCommInitRankScalable,
               (Comm * comm, int ranks, int rank, int count, const UniqueId* ids,
                const Config* config)) {
  return process_shim().enter(__func__, [&] {
    if (count < 1 || count > ranks) {
      throw NcclError(nccl_code::invalid_argument, "the ids must number from 1 to the ranks");
    }
    const std::string id = bytes_of(required(ids), count);
    const auto kept = std::make_shared<ConfigCopy>(config);
    const auto real = [=] {
      return process_shim().host().call_real("ncclCommInitRankScalable", comm, ranks, rank, count,
                                             id.data(), kept->get());
    };
    return process_shim().init_rank(
        {comm, rank, ranks, id, std::nullopt, real, kept->is_blocking()});
  });
}

DP_NCCL_EXPORT(Result, ncclCommFinalize, (Comm comm)) {
  if (comm == nullptr) return 0;
  return dispatch(__func__, comm, Forwarding::in_order, DP_NCCL_REAL(comm),
                  [&](Shim& self) { return self.finalize(comm); });
}

DP_NCCL_EXPORT(Result, ncclCommDestroy, (Comm comm)) {
  return free_comm(__func__, comm, false, DP_NCCL_REAL(comm));
}

DP_NCCL_EXPORT(Result, ncclCommAbort, (Comm comm)) {
  return free_comm(__func__, comm, true, DP_NCCL_REAL(comm));
}

DP_NCCL_EXPORT(Result, ncclCommCount, (Comm comm, int* count)) {
  return query(__func__, comm, count, DP_NCCL_REAL(comm, count),
               [&](Shim& self) { return self.member(comm).clique->size(); });
}

DP_NCCL_EXPORT(Result, ncclCommUserRank, (Comm comm, int* rank)) {
  return query(__func__, comm, rank, DP_NCCL_REAL(comm, rank),
               [&](Shim& self) { return self.member(comm).rank; });
}

DP_NCCL_EXPORT(Result, ncclCommCuDevice, (Comm comm, int* device)) {
  return query(__func__, comm, device, DP_NCCL_REAL(comm, device),
               [&](Shim& self) { return self.member(comm).device().ordinal(); });
}

DP_NCCL_EXPORT(Result, ncclCommGetAsyncError, (Comm comm, Result* error)) {
  return query(__func__, comm, error, DP_NCCL_REAL(comm, error),
               [&](Shim& self) { return self.async_error(comm); });
}

// JAX asks this of every communicator, which is no reason to start a real one.
DP_NCCL_EXPORT(Result, ncclCommQueryProperties, (Comm comm, Properties* properties)) {
  const auto own = [&](Shim& self) -> std::optional<Result> {
    const Member member = self.member(comm);
    if (const Comm real = member.clique->existing_real_comm(member.rank)) {
      comm = real;
      return std::nullopt;
    }
    if (required(properties)->magic != Config::initialised ||
        properties->size < sizeof(Properties)) {
      throw NcclError(nccl_code::invalid_argument,
                      "the properties were not initialised with NCCL_COMM_PROPERTIES_INITIALIZER");
    }
    std::memset(properties + 1, 0, properties->size - sizeof(Properties));
    properties->rank = member.rank;
    properties->ranks = member.clique->size();
    properties->device = properties->nvml_device = member.device().ordinal();
    return 0;
  };
  return dispatch(__func__, comm, Forwarding::query, DP_NCCL_REAL(comm, properties), own);
}

DP_NCCL_EXPORT(Result, ncclCommRegister,
               (Comm comm, void* buffer, std::size_t bytes, void** handle)) {
  return dispatch(__func__, comm, Forwarding::at_once, DP_NCCL_REAL(comm, buffer, bytes, handle),
                  [&](Shim& self) {
                    self.member(comm);
                    *required(handle) = buffer;
                    return 0;
                  });
}

DP_NCCL_EXPORT(Result, ncclCommDeregister, (Comm comm, void* handle)) {
  return dispatch(__func__, comm, Forwarding::in_order, DP_NCCL_REAL(comm, handle),
                  [&](Shim& self) {
                    self.member(comm);
                    return 0;
                  });
}

DP_NCCL_EXPORT(Result, ncclCommSplit, (Comm comm, int color, int key, Comm* part, void* config)) {
  return dispatch(__func__, comm, Forwarding::at_once, DP_NCCL_REAL(comm, color, key, part, config),
                  [&](Shim& self) { return self.split(comm, color, key, part); });
}

DP_NCCL_EXPORT(Result, ncclCommShrink,
               (Comm comm, int* excluded, int count, Comm* rest, void* config, int flags)) {
  return dispatch(__func__, comm, Forwarding::at_once,
                  DP_NCCL_REAL(comm, excluded, count, rest, config, flags), [&](Shim& self) {
                    if (count < 1)
                      throw NcclError(nccl_code::invalid_argument, "no rank is left out");
                    return self.shrink(comm, {required(excluded), static_cast<std::size_t>(count)},
                                       rest, flags);
                  });
}

DP_NCCL_EXPORT(Result, ncclCommRevoke, (Comm comm, int flags)) {
  if (comm == nullptr) return 0;
  return dispatch(__func__, comm, Forwarding::in_order, DP_NCCL_REAL(comm, flags),
                  [&](Shim& self) { return self.revoke(comm); });
}

DP_NCCL_EXPORT(Result, ncclRedOpCreatePreMulSum,
               (int* op, void* scalar, int type, int residence, Comm comm)) {
  const auto own = [&](Shim& self) -> std::optional<Result> {
    const std::shared_ptr<Handle> handle = self.owner_of_reductions(comm);
    if (!handle) return std::nullopt;
    Operand factor{required(scalar)};
    const std::size_t bytes = size_of(dtype_of(type));
    if (residence == scalar_on_host)
      std::memcpy(&factor.bits, std::exchange(factor.address, nullptr), bytes);
    *required(op) = handle->add_reduction({factor, type});
    return 0;
  };
  return dispatch(__func__, comm, Forwarding::at_once,
                  DP_NCCL_REAL(op, scalar, type, residence, comm), own);
}

DP_NCCL_EXPORT(Result, ncclRedOpDestroy, (int op, Comm comm)) {
  const auto own = [&](Shim& self) -> std::optional<Result> {
    const std::shared_ptr<Handle> handle = self.owner_of_reductions(comm);
    if (!handle) return std::nullopt;
    handle->reduction(op, true);
    return 0;
  };
  return dispatch(__func__, comm, Forwarding::in_order, DP_NCCL_REAL(op, comm), own);
}

DP_NCCL_EXPORT(Result, ncclBroadcast,
               (const void* from, void* to, std::size_t count, int type, int root, Comm comm,
                Stream stream)) {
  return move_data(__func__, comm, stream, {Kind::broadcast, from, to, count, type, 0, root},
                   DP_NCCL_REAL(from, to, count, type, root, comm, stream));
}

DP_NCCL_EXPORT(Result, ncclBcast,
               (void* buffer, std::size_t count, int type, int root, Comm comm, Stream stream)) {
  return move_data(__func__, comm, stream, {Kind::broadcast, buffer, buffer, count, type, 0, root},
                   DP_NCCL_REAL(buffer, count, type, root, comm, stream));
}

DP_NCCL_EXPORT(Result, ncclReduce,
               (const void* from, void* to, std::size_t count, int type, int op, int root,
                Comm comm, Stream stream)) {
  return move_data(__func__, comm, stream, {Kind::reduce, from, to, count, type, op, root},
                   DP_NCCL_REAL(from, to, count, type, op, root, comm, stream));
}

DP_NCCL_EXPORT(Result, ncclAllReduce,
               (const void* from, void* to, std::size_t count, int type, int op, Comm comm,
                Stream stream)) {
  return move_data(__func__, comm, stream, {Kind::all_reduce, from, to, count, type, op},
                   DP_NCCL_REAL(from, to, count, type, op, comm, stream));
}

DP_NCCL_EXPORT(Result, ncclReduceScatter,
               (const void* from, void* to, std::size_t count, int type, int op, Comm comm,
                Stream stream)) {
  return move_data(__func__, comm, stream, {Kind::reduce_scatter, from, to, count, type, op},
                   DP_NCCL_REAL(from, to, count, type, op, comm, stream));
}

DP_NCCL_EXPORT(Result, ncclAllGather,
               (const void* from, void* to, std::size_t count, int type, Comm comm,
                Stream stream)) {
  return move_data(__func__, comm, stream, {Kind::all_gather, from, to, count, type},
                   DP_NCCL_REAL(from, to, count, type, comm, stream));
}

DP_NCCL_EXPORT(Result, ncclAlltoAll,
               (const void* from, void* to, std::size_t count, int type, Comm comm,
                Stream stream)) {
  return move_data(__func__, comm, stream, {Kind::all_to_all, from, to, count, type},
                   DP_NCCL_REAL(from, to, count, type, comm, stream));
}

DP_NCCL_EXPORT(Result, ncclGather,
               (const void* from, void* to, std::size_t count, int type, int root, Comm comm,
                Stream stream)) {
  return move_data(__func__, comm, stream, {Kind::gather, from, to, count, type, 0, root},
                   DP_NCCL_REAL(from, to, count, type, root, comm, stream));
}

DP_NCCL_EXPORT(Result, ncclScatter,
               (const void* from, void* to, std::size_t count, int type, int root, Comm comm,
                Stream stream)) {
  return move_data(__func__, comm, stream, {Kind::scatter, from, to, count, type, 0, root},
                   DP_NCCL_REAL(from, to, count, type, root, comm, stream));
}

DP_NCCL_EXPORT(Result, ncclSend,
               (const void* from, std::size_t count, int type, int peer, Comm comm,
                Stream stream)) {
  return move_data(__func__, comm, stream, {Kind::send, from, nullptr, count, type, 0, peer},
                   DP_NCCL_REAL(from, count, type, peer, comm, stream));
}

DP_NCCL_EXPORT(Result, ncclRecv,
               (void* to, std::size_t count, int type, int peer, Comm comm, Stream stream)) {
  return move_data(__func__, comm, stream, {Kind::receive, nullptr, to, count, type, 0, peer},
                   DP_NCCL_REAL(to, count, type, peer, comm, stream));
}

}  // namespace dp::detail::shim
