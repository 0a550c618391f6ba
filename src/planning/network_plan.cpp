#include "dp/detail/planning/network_plan.hpp"

#include <algorithm>
#include <utility>

namespace dp::detail {
namespace {

using protocol::NetworkStep;

/// The launches of a plan, as they are added.
class NetworkLaunches {
 public:
  NetworkLaunches(const LaunchLimits& limits, const NetworkLayout& layout, LaunchPlan first)
      : plan(std::move(first)), limits_(limits), layout_(layout) {}

  /// `vectors` is the most that it goes over at a stretch.
  protocol::NetworkArguments& add(NetworkStep step, const protocol::Launch& launch,
                                  std::uint64_t vectors) {
    plan.parts.push_back({launch});
    protocol::Arguments& call = plan.parts.back().launch.arguments;
    call.kernel = protocol::Kernel::network;
    call.blocks = static_cast<std::uint32_t>(std::clamp<std::uint64_t>(
        divide_up(vectors, protocol::checked_range(vectors)), 1, limits_.layout.channels));
    call.checks_nccl = limits_.checks_nccl ? 1 : 0;
    call.network.places = layout_.places;
    call.network.messages = layout_.messages;
    call.network.step = step;
    return call.network;
  }

  /// One NCCL group, between the kernels that write and check its headers. Without a `call`, each
  /// message is a call of its own.
  void add_transfer(std::uint64_t call, std::uint64_t hash, const std::vector<Row>& messages,
                    bool waits_for_callers) {
    if (messages.empty()) return;
    add_headers(NetworkStep::write_headers, call, hash, messages).waits_for_callers =
        waits_for_callers ? 1 : 0;
    const std::size_t first_check = plan.parts.size();
    add_headers(NetworkStep::check_headers, call, hash, messages);
    std::vector<Row>& group = plan.parts[first_check].network_messages;
    for (std::size_t i = 0; i < messages.size(); ++i) {
      protocol::MessageHeader& header = layout_.messages[i].header;
      group.push_back({&header, &header, DType::uint8, sizeof header, 0, messages[i].peer,
                       messages[i].sending});
      if (messages[i].elements != 0) group.push_back(messages[i]);
    }
  }

  LaunchPlan plan;

 private:
  /// Returns the arguments of its last launch.
  protocol::NetworkArguments& add_headers(NetworkStep step, std::uint64_t call, std::uint64_t hash,
                                          const std::vector<Row>& messages) {
    for (std::uint32_t i = 0;;) {
      protocol::Launch launch{};
      launch.arguments.hash = hash;
      std::uint64_t longest = 0;
      for (std::uint32_t& count = launch.arguments.segment_count;
           i < messages.size() && count < protocol::most_segments; ++i, ++count) {
        protocol::Segment& segment = launch.segments.at(count) = segment_of_message(messages[i], i);
        if (call != 0) segment.stride_or_call = call;
        launch.arguments.call = segment.stride_or_call;
        longest = std::max(longest, protocol::vectors_in(segment.bytes));
      }
      protocol::NetworkArguments& added = add(step, launch, longest);
      if (i < messages.size()) continue;
      added.message_count = static_cast<std::uint16_t>(i);
      return added;
    }
  }

  const LaunchLimits& limits_;
  const NetworkLayout& layout_;
};

/// Plans a collective, one chunk after another. A chunk is what fits in the bucket.
class NetworkPlanner {
 public:
  NetworkPlanner(const LaunchLimits& limits, const NetworkLayout& layout, CollectiveKind kind,
                 Reduction reduction, int root)
      : limits_(limits),
        layout_(layout),
        machines_(layout.machines),
        launches_(limits, layout, {kind, {}}),
        kind_(kind),
        reduction_(reduction),
        root_(root),
        from_root_(is_from_root(kind)),
        to_root_(is_to_root(kind)),
        places_(layout.part_places()) {
    for (int machine = 0; machine < machines_.count(); ++machine) {
      while (scale_ < machines_.size_of(machine)) scale_ *= 2;
    }
  }

  LaunchPlan plan(std::vector<Row> rows) && {
    const std::uint64_t parts = protocol::has_shares(kind_) ? 1 : machines_.ranks();
    const LaunchPlan chunks = CollectivePlanner(limits_, kind_, reduction_, root_)
                                  .cut(std::move(rows), parts * layout_.part_vectors);
    chunk_ = &chunks.parts.front().launch;
    meet();
    for (const LaunchPlan::Part& chunk : chunks.parts) {
      chunk_ = &chunk.launch;
      part_ = divide_up(chunk_->arguments.vectors, parts);
      if (part_ == 0) continue;
      protocol::has_output_shares(kind_) ? copy_own_part(NetworkStep::pack) : move_to_owners();
      protocol::has_input_shares(kind_) ? copy_own_part(NetworkStep::unpack) : move_to_receivers();
    }
    launches_.plan.parts.back().launch.arguments.ends_call = 1;
    return std::move(launches_.plan);
  }

