#include "libcuda.hpp"

#include <optional>

#include "symbols.hpp"

namespace dp::detail::gpu {
namespace {

std::optional<Libcuda> load_libcuda() noexcept {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return std::nullopt;
  Libcuda api;
  decltype(&cuDriverGetVersion) get_version = nullptr;
  const bool complete =
      find_symbol(library, "cuDriverGetVersion", get_version) &&
      find_symbol(library, "cuDeviceGetCount", api.count_devices) &&
      find_symbol(library, "cuCtxGetCurrent", api.get_context) &&
      find_symbol(library, "cuCtxSetCurrent", api.set_context) &&
      find_symbol(library, "cuDevicePrimaryCtxGetState", api.primary_state) &&
      find_symbol(library, "cuThreadExchangeStreamCaptureMode", api.exchange_capture_mode) &&
      find_symbol(library, "cuPointerGetAttributes", api.pointer_attributes) &&
      find_symbol(library, "cuStreamGetCtx", api.stream_context) &&
      find_symbol(library, "cuStreamIsCapturing", api.stream_is_capturing) &&
      find_symbol(library, "cuStreamQuery", api.query_stream) &&
      find_symbol(library, "cuEventQuery", api.query_event);
  if (!complete) return std::nullopt;
  get_version(&api.version);
  return api;
}

}  // namespace

const Libcuda* libcuda() noexcept {
  static const std::optional<Libcuda> api = load_libcuda();
  return api ? &*api : nullptr;
}

}  // namespace dp::detail::gpu
