#include "simulated_kernels.hpp"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <optional>
#include <utility>
#include <vector>

namespace dp::test {
namespace {

constexpr c10::DispatchKey simulated_key = c10::DispatchKey::PrivateUse1;

c10::Allocator* simulated_allocator() { return c10::GetAllocator(c10::DeviceType::PrivateUse1); }

at::Tensor empty_kernel(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                        std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, simulated_allocator(), c10::DispatchKeySet(simulated_key),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided_kernel(at::IntArrayRef sizes, at::IntArrayRef strides,
                                std::optional<at::ScalarType> dtype,
                                std::optional<at::Layout> /*layout*/,
                                std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, simulated_allocator(),
                                           c10::DispatchKeySet(simulated_key),
                                           c10::dtype_or_default(dtype));
}

at::Tensor& set_kernel(at::Tensor& self, at::Storage storage, std::int64_t offset,
                       at::IntArrayRef sizes, at::IntArrayRef strides) {
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return self;
}

/// A CPU tensor over the same memory, once the current stream's earlier work is done. Growing it
/// moves it to memory of its own.
at::Tensor on_cpu(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  at::accelerator::getCurrentStream(tensor.device().index()).synchronize();
  at::Tensor alias = at::empty({0}, tensor.dtype());
  set_kernel(
      alias,
      {c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
       c10::DataPtr(tensor.storage().mutable_data(), at::kCPU), c10::GetCPUAllocator(), true},
      tensor.storage_offset(), tensor.sizes(), tensor.strides());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

at::Tensor on_gpu(const at::Tensor& tensor, at::Device device) {
  if (!tensor.defined()) return tensor;
  at::Tensor copy = at::empty_like(tensor, tensor.options().device(device));
  on_cpu(copy).copy_(tensor);
  return copy;
}

at::Tensor copy_kernel(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  TORCH_CHECK(from.is_cpu() || to.is_cpu() || from.device() == to.device(),
              "LibTorch itself copied from ", from.device(), " to ", to.device());
  on_cpu(to).copy_(on_cpu(from));
  return to;
}

template <class Convert>
void convert_tensors(c10::IValue& value, const Convert& convert) {
  if (value.isTensor()) {
    value = convert(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    const c10::impl::GenericList list = value.toList().copy();
    for (std::size_t i = 0; i < list.size(); ++i) {
      if (list.get(i).isTensor()) list.set(i, convert(list.get(i).toTensor()));
    }
    value = list;
  }
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<at::Device> device;
  std::vector<std::pair<at::Tensor, at::Tensor>> aliases;
  const std::size_t first = stack->size() - op.schema().arguments().size();
  for (std::size_t i = first; i < stack->size(); ++i) {
    convert_tensors((*stack)[i], [&](const at::Tensor& tensor) {
      if (!tensor.defined() || tensor.is_cpu()) return tensor;
      TORCH_CHECK(device.value_or(tensor.device()) == tensor.device(), op.schema().name(),
                  " got tensors on ", *device, " and ", tensor.device());
      device = tensor.device();
      return aliases.emplace_back(tensor, on_cpu(tensor)).second;
    });
  }
  TORCH_CHECK(device, op.schema().name(), " is not simulated");
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

  for (auto& [tensor, alias] : aliases) {
    const bool moved = alias.storage().data() != tensor.storage().data();
    const at::Tensor like = moved ? on_gpu(alias, *device) : alias;
    if (!moved && like.sizes() == tensor.sizes() && like.strides() == tensor.strides()) continue;
    set_kernel(tensor, (moved ? like : tensor).storage(), like.storage_offset(), like.sizes(),
               like.strides());
  }
  for (std::size_t i = first; i < stack->size(); ++i) {
    convert_tensors((*stack)[i], [&](const at::Tensor& result) {
      for (const auto& [tensor, alias] : aliases) {
        if (result.is_same(alias)) return tensor;
      }
      return on_gpu(result, *device);
    });
  }
}

/// Never destroyed, since that would take its kernels away.
torch::Library& library(const char* name, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name, key, __FILE__, __LINE__);
}

}  // namespace

void register_simulated_kernels() {
  const auto fallback = torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>;
  library("_", simulated_key).fallback(fallback());
  library("aten", simulated_key)
      .impl("empty.memory_format", empty_kernel)
      .impl("empty_strided", empty_strided_kernel)
      .impl("set_.source_Storage_storage_offset", set_kernel)
      .impl("_copy_from", copy_kernel)
      .impl("as_strided", at::native::as_strided_tensorimpl)
      .impl("view", at::native::view)
      .impl("_reshape_alias", at::native::_reshape_alias)
      .impl("view_as_real", at::native::view_as_real)
      .impl("view_as_complex", at::native::view_as_complex)
      .impl("convolution", fallback())
      .impl("convolution_backward", fallback())
      .impl("_has_compatible_shallow_copy_type",
            [](const at::Tensor&, const at::Tensor&) { return true; });

  // Resolving a lazy conjugate or negation is itself a copy.
  for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    library("aten", key).impl("_copy_from", torch::CppFunction::makeFallthrough());
  }
  library("_", c10::DispatchKey::AutocastPrivateUse1)
      .fallback(torch::CppFunction::makeFallthrough());
  torch::Library& m = library("aten", c10::DispatchKey::AutocastPrivateUse1);
  KERNEL1(c10::DeviceType::PrivateUse1, linear, lower_precision_fp)
  KERNEL1(c10::DeviceType::PrivateUse1, addmm, lower_precision_fp)
}

}  // namespace dp::test
