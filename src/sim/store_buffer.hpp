#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "dp/sim/fault.hpp"
#include "heap.hpp"

namespace dp::detail::simulation {

struct World;

/// Eight bytes that a kernel has stored, and that nobody else can see yet.
struct PendingStore {
  std::uint64_t* to;
  std::uint64_t value;
  const Block* memory;
  std::uint64_t serial;  ///< The memory's, when the store was made.
  unsigned thread;
  std::uint64_t barriers;  ///< How many the thread had passed.
  bool in_vector;          ///< Otherwise it is a report to the host, which no fault strikes.

  /// Does nothing if the memory has been freed since.
  void land(World& world) const;
  /// Whether its word holds another value.
  bool is_missing() const;
};

/// The stores of one block that are under way. They land in any order, except that those to one
/// word keep theirs. Faults strike a link once for each batch that lands.
class StoreBuffer {
 public:
  /// Lists that blocks use again, since growing a new one costs more than landing its stores.
  struct Spares {
    std::vector<std::vector<PendingStore>> lists;
    std::map<int, std::vector<PendingStore>> by_peer;
  };

  StoreBuffer(World& world, int gpu, Spares& spares);
  StoreBuffer(const StoreBuffer&) = delete;
  StoreBuffer& operator=(const StoreBuffer&) = delete;
  ~StoreBuffer();

  bool empty() const { return stores_.empty(); }
  void add(const PendingStore& store) { stores_.push_back(store); }

  void land_all();
  void land_some();
  /// Lands what a fence orders: the thread's own stores, and all from before its latest barrier.
  void fence(unsigned thread, std::uint64_t barriers);

 private:
  template <class Chosen>
  void land(Chosen chosen);
  void cross_link(int peer, std::vector<PendingStore>& batch);
  /// Lands the batch, with the corruption of `fault` unless that is null.
  void deliver(const std::vector<PendingStore>& batch, const sim::Fault* fault);

  World& world_;
  int gpu_;
  Spares& spares_;
  std::vector<PendingStore> stores_;
};

}  // namespace dp::detail::simulation
