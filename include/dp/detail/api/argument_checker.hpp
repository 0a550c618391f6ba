#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "dp/detail/api/arguments.hpp"
#include "dp/detail/execution/engine.hpp"
#include "dp/detail/values/overlap_sweep.hpp"

namespace dp::detail {

/// What it takes to turn a call's arguments into a collective.
struct CallContext {
  explicit CallContext(const Engine& engine) : CallContext(engine, engine.ranks()) {}
  // From about 2 MiB a copy of its own costs less than packing and unpacking.
  CallContext(const Engine& engine, const DeviceList& devices)
      : driver(engine.driver()),
        ranks(devices),
        large(std::min(engine.options().bucket_bytes / 4, std::uint64_t{2} << 20)) {
    driver.process().throw_if_inherited("dp");
    driver.process().throw_if_poisoned();
  }

  Driver& driver;
  const DeviceList& ranks;
  std::uint64_t large;  ///< From this size on a tensor is not worth packing.
  /// If set, it replaces the check of where a tensor lies, and says whether links can reach it.
  std::function<bool(const TensorView&, const ArgumentName&)> check_memory = nullptr;
  const Naming* naming = nullptr;
};

/// Checks one call's tensors against the machine and against each other. It remembers nothing
/// between calls, so a reused address cannot mislead it. The context and the views must outlive it.
class ArgumentChecker {
 public:
  enum class Use : std::uint8_t {
    read,
    write,
    alias,  ///< The same elements as a tensor that is checked in its own right.
  };

  ArgumentChecker(const CallContext& context, const char* call)
      : context_(context), call_(context.naming != nullptr ? context.naming->call : call) {}

  ArgumentName name(const char* argument) const {
    return {call_, argument, -1, -1, context_.naming};
  }
  int ranks() const { return static_cast<int>(context_.ranks.size()); }
  std::uint64_t large() const { return context_.large; }

  /// The first rank on a device, or host_rank.
  int rank_of(Device device, const ArgumentName& name) const {
    if (device.is_host()) return host_rank;
    const auto found = std::find(context_.ranks.begin(), context_.ranks.end(), device);
    if (found == context_.ranks.end()) {
      name.refuse("is on " + to_string(device) + ", which is not in the device list");
    }
    return static_cast<int>(found - context_.ranks.begin());
  }

  /// The first rank on the one device that holds all the tensors, whose forms are checked too.
  int home_of(const Tensors& tensors, const ArgumentName& name) const {
    check_length(tensors.size(), name);
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      check_form(tensors[i], name.of(tensors, i));
      if (tensors[i].device() == tensors[0].device()) continue;
      name.of(tensors, i)
          .refuse("is on " + to_string(tensors[i].device()) + ", but " + name[0].text() +
                  " is on " + to_string(tensors[0].device()));
    }
    return tensors.size() == 0 ? 0 : rank_of(tensors[0].device(), name.of(tensors, 0));
  }

  void check_count(std::size_t count, const ArgumentName& name) const {
    if (count == context_.ranks.size()) return;
    name.refuse("has " + std::to_string(count) + " entries for " + std::to_string(ranks()) +
                " ranks");
  }

