#include <algorithm>

#include "dp/detail/values/host_move.hpp"
#include "reduce.hpp"
#include "sim_driver.hpp"
#include "table.hpp"

namespace dp::detail::simulation {
namespace {

constexpr const char* move_call = "move kernel";
constexpr const char* project_call = "projection kernel";
constexpr const char* reduce_call = "reduce kernel";

/// The bytes from the lowest that a buffer has to the highest.
struct ByteRange {
  const void* begin;
  std::uint64_t bytes;

  std::uintptr_t number() const { return reinterpret_cast<std::uintptr_t>(begin); }
  bool overlaps(const ByteRange& other) const {
    return number() < other.number() + other.bytes && other.number() < number() + bytes;
  }
};

ByteRange range_of(const Region& region, std::uint64_t bytes, void* scratch) {
  if (!region.layout) return {resolve(region.address, region.in_scratch, scratch), bytes};
  const std::uint64_t inner = region.layout->front().size;
  std::int64_t low = offset_of(*region.layout, region.skip);
  std::int64_t high = low;
  for (std::uint64_t at = region.skip, end = at + bytes; at < end;) {
    const std::uint64_t run = std::min(end - at, inner - at % inner);
    const std::int64_t offset = offset_of(*region.layout, at);
    low = std::min(low, offset);
    high = std::max(high, offset + static_cast<std::int64_t>(run));
    at += run;
  }
  return {resolve(region.address + low, region.in_scratch, scratch),
          static_cast<std::uint64_t>(high - low)};
}

/// A launch's arguments in device memory; null, after a fault, if they are not there.
const std::byte* fetch_section(World& world, const char* call, int gpu, const void* table,
                               const TableSection& section) {
  const std::byte* bytes =
      resolve(reinterpret_cast<std::uintptr_t>(table) + section.offset, false, nullptr);
  if (!world.kernel_may_touch(call, gpu, bytes, section.length)) return nullptr;
  if (section.matches(bytes)) return bytes;
  world.violate(call, "its table has not arrived, or was overwritten");
  world.poison(only(gpu), cuda_code::illegal_address);
  return nullptr;
}

/// The first of a move's `count` result words; null, after a fault, if they are not the GPU's.
std::uint64_t* result_words(World& world, const char* call, int gpu, void* table, const Move& move,
                            std::uint64_t count) {
  std::uint64_t* words = static_cast<std::uint64_t*>(table) + move.sum.word;
  return world.kernel_may_touch(call, gpu, words, count * sizeof *words) ? words : nullptr;
}

void run_moves(World& world, int gpu, std::vector<Move> moves, void* table, void* scratch) {
  if (world.random.one_in(2)) std::reverse(moves.begin(), moves.end());
  for (const Move& move : moves) {
    const ByteRange from = range_of(move.from, move.bytes, scratch);
    const ByteRange to = range_of(move.to, move.bytes, scratch);
    if (!world.kernel_may_touch(move_call, gpu, from.begin, from.bytes) ||
        (move.copies() && !world.kernel_may_touch(move_call, gpu, to.begin, to.bytes)) ||
        (move.sum && result_words(world, move_call, gpu, table, move, 1) == nullptr)) {
      return;
    }
    if (!move.from.layout && !move.to.layout && from.overlaps(to)) {
      return world.violate(move_call, "the two sides of a move overlap");
    }
    move_on_host(move, scratch, static_cast<std::uint64_t*>(table));
  }
}

void run_projections(World& world, int gpu, const Move& move, void* table, void* scratch,
                     DType dtype, std::uint64_t block) {
  const std::byte* data = resolve(move.from.address, move.from.in_scratch, scratch);
  std::uint64_t* words =
      result_words(world, project_call, gpu, table, move, 2 * ((move.bytes + block - 1) / block));
  if (words == nullptr || !world.kernel_may_touch(project_call, gpu, data, move.bytes)) return;
  const std::uint64_t size = size_of(dtype);
  for (std::uint64_t at = 0; at < move.bytes; at += block, words += 2) {
    const Projection projection = project_on_host(
        dtype, data + at, std::min(block, move.bytes - at) / size, (move.sum.position + at) / size);
    std::memcpy(words, &projection, sizeof projection);
  }
}

const char* problem_with(const TableSection& section, const void* table) {
  if (section.count == 0) return "the entry is empty";
  return reinterpret_cast<std::uintptr_t>(table) % 256 != 0 ? "the table is not aligned" : nullptr;
}

const char* problem_with(const ReduceLaunch& launch) {
  if (!is_reducible(launch.dtype)) return "the dtype is not reducible";
  if (launch.input_count < 1 || launch.input_count > max_reduce_inputs || launch.divisor < 1) {
    return "the input count or the divisor is out of range";
  }
  const std::uint64_t output_size = stored_size(launch.dtype, launch.wide_output);
  const ByteRange output{launch.output, launch.elements * output_size};
  if (output.number() % output_size != 0) return "the output is not aligned";
  for (int k = 0; k < launch.input_count; ++k) {
    const std::uint64_t size = stored_size(launch.dtype, launch.wide_inputs[k]);
    const ByteRange input{launch.inputs[k], launch.elements * size};
    if (input.number() % size != 0) return "an input is not aligned";
    if (input.overlaps(output)) return "the output overlaps an input";
  }
  return nullptr;
}

void run_reduce(World& world, int gpu, const ReduceLaunch& launch) {
  const auto may_touch = [&](const void* data, bool wide) {
    const std::uint64_t bytes = launch.elements * stored_size(launch.dtype, wide);
    return bytes == 0 || world.kernel_may_touch(reduce_call, gpu, data, bytes);
  };
  std::vector<ReduceInput> inputs(launch.input_count);
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    inputs[k] = {launch.inputs[k], launch.wide_inputs[k]};
    if (!may_touch(inputs[k].data, inputs[k].wide)) return;
  }
  if (!may_touch(launch.output, launch.wide_output)) return;
  reduce_on_host({launch.dtype, launch.reduction, launch.divisor, launch.elements, inputs,
                  launch.output, launch.wide_output, launch.exact});

