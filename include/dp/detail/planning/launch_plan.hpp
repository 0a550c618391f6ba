#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "dp/detail/planning/launch_choices.hpp"
#include "dp/detail/protocol/copy_steps.hpp"
#include "dp/detail/protocol/packet_route.hpp"
#include "dp/detail/values/geometry.hpp"
#include "dp/detail/values/nccl_call.hpp"
#include "dp/options.hpp"

// Turns one rank's call on a Communicator into kernel launches. Ranks plan on their own, so a plan
// may depend only on what they must agree on: never on addresses, or on what works at the moment.

namespace dp::detail {

/// What is fixed when a Communicator is made.
struct LaunchLimits {
  protocol::Layout layout{};
  std::uint64_t packet_vectors = 0;  ///< The largest input that travels as packets.
  std::uint64_t bucket_vectors = 0;  ///< The most that NCCL carries at once; 0 without NCCL.
  bool nccl_reduces = false;
  bool checks_nccl = false;
  bool through_host =
      false;  ///< Some ranks had no link from the start, so pieces are cut for that.
  LaunchChoices choices = {};
  unsigned copy_piece = 0;  ///< The longest piece that copy engines move; 0 without them.
  /// If `overlapped`, copy engines carry any launch of more vectors than this, unless it is 0.
  std::uint64_t overlapped_copied_above = 0;
  /// The calls should leave the GPU to other work, even if that makes them slower.
  bool overlapped = false;
  std::uint64_t most_copy_steps = UINT64_MAX;  ///< In one call.

  /// What the ranks on one GPU take of it together, at most.
  static constexpr unsigned most_blocks = 64;

  static std::uint64_t bucket_of(const Options& options) {
    return std::max<std::uint64_t>(options.bucket_bytes, 4096) / sizeof(protocol::Vector);
  }
  /// What overlapped_copied_above is, wherever it is not 0.
  static std::uint64_t overlap_threshold(const Options& options) { return bucket_of(options) / 4; }

  /// The ranks on one GPU run at once, and so must share its `blocks`.
  static LaunchLimits of(const Options& options, const DeviceList& devices,
                         unsigned blocks = most_blocks) {
    const auto ranks = static_cast<unsigned>(devices.size());
    unsigned sharing = 1;
    for (const Device gpu : devices) {
      sharing =
          std::max(sharing, static_cast<unsigned>(std::count(devices.begin(), devices.end(), gpu)));
    }
    // With two ranks a step moves least, so more of its time goes to signals.
    protocol::Layout layout{ranks, std::clamp(blocks / sharing, 2U, ranks == 2 ? 24U : 16U),
                            std::clamp(16 / (ranks * sharing), 1U, 4U), 0};
    // The outboxes share staging_bytes. Fewer channels are better than tiny pieces.
    const auto room = [&] {
      const std::uint64_t areas =
          std::uint64_t{layout.channels + 2 * layout.message_channels} * ranks * ranks;
      const std::uint64_t vectors = options.staging_bytes / sizeof(protocol::Vector) / areas;
      return (std::max<std::uint64_t>(vectors, 64) - protocol::Layout::signal_vectors) /
             protocol::slots;
    };
    while (room() < 256 && (layout.channels > 2 || layout.message_channels > 1)) {
      layout.channels = std::max(layout.channels / 2, 2U);
      layout.message_channels = std::max(layout.message_channels / 2, 1U);
    }
    layout.piece = static_cast<std::uint32_t>(std::min<std::uint64_t>(room() / 16 * 16, 16384));
    const std::uint64_t bucket = bucket_of(options);
    return {layout, std::min<std::uint64_t>(bucket / 8, 1024), bucket, !options.repeatable,
            options.verify_every != 0};
  }
};

/// One tensor of a call, on both its sides. Where there are shares, it is one rank's share.
struct Row {
  const void* input = nullptr;
  void* output = nullptr;
  DType dtype = DType::uint8;
  std::uint64_t elements = 0;
  std::uint64_t order = 0;  ///< A hash of the order of its dimensions in memory.
  int peer = 0;             ///< Of a message.
  bool sending = false;

