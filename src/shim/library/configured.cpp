// NCCL 2.32's collectives that take a configuration. dp has no use for its tuning.

#include <array>
#include <cstring>
#include <memory>
#include <string>

#include "dp/detail/driver/check.hpp"
#include "shim/library/entry.hpp"

namespace dp::detail::shim {
namespace {

/// A copy of any version, for a call that is made when its group ends. It leaves out the vendors'
/// extensions, which NCCL ignores, and whose values cannot be copied.
class CallConfigCopy {
 public:
  explicit CallConfigCopy(const CallConfig* config) {
    if (config == nullptr) return;
    if (config->size < offsetof(CallConfig, extensions) || config->size > sizeof copy_ ||
        config->magic != Config::initialised) {
      throw NcclError(nccl_code::invalid_argument,
                      "the ncclCollConfig_t was not initialised with NCCL_COLLCONFIG_INITIALIZER");
    }
    config_ = static_cast<CallConfig*>(std::memcpy(copy_.data(), config, config->size));
    config_->extensions = nullptr;
    const char*& algorithms = config_->algorithms;
    if (algorithms != nullptr) algorithms = algorithms_.assign(algorithms).c_str();
  }
  CallConfigCopy(const CallConfigCopy&) = delete;
  CallConfigCopy& operator=(const CallConfigCopy&) = delete;

  const CallConfig* get() const { return config_; }
  Event launch_event() const { return copy_[0].launch_event; }

 private:
  std::array<CallConfig, 8> copy_{};
  std::string algorithms_;
  CallConfig* config_ = nullptr;
};

/// `leading` are the function's arguments before the communicator.
template <class... Leading>
Result transfer_with_config(const char* name, Comm comm, Stream stream, const CallConfig* config,
                            const DataCall& transfer, Leading... leading) noexcept {
  Shim& self = process_shim();
  std::shared_ptr<CallConfigCopy> kept;
  const Result refusal = self.enter(name, [&] {
    kept = std::make_shared<CallConfigCopy>(config);
    if (!self.owns(comm) || kept->launch_event() == nullptr) return 0;
    // NCCL too records it before the launch, where CUDA cannot do so behind it.
    const Member member = self.member(comm);
    Driver& driver = member.clique->driver();
    check(driver, driver.record({member.device(), stream}, kept->launch_event()), name,
          member.device());
    return 0;
  });
  if (refusal != 0) return refusal;
  return move_data(name, comm, stream, transfer, [&] {
    return [=] {
      return process_shim().host().call_real(name, leading..., comm, stream, kept->get());
    };
  });
}

}  // namespace

DP_NCCL_EXPORT(Result, ncclBroadcastConfig,
               (const void* from, void* to, std::size_t count, int type, int root, Comm comm,
                Stream stream, const CallConfig* config)) {
  return transfer_with_config(__func__, comm, stream, config,
                              {CollectiveKind::broadcast, from, to, count, type, 0, root}, from, to,
                              count, type, root);
}

DP_NCCL_EXPORT(Result, ncclReduceConfig,
               (const void* from, void* to, std::size_t count, int type, int op, int root,
                Comm comm, Stream stream, const CallConfig* config)) {
  return transfer_with_config(__func__, comm, stream, config,
                              {CollectiveKind::reduce, from, to, count, type, op, root}, from, to,
                              count, type, op, root);
}

DP_NCCL_EXPORT(Result, ncclAllReduceConfig,
               (const void* from, void* to, std::size_t count, int type, int op, Comm comm,
                Stream stream, const CallConfig* config)) {
  return transfer_with_config(__func__, comm, stream, config,
                              {CollectiveKind::all_reduce, from, to, count, type, op}, from, to,
                              count, type, op);
}

DP_NCCL_EXPORT(Result, ncclReduceScatterConfig,
               (const void* from, void* to, std::size_t count, int type, int op, Comm comm,
                Stream stream, const CallConfig* config)) {
  return transfer_with_config(__func__, comm, stream, config,
                              {CollectiveKind::reduce_scatter, from, to, count, type, op}, from, to,
                              count, type, op);
}

DP_NCCL_EXPORT(Result, ncclAllGatherConfig,
               (const void* from, void* to, std::size_t count, int type, Comm comm, Stream stream,
                const CallConfig* config)) {
  return transfer_with_config(__func__, comm, stream, config,
                              {CollectiveKind::all_gather, from, to, count, type}, from, to, count,
                              type);
}

DP_NCCL_EXPORT(Result, ncclAlltoAllConfig,
               (const void* from, void* to, std::size_t count, int type, Comm comm, Stream stream,
                const CallConfig* config)) {
  return transfer_with_config(__func__, comm, stream, config,
                              {CollectiveKind::all_to_all, from, to, count, type}, from, to, count,
                              type);
}

DP_NCCL_EXPORT(Result, ncclGatherConfig,
               (const void* from, void* to, std::size_t count, int type, int root, Comm comm,
                Stream stream, const CallConfig* config)) {
  return transfer_with_config(__func__, comm, stream, config,
                              {CollectiveKind::gather, from, to, count, type, 0, root}, from, to,
                              count, type, root);
}

DP_NCCL_EXPORT(Result, ncclScatterConfig,
               (const void* from, void* to, std::size_t count, int type, int root, Comm comm,
                Stream stream, const CallConfig* config)) {
  return transfer_with_config(__func__, comm, stream, config,
                              {CollectiveKind::scatter, from, to, count, type, 0, root}, from, to,
                              count, type, root);
}

}  // namespace dp::detail::shim
