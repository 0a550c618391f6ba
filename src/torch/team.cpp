#include "team.hpp"

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/zeros.h>
#include <c10/core/Event.h>

#include <algorithm>

namespace dp::detail::libtorch {
namespace {

c10::Stream current_stream(Device device) {
  return at::accelerator::getCurrentStream(torch_device(device).index());
}

TensorList views_of(const TensorVector& tensors) {
  TensorList views;
  views.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) views.push_back(view_of(tensor));
  return views;
}

/// The dtype in which tensors of `type` are summed.
at::ScalarType sum_type(at::ScalarType type) {
  if (c10::isFloat8Type(type)) return at::kFloat;
  return type == at::kBool || type == at::kShort || type == at::kUInt16 ? at::kInt : type;
}

/// A complex number is summed as its two parts.
TensorView summable_view(const at::Tensor& tensor) {
  if (!tensor.is_complex()) return view_of(tensor);
  Shape shape = tensor.sizes().vec();
  Strides strides = tensor.strides().vec();
  for (std::int64_t& stride : strides) stride *= 2;
  shape.push_back(2);
  strides.push_back(1);
  const std::int64_t bytes = tensor.element_size();
  const DType part = bytes == 4 ? DType::float16 : bytes == 8 ? DType::float32 : DType::float64;
  return {tensor.data_ptr(), location_of(tensor), part, std::move(shape), std::move(strides)};
}

}  // namespace

void order_after(c10::Stream stream, c10::Stream earlier) {
  if (stream == earlier) return;
  c10::Event event(earlier.device_type());
  event.record(earlier);
  event.block(stream);
}

StreamList Team::current_streams() const {
  StreamList streams;
  for (const Device device : replicator_.devices()) {
    const c10::Stream stream = current_stream(device);
    if (std::count(streams.begin(), streams.end(), stream) == 0) streams.push_back(stream);
  }
  return streams;
}

Streams Team::native_streams() const {
  Streams streams;
  for (const Device device : replicator_.devices()) {
    streams.push_back(static_cast<Stream>(current_stream(device).native_handle()));
  }
  return streams;
}

void Team::broadcast(const TensorVector& sources, const TensorTable& targets) {
  TensorVector plain;
  for (const at::Tensor& source : sources) plain.push_back(resolved(source));
  const TensorList from = views_of(plain);
  TensorLists to;
  for (const TensorVector& list : targets) to.push_back(views_of(list));
  to.resize(replicator_.size(), from);
  replicator_.broadcast(from, to, native_streams());
}

TensorList Team::padded(const TensorVector& parts, const TensorView& whole,
                        std::int64_t dim) const {
  TensorList views = views_of(parts);
  Shape none = whole.shape();
  none[dim] = 0;
  while (views.size() < replicator_.devices().size()) {
    views.emplace_back(static_cast<void*>(nullptr), device(views.size()), whole.dtype(), none);
  }
  return views;
}

void Team::scatter(const at::Tensor& source, const TensorVector& parts, std::int64_t dim) {
  const at::Tensor plain = resolved(source);
  const TensorView whole = view_of(plain);
  replicator_.scatter(whole, padded(parts, whole, dim), static_cast<int>(dim), native_streams());
}

void Team::gather(const TensorVector& parts, const at::Tensor& output, std::int64_t dim) {
  TensorVector plain;
  for (const at::Tensor& part : parts) plain.push_back(resolved(part));
  const TensorView whole = view_of(output);
  replicator_.gather(padded(plain, whole, dim), whole, static_cast<int>(dim), native_streams());
}

void Team::reduce(const TensorTable& inputs, const TensorVector& outputs) {
  const c10::AutoGradMode no_grad(false);
  TensorVector sums;
  TensorList to;
  for (const at::Tensor& output : outputs) {
    Form wide(output);
    wide.dtype = sum_type(wide.dtype);
    sums.push_back(wide.dtype == output.scalar_type() ? output
                                                      : wide.allocate(location_of(output)));
    to.push_back(summable_view(sums.back()));
  }

  TensorVector held;
  TensorLists from(replicator_.size());
  for (std::size_t rank = 0; rank < from.size(); ++rank) {
    void* zero = nullptr;
    for (std::size_t row = 0; row < outputs.size(); ++row) {
      if (rank < inputs.size() && inputs[rank][row].defined()) {
        const at::Tensor input = resolved(inputs[rank][row]);
        const at::ScalarType type = sums[row].scalar_type();
        held.push_back(input.scalar_type() == type ? input : input.to(type));
        from[rank].push_back(summable_view(held.back()));
        continue;
      }
      if (zero == nullptr) {
        const at::TensorOptions word = at::device(torch_device(device(rank))).dtype(at::kLong);
        zero = held.emplace_back(at::zeros({1}, word)).data_ptr();
      }
      const Shape& shape = to[row].shape();
      from[rank].emplace_back(zero, device(rank), to[row].dtype(), shape, Strides(shape.size(), 0));
    }
  }
  replicator_.reduce(from, to, Reduction::sum, native_streams());

  for (std::size_t row = 0; row < outputs.size(); ++row) {
    if (sums[row].is_same(outputs[row])) continue;
    outputs[row].copy_(sums[row]);
    if (!outputs[row].is_cpu()) current_stream(location_of(outputs[row])).synchronize();
  }
}

TeamPtr Teams::get(const DeviceList& members, Device other) {
  DeviceList ranks = members;
  if (!other.is_host() && std::count(ranks.begin(), ranks.end(), other) == 0) {
    ranks.push_back(other);
  }
  const std::lock_guard lock(mutex_);
  const auto found = std::find_if(teams_.begin(), teams_.end(), [&](const TeamPtr& team) {
    return team->size() == members.size() && team->replicator().devices() == ranks;
  });
  if (found != teams_.end()) {
    teams_.splice(teams_.begin(), teams_, found);
  } else {
    if (members.empty()) throw InvalidArgument("dp::TorchDevices", "devices", "is empty");
    teams_.push_front(std::make_shared<Team>(ranks, members.size(), options_));
    if (teams_.size() > capacity) teams_.pop_back();
  }
  return teams_.front();
}

}  // namespace dp::detail::libtorch
