#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "dp/sim/machine.hpp"
#include "random.hpp"

namespace dp::detail::simulation {

using sim::Memory;

class ProcessFile;

struct Block {
  std::byte* data = nullptr;
  std::uint64_t bytes = 0;
  int size_class = 0;  ///< The storage is 2 to this power. It is 0 for adopted memory.
  Memory kind = Memory::device;
  Device device = Device::host();  ///< The owner, for memory that lives on one GPU.
  bool callers = false;            ///< It belongs to the caller, and not to dp.
  bool live = false;
  bool free_pending = false;  ///< Its free is waiting behind queued work.
  std::uint64_t serial = 0;   ///< Distinguishes it from earlier allocations at this address.
  std::shared_ptr<ProcessFile> file = nullptr;  ///< Its storage, while it is exported.
  int socket = 0;  ///< Where host memory lies. The process runs on the first socket.

  /// Whether the allocation covers these bytes. The address must be within its storage.
  bool holds(const void* address, std::uint64_t length) const {
    const auto offset = static_cast<std::uint64_t>(static_cast<const std::byte*>(address) - data);
    return offset <= bytes && length <= bytes - offset;
  }
};

/// All simulated memory. Storage stays until the machine goes, so that a freed address is still
/// recognised, and the next allocation of a like size takes it.
class Heap {
 public:
  Heap(const sim::Description& description, sim::Statistics& statistics);
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  ~Heap();

  /// Null if there is no room. `bytes` is not 0.
  Block* allocate(Device device, std::uint64_t bytes, Memory kind, bool callers);
  void free(Block& block);
  /// Makes a block of memory that it does not own: a GPU's, or pinned.
  Block& adopt(std::byte* data, std::uint64_t bytes, Device device);
  void disown(Block& block);
  /// The block, live or not, whose storage has this address.
  Block* find(const void* address);

 private:
  static constexpr int largest_class = 42;

  Block* fresh_block(int size_class);

  const sim::Description& description_;
  sim::Statistics& statistics_;
  Random junk_;
  std::map<std::uintptr_t, Block> blocks_;
  std::vector<std::map<std::uintptr_t, Block>::node_type> disowned_;  // Late stores point at them.
  std::array<std::vector<Block*>, largest_class + 1> freed_;
  std::vector<std::uint64_t> used_;  // By GPU, the caller's memory included.
  std::uint64_t serial_ = 0;
};

}  // namespace dp::detail::simulation