  std::uint64_t bytes() const { return elements * size_of(dtype); }
};

struct LaunchPlan {
  struct Part {
    protocol::Launch launch;  ///< It lacks its Context.
    /// If NCCL is working, a pack and a guard kernel run around this call instead.
    std::optional<NcclCall> nccl = std::nullopt;
    /// NCCL's group of messages between machines, which goes ahead of the launch.
    std::vector<Row> network_messages = {};
    std::uint8_t bypass = 0;  ///< Which of the Communicator's sets of links its pieces go round.
  };

  CollectiveKind kind = CollectiveKind::barrier;
  std::vector<Part> parts;
  /// Whether a failure holds the stream. It need not where none of the caller's work is behind it.
  bool holds = true;
};

/// Lays the rows end to end, and cuts them into launches.
class CollectivePlanner {
 public:
  CollectivePlanner(const LaunchLimits& limits, CollectiveKind kind, Reduction reduction, int root)
      : limits_(limits),
        choice_(limits.choices.of(kind, root)),
        root_(static_cast<std::uint16_t>(root)),
        plan_{kind, {}} {
    common_.kind = kind;
    common_.reduction = reduction;
    common_.root = static_cast<std::uint8_t>(root);
    common_.checks_nccl = limits.checks_nccl ? 1 : 0;
    common_.through_host = limits.through_host ? 1 : 0;
  }

  LaunchPlan plan(std::vector<Row> rows) && {
    LaunchPlan plan = cut(std::move(rows), std::nullopt);
    for (LaunchPlan::Part& part : plan.parts) choose_route(part);
    plan.parts.back().launch.arguments.ends_call = 1;
    return plan;
  }

  /// The launches of up to `most` vectors each, with no route yet. Call it once.
  LaunchPlan cut(std::vector<Row> rows, std::optional<std::uint64_t> most) {
    protocol::Signature signature{plan_.kind, rows.empty() ? DType::uint8 : rows[0].dtype,
                                  common_.reduction, root_, 0};
    for (const Row& row : rows) {
      signature.elements += row.elements;
      common_.hash =
          hash64(common_.hash ^ row.order, row.elements << 8 | static_cast<unsigned>(row.dtype));
    }
    common_.call = signature.encoded();
    if (is_reduction(plan_.kind)) {
      std::stable_sort(rows.begin(), rows.end(),
                       [](const Row& a, const Row& b) { return a.dtype < b.dtype; });
    }
    for (const Row& row : rows) add(row, most);
    // Ranks meet even if they have nothing to send.
    if (plan_.parts.empty()) begin_part(DType::uint8);
    return {plan_.kind, std::move(plan_.parts)};
  }

 private:
  unsigned shares() const { return protocol::has_shares(plan_.kind) ? limits_.layout.ranks : 1; }

  /// NCCL takes the copies that need no sends, and the sums that projections can check.
  bool suits_nccl(DType dtype) const {
    if (limits_.bucket_vectors == 0 || is_point_to_point(plan_.kind) || choice_.nccl_halvings == 0)
      return false;
    return !is_reduction(plan_.kind) ||
           (limits_.nccl_reduces && is_projectable(dtype, common_.reduction));
  }

  void begin_part(DType dtype) {
    protocol::Arguments& call = plan_.parts.emplace_back().launch.arguments;
    call = common_;
    call.hash = hash64(common_.hash, plan_.parts.size());
    call.dtype = dtype;
    call.element_bytes = static_cast<std::uint8_t>(size_of(dtype));
  }

  void add(const Row& row, std::optional<std::uint64_t> given_most) {
    const DType dtype = is_reduction(plan_.kind) ? row.dtype : DType::uint8;
    const std::uint64_t most = given_most.value_or(
        suits_nccl(dtype) ? limits_.bucket_vectors / shares() : std::uint64_t{1} << 31);
    for (std::uint64_t done = 0; done < row.bytes();) {
      const auto is_full = [&](const protocol::Arguments& call) {
        return call.dtype != dtype || call.segment_count == protocol::most_segments ||
               call.vectors == most;
      };
      if (plan_.parts.empty() || is_full(plan_.parts.back().launch.arguments)) begin_part(dtype);
      auto& [call, segments] = plan_.parts.back().launch;
      const std::uint64_t bytes =
          std::min(row.bytes() - done, (most - call.vectors) * sizeof(protocol::Vector));
      const auto address = [done](const void* data) {
        return data == nullptr ? 0 : reinterpret_cast<std::uintptr_t>(data) + done;
      };
      segments.at(call.segment_count++) = {address(row.input),
                                           address(row.output),
                                           bytes,
                                           row.bytes(),
                                           static_cast<std::uint32_t>(call.vectors),
                                           0,
                                           0};
      call.vectors += protocol::vectors_in(bytes);
      done += bytes;
    }
  }