 private:
  bool is_on_root_machine(int machine) const { return machine == machines_.machine_of(root_); }
  protocol::Vector* part_at(std::uint64_t place) const { return layout_.bucket + place * part_; }
  protocol::Vector* own_part() const { return part_at(places_[layout_.rank]); }
  /// Where this rank's part arrives from another machine's holder.
  protocol::Vector* part_from(int machine) const {
    const bool apart = is_reduction(kind_) && machine != layout_.machine;
    return apart ? part_at(layout_.held_parts() + machine) : own_part();
  }

  /// Every rank hears from one that has met all of its own machine. So all have made the same call
  /// before any writes an output, and later transfers need not wait for a caller.
  void meet() {
    add_local(CollectiveKind::barrier, {});
    transfer(
        0, true, [](int) { return true; }, [](int) { return nullptr; });
  }

  void move_to_owners() {
    if (!from_root_ || layout_.rank == root_) copy_all_parts(NetworkStep::pack);
    if (!from_root_ || is_on_root_machine(layout_.machine))
      add_local(from_root_ ? CollectiveKind::scatter : CollectiveKind::reduce_scatter);
    transfer(
        1, true, [&](int machine) { return !from_root_ || is_on_root_machine(machine); },
        [&](int machine) { return part_from(machine); });
    if (is_reduction(kind_)) reduce();
  }

  void move_to_receivers() {
    // The machine of a broadcast's root holds every part already.
    const auto needs_parts = [&](int machine) {
      return !has_root(kind_) || is_on_root_machine(machine) == to_root_;
    };
    transfer(2, false, needs_parts, [&](int) { return own_part(); });
    if (to_root_ && !is_on_root_machine(layout_.machine)) return;
    add_local(to_root_ ? CollectiveKind::gather : CollectiveKind::all_gather);
    const auto segments = gsl::span(chunk_->segments).first(chunk_->arguments.segment_count);
    const bool only_reads =
        kind_ == CollectiveKind::broadcast &&
        std::all_of(segments.begin(), segments.end(),
                    [](const protocol::Segment& each) { return each.input == each.output; });
    if (!only_reads && (!to_root_ || layout_.rank == root_)) copy_all_parts(NetworkStep::unpack);
  }

  /// Between each owner and its holders on the other machines that take part. An owner's end lies
  /// at `own_end(machine)`.
  template <class TakesPart, class OwnEnd>
  void transfer(int move, bool to_owners, TakesPart takes_part, OwnEnd own_end) {
    std::vector<Row> messages;
    const auto add = [&](protocol::Vector* data, int peer, bool sending) {
      messages.push_back({sending ? data : nullptr, sending ? nullptr : data, DType::uint8,
                          part_ * sizeof(protocol::Vector), 0, peer, sending});
    };
    for (int machine = 0; machine < machines_.count(); ++machine) {
      if (machine != layout_.machine && takes_part(machine))
        add(own_end(machine), layout_.holder(machine, layout_.rank), !to_owners);
    }
    for (int owner = 0; owner < machines_.ranks() && takes_part(layout_.machine); ++owner) {
      if (layout_.is_remote(owner) && layout_.holder(layout_.machine, owner) == layout_.rank)
        add(part_at(places_[owner]), owner, to_owners);
    }
    const protocol::Arguments& call = chunk_->arguments;
    launches_.add_transfer(call.call, hash64(call.hash, move), messages, part_ == 0);
  }

  /// A collective of this machine's ranks, in place in their buckets. A share is one holder's
  /// parts.
  void add_local(CollectiveKind kind) {
    const std::uint64_t held = layout_.parts_per_holder();
    const DType dtype = chunk_->arguments.dtype;
    protocol::Vector* const share = part_at(machines_.index_of(layout_.rank) * held);
    protocol::Vector* const all =
        !has_root(kind) || layout_.rank == root_ ? layout_.bucket : nullptr;
    const bool splits = protocol::has_input_shares(kind);
    add_local(kind, {{splits ? all : share, splits ? share : all, dtype,
                      held * part_ * sizeof(protocol::Vector) / size_of(dtype)}});
  }
  void add_local(CollectiveKind kind, std::vector<Row> rows) {
    const int root = has_root(kind) ? machines_.index_of(root_) : 0;
    LaunchPlan local = CollectivePlanner(limits_, kind, reduction_, root).plan(std::move(rows));
    for (LaunchPlan::Part& part : local.parts) {
      protocol::Arguments& call = part.launch.arguments;
      call.call = chunk_->arguments.call;
      call.hash = hash64(call.hash, chunk_->arguments.hash);
      call.divisor = scale_;
      call.ends_call = 0;
      launches_.plan.parts.push_back(std::move(part));
    }
  }

