#include "tensors.hpp"

#include <ATen/DeviceAccelerator.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>

#include "dp/torch/devices.hpp"

namespace dp::detail::libtorch {
namespace {

DType dtype_for(at::ScalarType type) {
  switch (type) {
    case at::kChar:
      return DType::int8;
    case at::kInt:
      return DType::int32;
    case at::kLong:
      return DType::int64;
    case at::kHalf:
      return DType::float16;
    case at::kBFloat16:
      return DType::bfloat16;
    case at::kFloat:
      return DType::float32;
    case at::kDouble:
      return DType::float64;
    case at::kComplexHalf:
      return DType::complex32;
    case at::kComplexFloat:
      return DType::complex64;
    case at::kComplexDouble:
      return DType::complex128;
    default:
      break;
  }
  const std::size_t bytes = c10::elementSize(type);
  if (bytes <= 2) return bytes == 1 ? DType::uint8 : DType::uint16;
  return bytes == 4 ? DType::uint32 : DType::uint64;
}

Strides dense_strides_like(const at::Tensor& like, const Shape& sizes) {
  if (like.is_non_overlapping_and_dense() && like.sizes() == sizes) return like.strides().vec();
  // Extents of 1 leave the order open.
  if (like.is_contiguous()) return contiguous_strides(sizes);
  return at::infer_dense_strides(sizes, like.strides());
}

}  // namespace

c10::Device torch_device(Device device) {
  if (device.is_host()) return at::kCPU;
  const std::optional<c10::DeviceType> type = at::getAccelerator();
  if (!type) {
    throw NoDevice(NoDevice::Cause::built_without_cuda,
                   "dp: this program has no CUDA build of LibTorch, so no tensor can lie on " +
                       to_string(device) + ". Link LibTorch's `torch` target from such a build.",
                   {device});
  }
  return {*type, static_cast<c10::DeviceIndex>(device.ordinal())};
}

Device dp_device(c10::Device device, const ArgumentName& name) {
  if (device.is_cpu()) return Device::host();
  if (device.type() != torch_device(0).type()) {
    name.refuse("is on " + device.str() + ", which dp cannot reach");
  }
  return device.has_index() ? device.index() : at::accelerator::getDeviceIndex();
}

Device location_of(const at::Tensor& tensor) {
  return tensor.is_cpu() ? Device::host() : Device(tensor.device().index());
}

void check_dense(const at::Tensor& tensor, const ArgumentName& name) {
  if (!tensor.defined()) name.refuse("is an undefined tensor");
  if (tensor.is_nested()) name.refuse("is a nested tensor; dp moves dense ones, so pad it first");
  if (tensor.is_quantized()) name.refuse("is quantized; move its int_repr(), or dequantize() it");
  if (tensor.layout() != at::kStrided) {
    name.refuse(std::string(tensor.is_mkldnn() ? "has the MKL-DNN layout" : "is sparse") +
                "; dp moves dense tensors only, so call to_dense() first");
  }
  if (tensor._fw_grad(0).defined()) name.refuse("has a forward-mode tangent, which dp would lose");
  dp_device(tensor.device(), name);
}

std::int64_t wrap_dim(const at::Tensor& tensor, std::int64_t dim, const ArgumentName& name) {
  if (dim < -tensor.dim() || dim >= tensor.dim()) {
    name.refuse("has shape " + to_string(tensor.sizes().vec()) + ", which has no dimension " +
                std::to_string(dim));
  }
  return dim < 0 ? dim + tensor.dim() : dim;
}

at::Tensor resolved(const at::Tensor& tensor) {
  if (!tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor()) return tensor;
  return TensorSpec(tensor).allocate(location_of(tensor)).copy_(tensor.detach());
}

TensorView view_of(const at::Tensor& tensor) {
  return {tensor.data_ptr(), location_of(tensor), dtype_for(tensor.scalar_type()),
          tensor.sizes().vec(), tensor.strides().vec()};
}

at::Tensor tensor_over(const TensorView& view, at::ScalarType dtype, std::shared_ptr<void> owner) {
  const c10::Device device = torch_device(view.device());
  return at::for_blob(view.data(), view.shape())
      .strides(view.strides())
      .options(at::device(device).dtype(dtype))
      .target_device(device)
      .deleter([owner = std::move(owner)](void* /*data*/) {})
      .make_tensor();
}

c10::Stream current_stream(Device device) {
  return at::accelerator::getCurrentStream(torch_device(device).index());
}

TensorVector flattened(const TensorTable& table) {
  TensorVector all;
  for (const TensorVector& list : table) all.insert(all.end(), list.begin(), list.end());
  return all;
}

TensorSpec::TensorSpec(const at::Tensor& like)
    : sizes(like.sizes().vec()),
      strides(dense_strides_like(like, sizes)),
      dtype(like.scalar_type()) {}

TensorSpec::TensorSpec(const at::Tensor& like, std::int64_t dim, std::int64_t extent)
    : sizes(like.sizes().vec()), dtype(like.scalar_type()) {
  sizes[dim] = extent;
  strides = dense_strides_like(like, sizes);
}

at::Tensor TensorSpec::allocate(Device device) const {
  return at::empty_strided(sizes, strides, at::device(torch_device(device)).dtype(dtype));
}

std::vector<std::pair<std::size_t, std::size_t>> buckets_of(const TensorVector& tensors,
                                                            std::uint64_t bytes) {
  std::vector<std::pair<std::size_t, std::size_t>> runs;
  std::uint64_t filled = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    filled += tensors[i].nbytes();
    if (runs.empty() || (bytes != 0 && filled > bytes)) {
      runs.emplace_back(i, i);
      filled = tensors[i].nbytes();
    }
    ++runs.back().second;
  }
  return runs;
}

}  // namespace dp::detail::libtorch

dp::TorchDevices::TorchDevices(const std::vector<c10::Device>& devices) {
  for (const c10::Device device : devices) {
    const auto name = detail::ArgumentName{"dp::TorchDevices", "devices"}[size()];
    push_back(detail::libtorch::dp_device(device, name));
    if (back().is_host()) name.refuse("is the CPU, and must be a GPU");
  }
}