  /// Gives the launch to copy engines, if it is theirs.
  bool choose_copies(protocol::Arguments& call) {
    const std::uint64_t vectors = call.vectors * shares();
    const auto exceeds = [vectors](std::uint64_t size) { return size != 0 && vectors > size; };
    if (!exceeds(choice_.copied_above) &&
        !(limits_.overlapped && exceeds(limits_.overlapped_copied_above)))
      return false;
    // With fewer than four chunks, the two directions would mostly take turns.
    const std::uint64_t ranks = limits_.layout.ranks;
    const std::uint64_t chunks =
        std::max<std::uint64_t>(divide_up(vectors, ranks * limits_.copy_piece), 4);
    call.copy_piece = static_cast<std::uint32_t>(round_up(divide_up(vectors, ranks * chunks), 8));
    copy_steps_ += protocol::CopySteps(limits_.layout, call).count();
    if (copy_steps_ > limits_.most_copy_steps) call.copy_piece = 0;
    return call.copy_piece != 0;
  }

  void choose_route(LaunchPlan::Part& part) {
    protocol::Arguments& call = part.launch.arguments;
    const protocol::Layout& layout = limits_.layout;
    const unsigned input_shares = protocol::has_input_shares(plan_.kind) ? layout.ranks : 1;
    call.kernel = protocol::Kernel::packets;
    call.per_channel = protocol::most_packets(layout) / input_shares;
    if (call.per_channel == 0 || call.vectors * input_shares > limits_.packet_vectors ||
        call.vectors > call.per_channel * layout.channels) {
      call.kernel = protocol::Kernel::pieces;
      call.per_channel = protocol::per_channel(call.vectors, layout.channels, layout);
    }
    if (call.kernel == protocol::Kernel::pieces && !choose_copies(call) && suits_nccl(call.dtype) &&
        call.vectors * shares() > limits_.bucket_vectors >> choice_.nccl_halvings) {
      call.per_channel = round_up(call.per_channel, protocol::projected_run);
      part.nccl = {plan_.kind, call.root,
                   call.vectors * sizeof(protocol::Vector) / call.element_bytes, call.dtype,
                   call.reduction};
    }
    part.bypass = choice_.bypass.of(call.vectors * shares());
    call.blocks = static_cast<std::uint32_t>(
        std::max<std::uint64_t>(divide_up(call.vectors, call.per_channel), 1));
  }

  const LaunchLimits& limits_;
  LaunchChoice choice_;
  std::uint16_t root_;
  LaunchPlan plan_;
  protocol::Arguments common_{};
  std::uint64_t copy_steps_ = 0;
};

inline protocol::Segment segment_of_message(const Row& message, std::uint32_t position) {
  const protocol::Signature signature{CollectiveKind::send, message.dtype, Reduction::sum, 0,
                                      message.elements};
  return {reinterpret_cast<std::uintptr_t>(message.input),
          reinterpret_cast<std::uintptr_t>(message.output),
          message.bytes(),
          signature.encoded(),
          position,
          static_cast<std::uint16_t>(message.peer),
          static_cast<std::uint16_t>(message.sending)};
}

/// One launch for all the messages, of which there are from 1 to protocol::most_segments. One from
/// a rank to itself is a single row, with both sides.
inline LaunchPlan plan_exchange(const LaunchLimits& limits, CollectiveKind kind,
                                const std::vector<Row>& messages) {
  LaunchPlan plan{kind, {{}}};
  auto& [call, segments] = plan.parts[0].launch;
  std::map<std::pair<int, bool>, std::uint32_t> queues;
  for (const Row& message : messages) {
    const auto queue = queues.try_emplace({message.peer, message.sending}, queues.size()).first;
    segments.at(call.segment_count++) = segment_of_message(message, queue->second);
  }
  call.kernel = protocol::Kernel::exchange;
  call.blocks = static_cast<std::uint32_t>(queues.size()) * limits.layout.message_channels;
  return plan;
}

}  // namespace dp::detail
