#include "tensor_group.hpp"

#include <ATen/ops/zeros.h>
#include <c10/core/Event.h>

#include <algorithm>

namespace dp::detail::libtorch {
namespace {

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

StreamList TensorGroup::current_streams() const {
  StreamList streams;
  for (const Device device : ranks()) {
    const c10::Stream stream = current_stream(device);
    if (std::count(streams.begin(), streams.end(), stream) == 0) streams.push_back(stream);
  }
  return streams;
}

Streams TensorGroup::native_streams() const {
  Streams streams;
  for (const Device device : ranks()) {
    streams.push_back(static_cast<Stream>(current_stream(device).native_handle()));
  }
  return streams;
}

void TensorGroup::broadcast(const TensorVector& sources, const TensorTable& targets) const {
  TensorVector plain;
  for (const at::Tensor& source : sources) plain.push_back(resolved(source));
  const TensorList from = views_of(plain);
  TensorLists to;
  for (const TensorVector& list : targets) to.push_back(views_of(list));
  to.resize(ranks().size(), from);
  replicator().broadcast(from, to, native_streams());
}

TensorList TensorGroup::padded(const TensorVector& parts, const TensorView& whole,
                               std::int64_t dim) const {
  TensorList views = views_of(parts);
  Shape none = whole.shape();
  none[dim] = 0;
  while (views.size() < ranks().size()) {
    views.emplace_back(static_cast<void*>(nullptr), device(views.size()), whole.dtype(), none);
  }
  return views;
}

void TensorGroup::scatter(const at::Tensor& source, const TensorVector& parts,
                          std::int64_t dim) const {
  const at::Tensor plain = resolved(source);
  const TensorView whole = view_of(plain);
  replicator().scatter(whole, padded(parts, whole, dim), static_cast<int>(dim), native_streams());
}

void TensorGroup::gather(const TensorVector& parts, const at::Tensor& output,
                         std::int64_t dim) const {
  TensorVector plain;
  for (const at::Tensor& part : parts) plain.push_back(resolved(part));
  const TensorView whole = view_of(output);
  replicator().gather(padded(plain, whole, dim), whole, static_cast<int>(dim), native_streams());
}

void TensorGroup::reduce(const TensorTable& inputs, const TensorVector& outputs) const {
  sum(inputs, outputs, false).finish();
}

TensorGroup::Sum TensorGroup::start_reduce(const TensorTable& inputs,
                                           const TensorVector& outputs) const {
  return sum(inputs, outputs, true);
}

TensorGroup::Sum TensorGroup::sum(const TensorTable& inputs, const TensorVector& outputs,
                                  bool in_background) const {
  const c10::AutoGradMode no_grad(false);
  TensorVector sums;
  TensorList to;
  for (const at::Tensor& output : outputs) {
    TensorSpec wide(output);
    wide.dtype = sum_type(wide.dtype);
    sums.push_back(wide.dtype == output.scalar_type() ? output
                                                      : wide.allocate(location_of(output)));
    to.push_back(summable_view(sums.back()));
  }

  TensorVector held;
  TensorLists from(ranks().size());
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
  Sum result{outputs, std::move(sums), std::move(held), {}};
  if (in_background) {
    result.work = replicator().prepare_reduce(from, to, Reduction::sum).start(native_streams());
  } else {
    replicator().reduce(from, to, Reduction::sum, native_streams());
  }
  return result;
}

void TensorGroup::Sum::finish() {
  work.wait();
  const c10::AutoGradMode no_grad(false);
  for (std::size_t row = 0; row < outputs.size(); ++row) {
    if (sums[row].is_same(outputs[row])) continue;
    outputs[row].copy_(sums[row]);
    if (!outputs[row].is_cpu()) current_stream(location_of(outputs[row])).synchronize();
  }
}

}  // namespace dp::detail::libtorch
