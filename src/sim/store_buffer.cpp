#include "store_buffer.hpp"

#include "world.hpp"

namespace dp::detail::simulation {

void PendingStore::land(World& world) const {
  if (!is_missing()) return;
  world.kernels.old_values().note(*this, world.scheduler.now());
  // Host threads read reports without the machine's lock. A release for every word of data would
  // also hide races from ThreadSanitizer, and take most of its time.
  in_vector ? __atomic_store_n(to, value, __ATOMIC_RELAXED)
            : __atomic_store_n(to, value, __ATOMIC_RELEASE);
}

bool PendingStore::is_missing() const {
  return memory->live && memory->serial == serial && __atomic_load_n(to, __ATOMIC_RELAXED) != value;
}

StoreBuffer::StoreBuffer(World& world, int gpu, Spares& spares)
    : world_(world), gpu_(gpu), spares_(spares) {
  if (spares.lists.empty()) return;
  stores_ = std::move(spares.lists.back());
  spares.lists.pop_back();
  stores_.clear();
}

StoreBuffer::~StoreBuffer() { spares_.lists.push_back(std::move(stores_)); }

template <class Chosen>
void StoreBuffer::land(Chosen chosen) {
  if (stores_.empty()) return;
  std::vector<PendingStore> to_spoil;
  const bool host_is_faulty = world_.faults.has(FaultKind::host_corrupt);
  std::size_t kept = 0;
  for (const PendingStore& store : stores_) {
    const Device owner = store.memory->device;
    if (!chosen(store)) {
      stores_[kept++] = store;
    } else if (host_is_faulty && owner.is_host() && store.in_vector) {
      to_spoil.push_back(store);
    } else if (owner.is_host() || owner == gpu_) {
      store.land(world_);
    } else {
      spares_.by_peer[owner.ordinal()].push_back(store);
    }
  }
  if (kept != stores_.size()) world_.kernels.note_stores();
  stores_.resize(kept);
  for (auto& [peer, batch] : spares_.by_peer) {
    if (!batch.empty()) cross_link(peer, batch);
    batch.clear();
  }
  if (to_spoil.empty()) return;
  deliver(to_spoil,
          world_.faults.trigger_on_gpus(FaultKind::host_corrupt, only(gpu_), 8 * to_spoil.size()));
}

void StoreBuffer::land_all() {
  land([](const PendingStore&) { return true; });
}

void StoreBuffer::land_some() {
  // Single words, vectors, or runs of 256 bytes.
  const std::uint64_t choice = world_.random.below(3);
  const std::uint64_t unit = choice == 2 ? 256 : 8 << choice;
  land([unit, salt = world_.random.next()](const PendingStore& store) {
    const auto offset = reinterpret_cast<std::byte*>(store.to) - store.memory->data;
    return hash64(salt + store.serial, offset / unit) >> 63 != 0;
  });
}

void StoreBuffer::fence(unsigned thread, std::uint64_t barriers) {
  land([=](const PendingStore& store) {
    return store.thread == thread || store.barriers < barriers;
  });
}

void StoreBuffer::cross_link(int peer, std::vector<PendingStore>& batch) {
  const std::uint64_t bytes = 8 * batch.size();
  world_.statistics.peer_bytes += bytes;
  world_.statistics.link_bytes[gpu_][peer] += bytes;
  if (world_.faults.trigger_on_link(FaultKind::peer_hang, gpu_, peer, bytes)) {
    return world_.kernels.stall(std::move(batch));
  }
  deliver(batch, world_.faults.trigger_on_link(FaultKind::peer_corrupt, gpu_, peer, bytes));
}

void StoreBuffer::deliver(const std::vector<PendingStore>& batch, const Fault* fault) {
  using sim::Corruption;
  if (fault == nullptr) {
    for (const PendingStore& store : batch) store.land(world_);
    return;
  }
  const Corruption how = fault->corruption;
  const PendingStore* const flipped = &batch[world_.random.below(batch.size())];
  // A word that holds its value already may have been read before the damage, which nothing sees.
  std::vector<const PendingStore*> awaited;
  for (const PendingStore& store : batch) {
    if (store.is_missing()) awaited.push_back(&store);
  }
  for (const PendingStore& store : batch) {
    PendingStore spoilt = store;
    if (how == Corruption::zeros) spoilt.value = 0;
    if (how == Corruption::junk) spoilt.value = world_.random.next();
    if (how == Corruption::one_bit && &store == flipped)
      spoilt.value ^= std::uint64_t{1} << world_.random.below(64);
    bool lost = how == Corruption::nothing_written;
    if (how == Corruption::wrong_page) {
      const std::uint64_t offset =
          (reinterpret_cast<std::byte*>(store.to) - store.memory->data) ^ 4096;
      // In pinned memory another page could be the host's own.
      lost = offset >= store.memory->bytes || store.memory->device.is_host();
      if (!lost) spoilt.to = reinterpret_cast<std::uint64_t*>(store.memory->data + offset);
    }
    if (!lost) spoilt.land(world_);
  }
  for (const PendingStore* store : awaited)
    world_.statistics.damaged_stores += store->is_missing() ? 1 : 0;
}

}  // namespace dp::detail::simulation
