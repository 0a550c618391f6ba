#include "dp/flatten.hpp"

#include <map>
#include <mutex>

#include "dp/detail/api/argument_checker.hpp"
#include "dp/detail/values/host_memory.hpp"

namespace dp {
namespace detail {
namespace {

std::vector<std::uint64_t> checked_offsets(const char* call, const TensorList& tensors,
                                           std::uint64_t alignment) {
  if (alignment == 0 || (alignment & (alignment - 1)) != 0 || alignment > most_bytes) {
    throw InvalidArgument(call, "alignment",
                          "is " + std::to_string(alignment) + ", not a power of two");
  }
  const ArgumentName name{call, "tensors"};
  check_length(tensors.size(), name);
  std::vector<std::uint64_t> offsets;
  offsets.reserve(tensors.size() + 1);
  std::uint64_t end = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    check_form(tensors[i], name[i]);
    offsets.push_back((end + alignment - 1) & ~(alignment - 1));
    end = offsets.back() + tensors[i].bytes();
    if (end > most_bytes) name[i].refuse("brings the total to a size that overflows");
  }
  offsets.push_back(end);
  return offsets;
}

/// A Flattener moves nothing between GPUs, so it has nothing to probe, verify or record.
Options flatten_options(Options options) {
  options.transports = {Transport::staged};
  options.prove = false;
  options.verify_every = 0;
  options.journal.clear();
  return options;
}

/// Flatten, or without `packing` its inverse.
Collective flat_collective(const Engine& engine, const TensorList& tensors, const TensorView& flat,
                           std::uint64_t alignment, bool packing) {
  Collective collective{CollectiveKind::all_to_all, packing ? "dp::flatten" : "dp::unflatten"};
  const CallContext context(engine);
  ArgumentChecker checker(context, collective.call);
  const ArgumentName list_name = checker.name("tensors");
  const ArgumentName flat_name = checker.name("flat");
  if (checker.home_of(flat, flat_name) == host_rank)
    flat_name.refuse("is on the host, not on a GPU");
  const std::vector<std::uint64_t> offsets = checked_offsets(collective.call, tensors, alignment);
  if (flat.bytes() < offsets.back()) {
    flat_name.refuse("has " + std::to_string(flat.bytes()) + " bytes, and the tensors take " +
                     std::to_string(offsets.back()));
  }
  const Region buffer = flat.elements() == 0 ? Region() : region_of(flat, {});
  if (buffer.layout) flat_name.refuse("is not contiguous");
  checker.add(flat, flat_name, packing ? ArgumentChecker::Use::write : ArgumentChecker::Use::read);

  std::vector<Move>& moves = collective.local.emplace_back();
  moves.reserve(tensors.size());
  const auto use = packing ? ArgumentChecker::Use::read : ArgumentChecker::Use::write;
  checker.reserve(tensors.size() + 1, use);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorView& tensor = tensors[i];
    if (tensor.device() != flat.device()) {
      list_name[i].refuse("is on " + to_string(tensor.device()) + ", but flat is on " +
                          to_string(flat.device()));
    }
    checker.add(tensor, list_name[i], use);
    const std::uint64_t bytes = tensor.bytes();
    if (bytes == 0) continue;
    Move& move = moves.emplace_back();
    (packing ? move.from : move.to) = region_of(tensor, {});
    (packing ? move.to : move.from) = buffer.after(offsets[i]);
    move.bytes = bytes;
  }
  checker.finish(collective);
  return collective;
}

constexpr const char* flattener_call = "dp::Flattener";

void flatten_once(const std::shared_ptr<Engine>& handle, const TensorList& tensors,
                  const TensorView& flat, Stream stream, std::uint64_t alignment,
                  bool packing) try {
  Engine& engine = unless_moved(handle, flattener_call);
  Collective collective = flat_collective(engine, tensors, flat, alignment, packing);
  StreamDependency after(engine.driver(), engine.ranks(), {stream}, collective.call);
  engine.run(std::move(collective), std::move(after));
} catch (const std::bad_alloc&) {
  throw_host_out_of_memory(flattener_call);
}

Operation prepare_flat(const std::shared_ptr<Engine>& handle, const TensorList& tensors,
                       const TensorView& flat, std::uint64_t alignment, bool packing) try {
  const Engine& engine = unless_moved(handle, flattener_call);
  return {handle, flat_collective(engine, tensors, flat, alignment, packing), tensors, flat};
} catch (const std::bad_alloc&) {
  throw_host_out_of_memory(flattener_call);
}

/// The real machine's Flattener for the GPU that holds `flat`. Never destroyed, since CUDA may be
/// gone by then.
Flattener& shared_flattener(const char* call, const TensorView& flat) try {
  if (flat.device().is_host()) throw InvalidArgument(call, "flat", "is on the host, not on a GPU");
  Backend().driver()->process().throw_if_inherited(call);
  static std::mutex mutex;
  static auto* const flatteners = new std::map<Device, Flattener>;
  std::unique_lock lock(mutex);
  if (const auto found = flatteners->find(flat.device()); found != flatteners->end())
    return found->second;
  // Starting CUDA is slow, and a child that is forked meanwhile must not find the lock held.
  lock.unlock();
  Flattener flattener(flat.device());
  lock.lock();
  return flatteners->try_emplace(flat.device(), std::move(flattener)).first->second;
} catch (const std::bad_alloc&) {
  throw_host_out_of_memory(call);
}

}  // namespace
}  // namespace detail

std::vector<std::uint64_t> flat_offsets(const TensorList& tensors, std::uint64_t alignment) try {
  return detail::checked_offsets("dp::flat_offsets", tensors, alignment);
} catch (const std::bad_alloc&) {
  detail::throw_host_out_of_memory("dp::flat_offsets");
}

Flattener::Flattener(Device device, Options options) try
    : engine_(detail::Engine::start({device}, detail::flatten_options(std::move(options)), nullptr,
                                    detail::flattener_call)) {
} catch (const std::bad_alloc&) {
  detail::throw_host_out_of_memory(detail::flattener_call);
}

void Flattener::flatten(const TensorList& tensors, const TensorView& flat, Stream stream,
                        std::uint64_t alignment) {
  detail::flatten_once(engine_, tensors, flat, stream, alignment, true);
}
void Flattener::unflatten(const TensorView& flat, const TensorList& tensors, Stream stream,
                          std::uint64_t alignment) {
  detail::flatten_once(engine_, tensors, flat, stream, alignment, false);
}

Operation Flattener::prepare_flatten(const TensorList& tensors, const TensorView& flat,
                                     std::uint64_t alignment) {
  return detail::prepare_flat(engine_, tensors, flat, alignment, true);
}
Operation Flattener::prepare_unflatten(const TensorView& flat, const TensorList& tensors,
                                       std::uint64_t alignment) {
  return detail::prepare_flat(engine_, tensors, flat, alignment, false);
}

void flatten(const TensorList& tensors, const TensorView& flat, Stream stream,
             std::uint64_t alignment) {
  detail::shared_flattener("dp::flatten", flat).flatten(tensors, flat, stream, alignment);
}
void unflatten(const TensorView& flat, const TensorList& tensors, Stream stream,
               std::uint64_t alignment) {
  detail::shared_flattener("dp::unflatten", flat).unflatten(flat, tensors, stream, alignment);
}

}  // namespace dp
