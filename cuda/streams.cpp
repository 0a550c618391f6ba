#include "contexts.hpp"
#include "cuda_driver.hpp"
#include "guards.hpp"

// Queries go to the driver API, where "not ready" cannot become the thread's last error.

namespace dp::detail::gpu {
namespace {

bool is_foreign(Queue queue) {
  cudaStream_t stream = native(queue.stream);
  if (stream == cudaStreamLegacy || stream == cudaStreamPerThread) return false;
  int ordinal = 0;
#if CUDART_VERSION >= 13000
  return cudaStreamGetDevice(stream, &ordinal) == cudaSuccess && queue.device != ordinal;
#else
  // The runtime has that function from 12.8, but a program may load any of its major version.
  const Libcuda& api = *libcuda();
  if (api.stream_device != nullptr) {
    return api.stream_device(stream, &ordinal) == CUDA_SUCCESS && queue.device != ordinal;
  }
  CUcontext context = nullptr;
  if (api.stream_context(stream, &context) != CUDA_SUCCESS) return false;
  return context != context_of(queue.device) && owner_of(context).has_value();
#endif
}

Status inspect_here(Queue queue, bool& capturing) {
  const Libcuda& api = *libcuda();
  CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = api.stream_is_capturing(native(queue.stream), &state);
  // Work on the legacy stream would join, and break, the capture of any blocking stream.
  capturing = result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT ||
              (result == CUDA_SUCCESS && state != CU_STREAM_CAPTURE_STATUS_NONE);
  // Any further question about a capturing stream could invalidate its capture.
  if (capturing) return {};
  if (result != CUDA_SUCCESS) return Status::cuda(result, "cuStreamIsCapturing");
  if (is_foreign(queue)) return Status::cuda(cuda_code::invalid_handle, "cudaStreamGetDevice");
  return {};
}

}  // namespace

Status CudaDriver::create_stream(Device device, Stream& stream, bool urgent) {
  // CUDA raises a number that is too low to that of the device's highest priority.
  return call_on(device, "cudaStreamCreateWithPriority", cudaStreamCreateWithPriority, &stream,
                 unsigned{cudaStreamNonBlocking}, urgent ? -100 : 0);
}

void CudaDriver::destroy_stream(Queue queue) noexcept {
  if (queue.stream == nullptr || must_leak()) return;
  static_cast<void>(call_on(queue.device, "cudaStreamDestroy", cudaStreamDestroy, queue.stream));
}

Status CudaDriver::inspect_stream(Queue queue, bool& capturing) {
  capturing = false;
  return on_device(queue.device, [&] { return inspect_here(queue, capturing); });
}

Status CudaDriver::capture_of(Queue queue, std::uint64_t& capture) {
  return on_device(queue.device, [&] {
    cudaStreamCaptureStatus state = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    const cudaError_t error = cudaStreamGetCaptureInfo(native(queue.stream), &state, &id);
    capture = id;
    return Status::cuda(error, "cudaStreamGetCaptureInfo");
  });
}

Status CudaDriver::query_stream(Queue queue) {
  return on_device(queue.device, [queue] {
    return Status::cuda(libcuda()->query_stream(native(queue.stream)), "cuStreamQuery");
  });
}

Status CudaDriver::create_event(Device device, Event& event) {
  return call_on(device, "cudaEventCreateWithFlags", cudaEventCreateWithFlags, &event,
                 unsigned{cudaEventDisableTiming});
}

void CudaDriver::destroy_event(Device device, Event event) noexcept {
  if (event == nullptr || must_leak()) return;
  static_cast<void>(call_on(device, "cudaEventDestroy", cudaEventDestroy, event));
}

Status CudaDriver::record(Queue queue, Event event) {
  return call_on(queue.device, "cudaEventRecord", cudaEventRecord, event, native(queue.stream));
}

Status CudaDriver::wait(Queue queue, Event event) {
  return call_on(queue.device, "cudaStreamWaitEvent", cudaStreamWaitEvent, native(queue.stream),
                 event, 0U);
}

Status CudaDriver::query_event(Device device, Event event) {
  return on_device(device,
                   [event] { return Status::cuda(libcuda()->query_event(event), "cuEventQuery"); });
}

}  // namespace dp::detail::gpu
