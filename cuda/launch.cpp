#include <algorithm>
#include <limits>
#include <type_traits>

#include "cuda_driver.hpp"
#include "dp/detail/values/geometry.hpp"
#include "guards.hpp"
#include "kernels.hpp"
#include "protocol_kernels.hpp"

namespace dp::detail::gpu {
namespace {

template <class Arguments>
Status launch_here(const void* kernel, std::uint64_t blocks, Arguments arguments, Stream stream) {
  static_assert(std::has_unique_object_representations_v<Arguments>);
  if (blocks > static_cast<std::uint64_t>(std::numeric_limits<int>::max())) {
    return Status::cuda(cuda_code::invalid_value, "cudaLaunchKernel");
  }
  void* argument = &arguments;
  return Status::cuda(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)),
                                       dim3(block_threads), &argument, 0, native(stream)),
                      "cudaLaunchKernel");
}

TiledArguments tiled_arguments(void* table, const TiledLaunch& launch, void* scratch,
                               std::uint64_t block = 0) {
  const auto* bytes = static_cast<const std::byte*>(table);
  return {bytes + launch.records_at,
          reinterpret_cast<const std::uint32_t*>(bytes + launch.tile_records_at),
          reinterpret_cast<std::uintptr_t>(scratch),
          static_cast<std::uint64_t*>(table),
          launch.tiles,
          launch.index_shift,
          block};
}

ReduceArguments reduce_arguments(const ReduceLaunch& launch) {
  static_assert(std::extent_v<decltype(ReduceArguments::inputs)> == max_reduce_inputs);
  ReduceArguments arguments{};
  for (int i = 0; i < launch.input_count; ++i) {
    arguments.inputs[i] = launch.inputs[i];
    arguments.input_sums[i] = launch.input_sums[i];
    if (launch.wide_inputs[i]) arguments.wide_inputs |= 1U << i;
  }
  arguments.output = launch.output;
  arguments.elements = launch.elements;
  arguments.input_count = launch.input_count;
  arguments.wide_output = launch.wide_output ? 1 : 0;
  arguments.divisor = launch.divisor;
  arguments.reduction = static_cast<std::uint32_t>(launch.reduction);
  arguments.exact = launch.exact ? 1 : 0;
  const bool is_signed =
      launch.dtype == DType::int8 || launch.dtype == DType::int32 || launch.dtype == DType::int64;
  arguments.integer = static_cast<std::uint32_t>(size_of(launch.dtype)) + (is_signed ? 16 : 0);
  arguments.output_sum = launch.output_sum;
  arguments.first_element = launch.first_element;
  const std::size_t stored = stored_size(launch.dtype, launch.wide_output);
  arguments.lead =
      static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(launch.output) % 16 / stored);
  return arguments;
}

Status load_all(const std::vector<const void*>& kernels) {
  for (const void* kernel : kernels) {
    if (kernel == nullptr) continue;
    cudaFuncAttributes attributes{};
    cudaError_t error = cudaFuncGetAttributes(&attributes, kernel);
    // Older runtimes report a missing kernel image with this code.
    if (error == cudaErrorInvalidDeviceFunction) error = cudaErrorNoKernelImageForDevice;
    if (error != cudaSuccess) return Status::cuda(error, "cudaFuncGetAttributes");
  }
  return {};
}

}  // namespace

Status load_kernels() {
  std::vector<const void*> kernels{checksum_kernel(),        move_kernel(false, false),
                                   move_kernel(false, true), move_kernel(true, false),
                                   move_kernel(true, true),  exact_mean_kernel(),
                                   slice_clock_kernel()};
  for (std::size_t i = 0; i < dtype_rows.size(); ++i) {
    const auto dtype = static_cast<DType>(i);
    kernels.insert(kernels.end(), {reduce_kernel(dtype, false), reduce_kernel(dtype, true),
                                   project_kernel(dtype)});
  }
  return load_all(kernels);
}