  /// Each rank has `rows` well-formed tensors on its own device.
  void check_per_rank(const Tensors& all, std::size_t rows, const ArgumentName& name) const {
    check_count(all.size(), name);
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      const Tensors tensors = all.of(rank);
      check_rows(tensors, rows, name[rank]);
      for (std::size_t i = 0; i < rows; ++i) {
        check_on_rank(tensors[i], rank, name[rank].of(tensors, i));
      }
    }
  }

  void check_on_rank(const TensorView& view, std::size_t rank, const ArgumentName& name) const {
    check_form(view, name);
    if (view.device() == context_.ranks[rank]) return;
    name.refuse("is on " + to_string(view.device()) + ", but rank " + std::to_string(rank) +
                " is " + to_string(context_.ranks[rank]));
  }

  static void check_rows(const Tensors& tensors, std::size_t rows, const ArgumentName& name) {
    check_length(tensors.size(), name);
    if (tensors.size() == rows) return;
    name.refuse("has " + std::to_string(tensors.size()) + " tensors, where " +
                std::to_string(rows) + " are expected");
  }

  /// Makes room for that many calls of add().
  void reserve(std::size_t count, Use use) {
    (use == Use::write ? accesses_ : reads_).reserve(count);
  }

  /// Checks that a well-formed view lies where it says, and notes it for finish().
  CheckedTensor add(const TensorView& view, const ArgumentName& name, Use use) {
    const std::uint64_t bytes = view.bytes();
    if (bytes == 0) return {&view, false};
    if (view.data() == nullptr) name.refuse("has a null pointer");
    total_ += bytes;
    if (total_ > 16 * most_bytes) name.refuse("brings the call to a size that overflows");
    const Bounds bounds = bounds_of(view);
    const auto origin = reinterpret_cast<std::uintptr_t>(view.data());
    if (bounds.begin > origin || bounds.end <= origin) name.refuse("has offsets that overflow");
    const bool reachable = check_memory(view, bounds, name);
    if (use == Use::write) {
      if (view.read_only()) name.refuse("is a view of const data, and would be written");
      if (!is_row_major(view) && region_of(view, memory_order(view)).layout &&
          !ByteSet(view).nested()) {
        name.refuse("has strides " + to_string(view.strides()) + " under which elements overlap");
      }
    }
    if (use != Use::alias)
      (use == Use::write ? accesses_ : reads_).push_back({bounds, &view, name, use == Use::write});
    return {&view, reachable, found_.begin};
  }

  /// Refuses a target that overlaps anything, then notes the targets in the collective.
  void finish(Collective& collective) {
    const auto by_begin = [](const Access& a, const Access& b) {
      return a.bounds.begin < b.bounds.begin;
    };
    std::sort(accesses_.begin(), accesses_.end(), by_begin);
    const auto writes = static_cast<std::ptrdiff_t>(accesses_.size());
    std::vector<std::uintptr_t> reach{0};  // The highest end before each write.
    reach.reserve(accesses_.size() + 1);
    collective.written.reserve(accesses_.size());
    for (const Access& write : accesses_) {
      reach.push_back(std::max(reach.back(), write.bounds.end));
      collective.written.push_back({write.view->device(),
                                    resolve(write.bounds.begin, false, nullptr),
                                    write.bounds.end - write.bounds.begin});
    }
    // As a rule no read comes near a write, and sorting them all would be a tenth of the call.
    for (const Access& read : reads_) {
      const auto later = std::partition_point(
          accesses_.begin(), accesses_.begin() + writes,
          [&](const Access& write) { return write.bounds.begin < read.bounds.end; });
      if (reach[later - accesses_.begin()] > read.bounds.begin) accesses_.push_back(read);
    }
    std::sort(accesses_.begin() + writes, accesses_.end(), by_begin);
    std::inplace_merge(accesses_.begin(), accesses_.begin() + writes, accesses_.end(), by_begin);
    check_apart();
  }

 private:
  struct Access {
    Bounds bounds;
    const TensorView* view;
    ArgumentName name;
    bool writes;
  };

  /// Whether links, or for host memory the copy engines, can reach the view.
  bool check_memory(const TensorView& view, const Bounds& bounds, const ArgumentName& name) {
    if (context_.check_memory) return context_.check_memory(view, name);
    // Neighbours in a list often share an allocation, but a reserved range can span GPUs.
    if (bounds.begin < found_.begin || bounds.end > found_.end ||
        found_.kind == MemoryKind::device_only) {
      check(context_.driver, context_.driver.locate(resolve(bounds.begin, false, nullptr), found_),
            call_, view.device());
    }
    const bool on_gpu = found_.kind == MemoryKind::device || found_.kind == MemoryKind::device_only;
    const Device actual = on_gpu ? found_.device : Device::host();
    if (found_.kind != MemoryKind::managed && actual != view.device()) {
      name.refuse("is said to be on " + to_string(view.device()) + ", but its pointer " +
                  (found_.kind == MemoryKind::pageable
                       ? "is in no GPU allocation"
                       : "is in the memory of " + to_string(actual)));
    }
    const bool inside = found_.end == 0 || bounds.end <= found_.end;
    // Only part of a host buffer may have been registered, so there the end proves nothing.
    if (found_.kind == MemoryKind::pinned) return inside;
    if (!inside) {
      name.refuse("runs " + std::to_string(bounds.end - found_.end) +
                  " bytes past the end of its allocation");
    }
    return found_.kind == MemoryKind::device;
  }

  /// The accesses are sorted by now.
  void check_apart() const {
    OverlapSweep writes(call_, "the tensors", accesses_.size());
    OverlapSweep reads(call_, "the tensors", accesses_.size());
    const auto refuse = [](const Access& write, const Access& other) {
      write.name.refuse("overlaps " + other.name.text() +
                        "; only an operation's exact in-place form may share memory");
    };
    std::uintptr_t reach = 0;  // The highest end so far.
    for (std::size_t i = 0; i < accesses_.size(); ++i) {
      const Access& access = accesses_[i];
      const bool meets_earlier = access.bounds.begin < reach;
      const bool meets_later =
          i + 1 < accesses_.size() && accesses_[i + 1].bounds.begin < access.bounds.end;
      reach = std::max(reach, access.bounds.end);
      if (!meets_earlier && !meets_later) continue;
      ByteSet set(*access.view);
      if (const auto write = writes.find(set)) refuse(accesses_[*write], access);
      if (const auto read = access.writes ? reads.find(set) : std::nullopt)
        refuse(access, accesses_[*read]);
      if (meets_later) (access.writes ? writes : reads).add(i, std::move(set));
    }
  }

  const CallContext& context_;
  const char* call_;
  Location found_;
  std::uint64_t total_ = 0;
  std::vector<Access> accesses_;  // The writes. finish() adds the reads that may meet one.
  std::vector<Access> reads_;
};

/// The slices of `whole` that row `row` of each rank's tensors stands for.
inline TensorList slices_for(const TensorView& whole, const ArgumentName& whole_name,
                             const Tensors& parts, std::size_t row, const ArgumentName& parts_name,
                             int dim) {
  const std::size_t d = whole.dimension(whole_name.call, dim);
  std::vector<std::int64_t> sizes;
  for (std::size_t rank = 0; rank < parts.size(); ++rank) {
    const TensorView& part = parts.of(rank)[row];
    check_alike(part, parts_name[rank].of(parts.of(rank), row), whole, whole_name, d);
    sizes.push_back(part.shape()[d]);
  }
  return slices_of(whole, d, sizes, parts_name);
}

}  // namespace dp::detail