  void copy_all_parts(NetworkStep step) {
    copy(step, 0,
         protocol::has_shares(kind_) ? machines_.ranks() * part_ : chunk_->arguments.vectors);
  }
  void copy_own_part(NetworkStep step) { copy(step, layout_.rank, part_); }
  void copy(NetworkStep step, int first_part, std::uint64_t vectors) {
    protocol::Launch launch = *chunk_;
    launch.arguments.vectors = vectors;
    protocol::NetworkArguments& added = launches_.add(step, launch, vectors);
    added.part_vectors = static_cast<std::uint32_t>(part_);
    added.first_part = first_part;
  }

  void reduce() {
    protocol::Launch launch{chunk_->arguments, {}};
    launch.arguments.vectors = part_;
    launch.arguments.segment_count = machines_.count();
    launch.arguments.divisor = static_cast<std::uint16_t>(machines_.ranks());
    for (int machine = 0; machine < machines_.count(); ++machine) {
      launch.segments.at(machine) = segment_of_message(
          {part_from(machine), own_part(), DType::uint8, part_ * sizeof(protocol::Vector)}, 0);
    }
    launches_.add(NetworkStep::reduce, launch, part_).multiplier = scale_;
  }

  const LaunchLimits& limits_;
  const NetworkLayout& layout_;
  const Machines& machines_;
  NetworkLaunches launches_;
  CollectiveKind kind_;
  Reduction reduction_;
  int root_;
  bool from_root_;
  bool to_root_;
  std::vector<std::uint32_t> places_;
  // For a mean each machine divides its sum by this power of two, so that it fits the dtype.
  std::uint8_t scale_ = 1;

  const protocol::Launch* chunk_ = nullptr;
  std::uint64_t part_ = 0;  // The vectors in each of its parts, which is 0 while the ranks meet.
};

}  // namespace

NetworkLayout::NetworkLayout(Machines all, int own_rank, std::uint64_t bucket_bytes)
    : machines(std::move(all)), rank(own_rank), machine(machines.machine_of(rank)), before_{0} {
  const std::uint64_t ranks = machines.ranks();
  // A kernel counts a chunk's vectors in 32 bits.
  part_vectors =
      std::clamp<std::uint64_t>(bucket_bytes / sizeof(protocol::Vector), 16 * ranks, 1 << 30) /
      ranks;
  for (int each = 0; each < machines.count(); ++each)
    before_.push_back(before_.back() + machines.size_of(each));
}

/// A machine deals the parts to its ranks in turn, starting with their own.
int NetworkLayout::position(int on_machine, int owner) const {
  const int in_machine_order = before_[machines.machine_of(owner)] + machines.index_of(owner);
  return (in_machine_order - before_[on_machine] + machines.ranks()) % machines.ranks();
}

int NetworkLayout::holder(int on_machine, int owner) const {
  return machines.ranks_on(on_machine)[position(on_machine, owner) % machines.size_of(on_machine)];
}

std::uint64_t NetworkLayout::parts_per_holder() const {
  return divide_up(machines.ranks(), machines.size_of(machine));
}

std::vector<std::uint32_t> NetworkLayout::part_places() const {
  const int holders = machines.size_of(machine);
  std::vector<std::uint32_t> all(machines.ranks());
  for (int owner = 0; owner < machines.ranks(); ++owner) {
    const int turn = position(machine, owner);
    all[owner] = static_cast<std::uint32_t>(turn % holders * parts_per_holder() + turn / holders);
  }
  return all;
}

LaunchPlan plan_collective(const LaunchLimits& limits, const NetworkLayout* layout,
                           CollectiveKind kind, Reduction reduction, int root,
                           std::vector<Row> rows) {
  return layout != nullptr
             ? NetworkPlanner(limits, *layout, kind, reduction, root).plan(std::move(rows))
             : CollectivePlanner(limits, kind, reduction, root).plan(std::move(rows));
}

LaunchPlan plan_exchange_across_machines(const LaunchLimits& limits, const NetworkLayout& layout,
                                         CollectiveKind kind, const std::vector<Row>& messages) {
  std::vector<Row> local;
  std::vector<Row> remote;
  for (const Row& message : messages) {
    if (layout.is_remote(message.peer)) {
      remote.push_back(message);
    } else {
      local.emplace_back(message).peer = layout.machines.index_of(message.peer);
    }
  }
  NetworkLaunches launches(
      limits, layout, local.empty() ? LaunchPlan{kind, {}} : plan_exchange(limits, kind, local));
  launches.add_transfer(0, 0, remote, true);
  if (local.empty()) launches.plan.parts.back().launch.arguments.network.counts_exchange = 1;
  return std::move(launches.plan);
}

}  // namespace dp::detail