Status CudaDriver::load_protocol(Device device, unsigned& blocks) {
  std::vector<const void*> kernels{protocol_kernel(protocol::Kernel::packets, 1)};
  for (auto which = 0; which <= static_cast<int>(protocol::Kernel::local); ++which) {
    kernels.push_back(
        protocol_kernel(static_cast<protocol::Kernel>(which), protocol::most_segments));
  }
  return on_device(device, [&] {
    int processors = 0;
    if (const cudaError_t error =
            cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device.ordinal())) {
      return Status::cuda(error, "cudaDeviceGetAttribute");
    }
    // A block of the largest kernels takes all the registers of a multiprocessor.
    blocks = std::min(blocks, static_cast<unsigned>(processors));
    // Older code, which a new GPU may run too, would not wait for the kernel ahead of it.
    cudaFuncAttributes packets{};
    if (cudaFuncGetAttributes(&packets, kernels[0]) != cudaSuccess || packets.ptxVersion < 90)
      launches_early_ = false;
    return load_all(kernels);
  });
}

Status CudaDriver::launch(Queue queue, const protocol::Launch& launch) {
  const protocol::Arguments& call = launch.arguments;
  void* argument = const_cast<protocol::Launch*>(&launch);
  return call_on(queue.device, "cudaLaunchKernel", [&] {
    const void* kernel = protocol_kernel(call.kernel, call.segment_count);
    const dim3 threads(protocol_threads(call.kernel));
#if CUDART_VERSION >= 13000
    // A quarter of a small call is its launch, which can overlap the end of the kernel ahead.
    if (call.kernel == protocol::Kernel::packets && launches_early_) {
      cudaLaunchAttribute early{};
      early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      early.val.programmaticStreamSerializationAllowed = 1;
      const cudaLaunchConfig_t config{dim3(call.blocks),    threads, 0,
                                      native(queue.stream), &early,  1};
      return cudaLaunchKernelExC(&config, kernel, &argument);
    }
#endif
    return cudaLaunchKernel(kernel, dim3(call.blocks), threads, &argument, 0, native(queue.stream));
  });
}

Status CudaDriver::move(Queue queue, void* table, const TableEntry& entry, void* scratch) {
  const TiledLaunch launch = TiledLaunch::of(entry);
  return on_device(queue.device, [&] {
    const TiledArguments arguments = tiled_arguments(table, launch, scratch);
    if (launch.summed == 2) {
      const std::uint64_t blocks = divide_up(launch.tiles, checksum_block_tiles);
      return launch_here(checksum_kernel(), blocks, arguments, queue.stream);
    }
    return launch_here(move_kernel(launch.strided != 0, launch.summed != 0), launch.tiles,
                       arguments, queue.stream);
  });
}

Status CudaDriver::project(Queue queue, void* table, const TableEntry& entry, void* scratch,
                           DType dtype, std::uint64_t block) {
  const TiledLaunch launch = TiledLaunch::of(entry);
  return on_device(queue.device, [&] {
    return launch_here(project_kernel(dtype), launch.tiles,
                       tiled_arguments(table, launch, scratch, block), queue.stream);
  });
}

Status CudaDriver::reduce(Queue queue, const ReduceLaunch& launch) {
  const bool summed =
      launch.output_sum != nullptr || launch.input_sums != decltype(launch.input_sums){};
  const void* kernel =
      launch.exact_mean() ? exact_mean_kernel() : reduce_kernel(launch.dtype, summed);
  if (kernel == nullptr || launch.input_count < 1 || launch.input_count > max_reduce_inputs ||
      launch.divisor < 1) {
    return Status::cuda(cuda_code::invalid_value, "cudaLaunchKernel");
  }
  if (launch.elements == 0) return {};
  const ReduceArguments arguments = reduce_arguments(launch);
  const std::size_t size = size_of(launch.dtype);
  const std::uint64_t per_block =
      (launch.exact_mean() ? mean_elements : 16 / size * thread_packs(size)) * block_threads;
  const std::uint64_t blocks = divide_up(arguments.lead + launch.elements, per_block);
  return on_device(queue.device,
                   [&] { return launch_here(kernel, blocks, arguments, queue.stream); });
}

Status CudaDriver::burn(Queue queue, Duration time) {
  return on_device(queue.device, [&] {
    int processors = 0;
    if (const cudaError_t error = cudaDeviceGetAttribute(
            &processors, cudaDevAttrMultiProcessorCount, queue.device.ordinal())) {
      return Status::cuda(error, "cudaDeviceGetAttribute");
    }
    // Enough to fill the arithmetic units, and few enough to leave room for a transfer's kernels.
    const BurnArguments arguments{static_cast<std::uint64_t>(time.count()), nullptr};
    return launch_here(burn_kernel(), std::uint64_t{2} * processors, arguments, queue.stream);
  });
}

}  // namespace dp::detail::gpu