  const auto add_checksum = [&](const void* data, bool wide, std::uint64_t* sum) {
    if (sum == nullptr || !world.kernel_may_touch(reduce_call, gpu, sum, sizeof *sum)) return;
    const std::uint64_t size = stored_size(launch.dtype, wide);
    *sum += checksum_on_host(static_cast<const std::byte*>(data), launch.elements * size,
                             launch.first_element * size);
  };
  for (std::size_t k = 0; k < inputs.size(); ++k)
    add_checksum(inputs[k].data, inputs[k].wide, launch.input_sums[k]);
  add_checksum(launch.output, launch.wide_output, launch.output_sum);
}

}  // namespace

Status SimDriver::launch_kernel(const char* call, Queue queue, std::uint64_t traffic,
                                std::function<void(int)> body) {
  world_.scheduler.spend(world_.description.speeds.host_launch);
  SimStream* stream = nullptr;
  check_not_freeing(call, queue.device);
  const Status status = admit(call, queue, Foreign::refused, stream);
  if (!status.ok()) return status;
  auto job = std::make_shared<Job>();
  job->add_flow(world_.path({queue.device, queue.device}), traffic / 2);
  if (world_.moves_bytes()) {
    job->effect = [run = std::move(body), gpu = stream->gpu] { run(gpu); };
  }
  ++world_.statistics.kernel_launches;
  world_.handles.push(*stream, {std::move(job), {}, only(queue.device)});
  return status;
}

Status SimDriver::move(Queue queue, void* table, const TableEntry& entry, void* scratch) {
  const Lock lock(world_.mutex);
  const TableSection section = TableSection::from(entry);
  if (const char* problem = problem_with(section, table)) {
    return world_.refuse(move_call, cuda_code::invalid_value, problem);
  }
  const auto body = [&world = world_, table, section, scratch](int gpu) {
    if (const std::byte* bytes = fetch_section(world, move_call, gpu, table, section)) {
      run_moves(world, gpu, read_moves(bytes, section.count), table, scratch);
    }
  };
  return launch_kernel(move_call, queue, section.traffic, body);
}

Status SimDriver::project(Queue queue, void* table, const TableEntry& entry, void* scratch,
                          DType dtype, std::uint64_t block) {
  const Lock lock(world_.mutex);
  const TableSection section = TableSection::from(entry);
  if (const char* problem = problem_with(section, table)) {
    return world_.refuse(project_call, cuda_code::invalid_value, problem);
  }
  if (block < least_projected_bytes || block > most_projected_bytes || (block & (block - 1)) != 0) {
    return world_.refuse(project_call, cuda_code::invalid_value, "the block size is out of range");
  }
  const auto body = [&world = world_, table, section, scratch, dtype, block](int gpu) {
    const std::byte* bytes = fetch_section(world, project_call, gpu, table, section);
    if (bytes == nullptr) return;
    for (const Move& move : read_moves(bytes, section.count)) {
      run_projections(world, gpu, move, table, scratch, dtype, block);
    }
  };
  return launch_kernel(project_call, queue, section.traffic, body);
}

Status SimDriver::reduce(Queue queue, const ReduceLaunch& launch) {
  const Lock lock(world_.mutex);
  if (const char* problem = problem_with(launch)) {
    return world_.refuse(reduce_call, cuda_code::invalid_value, problem);
  }
  std::uint64_t per_element = stored_size(launch.dtype, launch.wide_output);
  for (int k = 0; k < launch.input_count; ++k) {
    per_element += stored_size(launch.dtype, launch.wide_inputs[k]);
  }
  return launch_kernel(reduce_call, queue, launch.elements * per_element,
                       [&world = world_, launch](int gpu) { run_reduce(world, gpu, launch); });
}

Status SimDriver::load_protocol(Device device, unsigned& /*blocks*/) {
  const Lock lock(world_.mutex);
  const Status status = admit("cudaFuncGetAttributes", device);
  if (status.ok()) world_.protocol_loaded |= only(device);
  return status;
}

Status SimDriver::launch(Queue queue, const protocol::Launch& launch) {
  const char* call = KernelRunner::call;
  const Lock lock(world_.mutex);
  world_.scheduler.spend(world_.description.speeds.host_launch);
  check_not_freeing(call, queue.device);
  SimStream* stream = world_.has(queue.device)
                          ? world_.handles.find_stream(queue.device.ordinal(), queue.stream)
                          : nullptr;
  const Status status = stream != nullptr && stream->captured
                            ? admit(call, queue.device)
                            : admit(call, queue, Foreign::refused, stream);
  if (!status.ok()) return status;
  if ((world_.protocol_loaded & only(queue.device)) == 0) {
    world_.violate(call,
                   "its first launch loads it, which may wait for a kernel that waits for it");
  }
  queue_or_capture(*stream, [&world = world_, copy = std::make_shared<protocol::Launch>(launch)](
                                SimStream& target) { world.kernels.launch(target, copy); });
  return status;
}

}  // namespace dp::detail::simulation
