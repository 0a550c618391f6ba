#include "dp/detail/execution/protocol_memory.hpp"

#include <atomic>
#include <cstring>
#include <string>

namespace dp::detail {
namespace {

template <class T>
T* placed_at(std::byte* memory, std::uint64_t offset) {
  return reinterpret_cast<T*>(memory + offset);
}

}  // namespace

protocol::Deadlines deadlines_for(const Options& options) {
  const auto count = [](Duration duration) { return static_cast<std::uint64_t>(duration.count()); };
  // A rank may wait out each of its links in turn, and must not seem silent meanwhile.
  const Duration link = std::min<Duration>(std::chrono::milliseconds(100),
                                           options.transfer_timeout / (2 * protocol::most_ranks));
  return {count(link), count(options.transfer_timeout), count(options.caller_timeout),
          count(nccl_transfer_limit(options) + 2 * options.nccl_timeout + options.transfer_timeout),
          count(options.error_grace)};
}

ProtocolMemory::ProtocolMemory(Driver& driver, const DeviceList& devices, ProcessGroup* processes,
                               const LaunchLimits& limits, const protocol::Deadlines& deadlines)
    : driver_(driver),
      processes_(processes),
      own_(devices.size()),
      uncounted_(limits.layout.ranks) {
  using protocol::Vector;
  const protocol::Layout& layout = limits.layout;
  const std::uint64_t box_bytes = layout.box_vectors() * sizeof(Vector);
  const std::uint64_t states = layout.states();

  // These start the rank's own memory, and their first values start its pinned memory.
  const auto reserve = [this](std::uint64_t bytes) {
    return std::exchange(pinned_bytes_, round_up(pinned_bytes_ + bytes, 256));
  };
  const std::uint64_t boxes_at = reserve(layout.ranks * sizeof(protocol::Boxes));
  const std::uint64_t states_at = reserve(states * sizeof(protocol::ChannelState));
  const std::uint64_t busy_at = reserve(states * sizeof(std::uint32_t));
  const std::uint64_t progress_at = reserve(sizeof(std::uint64_t));
  const std::uint64_t unmatched_at = reserve(sizeof(std::uint64_t));
  table_bytes_ = pinned_bytes_;
  const std::uint64_t control_at = reserve(states * sizeof(protocol::Control));
  const std::uint64_t status_at = reserve(sizeof(protocol::RankStatus));
  const std::uint64_t statuses_at = reserve(states * sizeof(protocol::ChannelStatus));
  const std::uint64_t projections_at = reserve(
      (limits.bucket_vectors / protocol::projected_vectors + layout.ranks) * sizeof(Vector));
  const std::uint64_t outbox_at = reserve(box_bytes);

  for (std::size_t i = 0; i < devices.size(); ++i) {
    own_ranks_.push_back(processes != nullptr ? processes->rank() : static_cast<int>(i));
    Rank& own = own_[i];
    own.device = devices[i];
    // The inbox has an allocation to itself, since peers may write it and nothing else.
    own.inbox = allocate(
        own.device, processes != nullptr ? round_up(box_bytes, Sharing::export_unit) : box_bytes);
    own.local = allocate(
        own.device, table_bytes_ + std::uint64_t{layout.channels} * layout.piece * sizeof(Vector));
    if (processes != nullptr) continue;
    driver_.on_numa_node(driver_.numa_node(own.device), [&] {
      own.pinned = allocate(Device::host(), pinned_bytes_);
      std::memset(own.pinned.data(), 0, pinned_bytes_);
    });
  }
  std::byte* const shared = processes != nullptr ? share_pinned_memory() : nullptr;
  const auto pinned_of = [&](std::size_t rank) {
    return shared != nullptr ? shared + rank * pinned_bytes_ : own_[rank].pinned.data();
  };
  for (std::size_t rank = 0; rank < layout.ranks; ++rank) {
    std::byte* const pinned = pinned_of(rank);
    boxes_.push_back(
        {nullptr, placed_at<Vector>(pinned, outbox_at), placed_at<Vector>(pinned, projections_at)});
    statuses_.emplace_back(placed_at<protocol::ChannelStatus>(pinned, statuses_at), states);
  }
  for (std::size_t i = 0; i < own_.size(); ++i) {
    const auto rank = static_cast<std::size_t>(own_ranks_[i]);
    Rank& own = own_[i];
    std::byte* const pinned = own.first_tables = pinned_of(rank);
    std::byte* const local = own.local.data();
    boxes_[rank].inbox = placed_at<Vector>(own.inbox.data(), 0);
    own.controls = {placed_at<protocol::Control>(pinned, control_at), states};
    own.context = {layout,
                   deadlines,
                   rank,
                   placed_at<protocol::Boxes>(local, boxes_at),
                   placed_at<protocol::ChannelState>(local, states_at),
                   placed_at<std::uint32_t>(local, busy_at),
                   placed_at<std::uint64_t>(local, progress_at),
                   placed_at<Vector>(local, table_bytes_),
                   nullptr,
                   placed_at<std::uint64_t>(local, unmatched_at),
                   own.controls.data(),
                   placed_at<protocol::RankStatus>(pinned, status_at),
                   placed_at<protocol::ChannelStatus>(pinned, statuses_at)};
  }
}

ProtocolMemory::~ProtocolMemory() {
  imports_.clear();
  // CUDA forbids a free while another process has the memory mapped.
  if (exported_ && !processes_->leave(std::chrono::seconds(1))) own_[0].inbox.leak();
}

Memory ProtocolMemory::allocate(Device device, std::uint64_t bytes, const char* setting) const {
  Memory memory = Memory::try_allocate(driver_, device, bytes, communicator_call);
  if (memory) return memory;
  throw OutOfMemory(std::string(communicator_call) + ": " + to_string(device) +
                        " has no room for " + std::to_string(bytes) + " bytes of " +
                        (device.is_host() ? "pinned" : "working") +
                        " memory. Free some there, or lower " + setting + ".",
                    {device}, cuda_code::out_of_memory);
}

std::byte* ProtocolMemory::share_pinned_memory() {
  pinned_bytes_ = round_up(pinned_bytes_, std::uint64_t{64} << 10);
  const std::uint64_t bytes = processes_->size() * pinned_bytes_;
  const std::shared_ptr<std::byte> memory = processes_->map(bytes);
  const Device device = own_[0].device;
  // Pages are placed when they are first touched, which pinning would do for all ranks' at once.
  driver_.on_numa_node(driver_.numa_node(device), [&] {
    std::memset(memory.get() + processes_->rank() * pinned_bytes_, 0, pinned_bytes_);
  });
  processes_->barrier();
  const Status status = while_locked(driver_, Device::host(), [&] {
    return sharing_of(driver_).register_host(device, memory, bytes, registration_);
  });
  if (status.ok()) return memory.get();
  if (status.fatal()) fail(driver_, status, communicator_call, device);
  throw OutOfMemory(std::string(communicator_call) + ": " + std::to_string(bytes) +
                        " bytes of shared memory could not be pinned: " + explain(driver_, status) +
                        ". Raise the limit on locked memory, or lower DP_STAGING_BYTES.",
                    {Device::host()}, status.code);
}

bool ProtocolMemory::add_buckets(std::uint64_t vectors) {
  std::vector<Memory> buckets;
  for (const Rank& own : own_) {
    buckets.push_back(Memory::try_allocate(driver_, own.device, vectors * sizeof(protocol::Vector),
                                           communicator_call));
    if (!buckets.back()) return false;
  }
  for (std::size_t i = 0; i < own_.size(); ++i) {
    own_[i].bucket = std::move(buckets[i]);
    own_[i].context.bucket = placed_at<protocol::Vector>(own_[i].bucket.data(), 0);
  }
  return true;
}

Status ProtocolMemory::add_network(NetworkLayout& layout, Stream stream) {
  Rank& own = own_[0];
  const std::vector<std::uint32_t> places = layout.part_places();
  const std::uint64_t place_bytes = places.size() * sizeof places[0];
  const std::uint64_t bucket_bytes = layout.bucket_vectors() * sizeof(protocol::Vector);
  const std::uint64_t message_bytes = layout.most_messages() * sizeof(protocol::NetworkMessage);
  // The places follow the bucket, and their first values follow the messages.
  own.bucket = allocate(own.device, bucket_bytes + place_bytes, "DP_BUCKET_BYTES");
  network_messages_ = allocate(Device::host(), message_bytes + place_bytes);
  layout.bucket = own.context.bucket = placed_at<protocol::Vector>(own.bucket.data(), 0);
  layout.places = placed_at<std::uint32_t>(own.bucket.data(), bucket_bytes);
  layout.messages = placed_at<protocol::NetworkMessage>(network_messages_.data(), 0);
  std::byte* const first_places = network_messages_.data() + message_bytes;
  std::memcpy(first_places, places.data(), place_bytes);
  return driver_.copy({own.device, stream}, own.device, own.bucket.data() + bucket_bytes,
                      Device::host(), first_places, place_bytes);
}

Status ProtocolMemory::export_inbox(IpcHandle& handle) {
  const Status status =
      sharing_of(driver_).export_memory(own_[0].device, own_[0].inbox.data(), handle);
  exported_ = status.ok();
  return status;
}

Status ProtocolMemory::import_inbox(int rank, const IpcHandle& handle) {
  std::shared_ptr<void>& mapping = imports_.emplace_back();
  const Status status = sharing_of(driver_).import_memory(own_[0].device, handle, mapping);
  boxes_[rank].inbox = static_cast<protocol::Vector*>(mapping.get());
  return status;
}

Status ProtocolMemory::initialise(int rank, Stream stream) const {
  const Rank& mine = own(rank);
  const protocol::Context& context = mine.context;
  std::memcpy(first_value_of(mine, context.boxes), boxes_.data(), boxes_.size() * sizeof boxes_[0]);
  protocol::ChannelState first{};
  // The counters wrap within the first few calls, so that every test crosses that point.
  first.headers = first.steps = std::uint64_t{0} - 4;
  first.links = links(rank);
  std::fill_n(placed_at<protocol::ChannelState>(first_value_of(mine, context.states), 0),
              context.layout.states(), first);
  const auto upload = [&](const Memory& to, const void* from, std::uint64_t bytes) {
    return driver_.copy({mine.device, stream}, mine.device, to.data(), Device::host(), from, bytes);
  };
  // Memory that an earlier Communicator had would hold packets that prove themselves.
  const Status cleared = upload(mine.inbox, boxes_[rank].outbox,
                                context.layout.box_vectors() * sizeof(protocol::Vector));
  return cleared.ok() ? upload(mine.local, mine.first_tables, table_bytes_) : cleared;
}

Status ProtocolMemory::forget_nccl_failure(int rank, Stream stream) const {
  const Rank& mine = own(rank);
  std::uint64_t* const unmatched = mine.context.nccl_unmatched;
  tell(rank, &protocol::Control::nccl_failed, 0);
  store_word(mine.context.status->nccl_unmatched, 0);
  return driver_.copy({mine.device, stream}, mine.device, unmatched, Device::host(),
                      first_value_of(mine, unmatched), sizeof *unmatched);
}

void ProtocolMemory::abandon(std::unique_ptr<ProtocolMemory> memory) noexcept {
  static std::atomic<ProtocolMemory*> latest{nullptr};
  ProtocolMemory* const kept = memory.release();
  kept->abandoned_before_ = latest.exchange(kept);
}

protocol::RankSet ProtocolMemory::bad_links(int rank) const {
  std::uint64_t bad = 0;
  for (const protocol::ChannelStatus& status : statuses(rank)) bad |= load_word(status.bad_links);
  return static_cast<protocol::RankSet>(bad) & links(rank);
}

protocol::Totals ProtocolMemory::totals(int rank) const {
  protocol::Totals sum{};
  for (const protocol::ChannelStatus& status : statuses(rank)) {
    sum.exchanges += load_word(status.totals.exchanges);
    sum.nccl_bytes += load_word(status.totals.nccl_bytes);
    sum.link_bytes += load_word(status.totals.link_bytes);
    sum.host_bytes += load_word(status.totals.host_bytes);
  }
  return sum;
}

void ProtocolMemory::add_bytes(int rank, Bytes& bytes) const {
  const protocol::Totals all = totals(rank);
  const protocol::Totals& before = uncounted_[rank];
  bytes[static_cast<std::size_t>(Transport::nccl)] += all.nccl_bytes - before.nccl_bytes;
  bytes[static_cast<std::size_t>(Transport::p2p)] += all.link_bytes - before.link_bytes;
  bytes[static_cast<std::size_t>(Transport::staged)] += all.host_bytes - before.host_bytes;
}

std::uint64_t ProtocolMemory::operations(int rank) const {
  return load_word(context(rank).status->collectives) + totals(rank).exchanges -
         uncounted_[rank].exchanges;
}

void ProtocolMemory::restart_totals() {
  for (int rank = 0; rank < ranks(); ++rank) uncounted_[rank] = totals(rank);
}

}  // namespace dp::detail
