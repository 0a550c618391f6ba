#include "gauge.hpp"
#include "sim_driver.hpp"

namespace dp::detail::simulation {
namespace {

constexpr int capture_unsupported = 900;

}  // namespace

Status SimDriver::admit(const char* call, Queue queue, Foreign foreign, SimStream*& stream) {
  const Status status = admit(call, queue.device);
  if (!status.ok()) return status;
  stream = world_.handles.find_stream(queue.device.ordinal(), queue.stream);
  if (stream == nullptr) return world_.refuse(call, cuda_code::invalid_handle, "no such stream");
  if (foreign == Foreign::refused && queue.device != stream->gpu) {
    return world_.refuse(call, cuda_code::invalid_handle,
                         "the stream is " + to_string(Device(stream->gpu)) + "'s, not " +
                             to_string(queue.device) + "'s");
  }
  if (stream->capturing) return world_.refuse(call, capture_unsupported, "the stream is capturing");
  if (stream->nccl_launches > 0) {
    world_.violate(call, "the stream is used before NCCL has enqueued its group");
  }
  return status;
}

Status SimDriver::create_stream(Device device, Stream& stream, bool /*urgent*/) {
  const Lock lock(world_.mutex);
  const Status status = admit("cudaStreamCreateWithFlags", device, cuda_code::out_of_memory);
  if (!status.ok()) return status;
  stream = world_.handles.create_stream(device.ordinal(), false, false);
  take(world_.statistics.streams);
  return status;
}

void SimDriver::destroy_stream(Queue queue) noexcept {
  const char* call = "cudaStreamDestroy";
  const Lock lock(world_.mutex);
  const SimStream* stream = world_.has(queue.device)
                                ? world_.handles.find_stream(queue.device.ordinal(), queue.stream)
                                : nullptr;
  if (stream != nullptr && stream->nccl_launches > 0) {
    world_.violate(call, "the stream is used before NCCL has enqueued its group");
  }
  if (!world_.handles.destroy_stream(queue.stream, false)) {
    return world_.violate(call, "no such stream of dp's");
  }
  give_back(world_.statistics.streams);
}

Status SimDriver::inspect_stream(Queue queue, bool& capturing) {
  const char* call = "cudaStreamIsCapturing";
  const Lock lock(world_.mutex);
  const Status status = admit(call, queue.device);
  if (!status.ok()) return status;
  const SimStream* stream = world_.handles.find_stream(queue.device.ordinal(), queue.stream);
  const bool knows = world_.description.quirks.streams_know_their_device;
  if (stream == nullptr || (knows && queue.device != stream->gpu)) {
    return Status::cuda(cuda_code::invalid_handle, call);
  }
  capturing = stream->capturing;
  return status;
}

Status SimDriver::capture_of(Queue queue, std::uint64_t& capture) {
  const char* call = "cudaStreamGetCaptureInfo";
  const Lock lock(world_.mutex);
  const Status status = admit(call, queue.device);
  // A simulated capture has only the stream that began it.
  capture = reinterpret_cast<std::uintptr_t>(queue.stream) + 1;
  return status;
}

Status SimDriver::query_stream(Queue queue) {
  const char* call = "cudaStreamQuery";
  Lock lock(world_.mutex);
  SimStream* stream = nullptr;
  const Status status = admit(call, queue, Foreign::allowed, stream);
  if (!status.ok() || world_.handles.drained(*stream)) return status;
  // Pending even if this finishes it, so that a fault in that work shows in the next query.
  world_.host_wait.poll(lock);
  return Status::cuda(cuda_code::not_ready, call);
}

Status SimDriver::create_event(Device device, Event& event) {
  const Lock lock(world_.mutex);
  const Status status = admit("cudaEventCreateWithFlags", device, cuda_code::out_of_memory);
  if (!status.ok()) return status;
  event = world_.handles.create_event(device.ordinal());
  take(world_.statistics.events);
  return status;
}

void SimDriver::destroy_event(Device /*device*/, Event event) noexcept {
  const Lock lock(world_.mutex);
  if (!world_.handles.destroy_event(event))
    return world_.violate("cudaEventDestroy", "no such event");
  give_back(world_.statistics.events);
}

Status SimDriver::record(Queue queue, Event event) {
  const char* call = "cudaEventRecord";
  const Lock lock(world_.mutex);
  SimStream* stream = nullptr;
  const Status status = admit(call, queue, Foreign::refused, stream);
  if (!status.ok()) return status;
  EventState* state = world_.handles.event(event);
  if (state == nullptr || state->gpu != stream->gpu) {
    return world_.refuse(call, cuda_code::invalid_handle,
                         "no such event on " + to_string(queue.device));
  }
  world_.handles.join_legacy(*stream);
  state->mark = stream->tail();
  return status;
}

Status SimDriver::wait(Queue queue, Event event) {
  const char* call = "cudaStreamWaitEvent";
  const Lock lock(world_.mutex);
  SimStream* stream = nullptr;
  const Status status = admit(call, queue, Foreign::allowed, stream);
  if (!status.ok()) return status;
  const EventState* state = world_.handles.event(event);
  if (state == nullptr) return world_.refuse(call, cuda_code::invalid_handle, "no such event");
  if (++world_.statistics.event_waits == world_.wait_to_drop) return status;
  world_.handles.join_legacy(*stream);
  world_.scheduler.push_wait(*stream, state->mark);
  return status;
}

Status SimDriver::query_event(Device device, Event event) {
  const char* call = "cudaEventQuery";
  Lock lock(world_.mutex);
  const Status status = admit(call, device);
  if (!status.ok()) return status;
  const EventState* state = world_.handles.event(event);
  if (state == nullptr) return world_.refuse(call, cuda_code::invalid_handle, "no such event");
  if (state->mark.reached()) return status;
  world_.host_wait.poll(lock);
  return Status::cuda(cuda_code::not_ready, call);
}

}  // namespace dp::detail::simulation
