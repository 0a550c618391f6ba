// No public call runs these kernels alone, so they are launched through dp's driver.

#include "dp/detail/driver/driver.hpp"
#include "dp/detail/values/checksum.hpp"
#include "rows.hpp"

namespace dp::bench {
namespace {

constexpr std::uint64_t kernel_bytes = 256 * mib;

class KernelLane {
 public:
  KernelLane() { require(driver.open(0)); }

  void require(detail::Status status) const {
    if (!status.ok()) throw std::runtime_error(detail::explain(driver, status));
  }
  void finish(detail::Status launched) const {
    require(launched);
    lane.finish();
  }

  Backend backend;
  detail::Driver& driver = *backend.driver();
  Lane lane{0};
  detail::Queue queue{0, lane.stream()};
};

Result reduction_kernel(DType dtype) {
  const KernelLane gpu;
  Store store;
  const TensorList inputs = store.flat_on_each({0, 0, 0, 0}, kernel_bytes, dtype);
  const TensorView output = store.flat(0, kernel_bytes, dtype);
  detail::ReduceLaunch launch;
  launch.dtype = dtype;
  launch.elements = output.elements();
  for (const TensorView& input : inputs) launch.inputs.at(launch.input_count++) = input.data();
  launch.output = output.data();
  // Four reads and a write are the traffic of a copy of two and a half tensors.
  Result result = race({{"dp", Goal::sum(singly(inputs), singly({output})),
                         [&] { gpu.finish(gpu.driver.reduce(gpu.queue, launch)); }},
                        memcpy_side(store, 0, kernel_bytes * 5 / 2)});
  const double copy = time_in(result, "memcpy");
  result.lines.push_back(
      {"reduction kernel through the driver, 4 x 256 MiB, us: 85% of memcpy's rate",
       std::string(to_string(dtype)), result.microseconds, copy, copy / 0.85});
  return result;
}

Result checksum_kernel() {
  const KernelLane gpu;
  Store store;
  const TensorView data = store.flat(0, kernel_bytes);
  const TensorView copy = store.flat(Device::host(), kernel_bytes);
  auto* sum = static_cast<std::uint64_t*>(store.flat(0, sizeof(std::uint64_t)).data());
  const auto range_of = [](const TensorView& tensor) {
    return std::vector<detail::Range>{
        {reinterpret_cast<std::uintptr_t>(tensor.data()), false, tensor.bytes()}};
  };
  std::vector<std::byte> encoded;
  const detail::TableEntry entry = gpu.driver.encode_ranges(range_of(data), encoded);
  void* table = store.flat(0, encoded.size() + 1).data();
  gpu.lane.copy(table, encoded.data(), encoded.size(), cudaMemcpyHostToDevice);

  const Goal untouched = Goal::broadcast(singly({data}));
  Result result =
      race({{"dp", untouched,
             [&] { gpu.finish(gpu.driver.checksum(gpu.queue, table, entry, nullptr, sum)); }},
            {"read", untouched, [&] {
               must(launch_read(data.data(), kernel_bytes, gpu.lane.stream()), "the read kernel");
               gpu.lane.finish();
             }}});
  std::uint64_t found = 0;
  gpu.lane.copy(copy.data(), data.data(), kernel_bytes, cudaMemcpyDeviceToHost);
  gpu.lane.copy(&found, sum, sizeof found, cudaMemcpyDeviceToHost);
  gpu.lane.finish();
  if (found != detail::checksum_on_host(range_of(copy), nullptr)) {
    throw std::runtime_error("the GPU's checksum is not the host's");
  }
  result.lines.push_back({"checksum kernel through the driver, us, beside a kernel that only reads",
                          size_name(kernel_bytes), result.microseconds, time_in(result, "read")});
  return result;
}

}  // namespace

void add_kernel_rows(Table& table) {
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16, DType::int8}) {
    table.add("kernel/reduce/" + std::string(to_string(dtype)),
              [dtype] { return reduction_kernel(dtype); });
  }
  table.add("kernel/checksum", checksum_kernel);
}

}  // namespace dp::bench
