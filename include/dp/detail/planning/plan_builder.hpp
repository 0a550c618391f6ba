#pragma once

#include <algorithm>
#include <gsl/span>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "dp/detail/planning/make_plan.hpp"
#include "dp/detail/planning/plan_text.hpp"
#include "dp/detail/planning/step_graph.hpp"
#include "dp/detail/planning/verifier.hpp"

namespace dp::detail {

/// A chunk of a layout, and the buffer that holds it while it travels.
struct ChunkBuffer {
  const FlatLayout* layout;
  Chunk chunk;
  Buffer buffer;
};

/// What every algorithm builds its plan with. It packs chunks, unpacks them, and holds the results
/// of an in-place reduction back until they are known to be good.
class PlanBuilder {
 public:
  PlanBuilder(const Collective& collective, const PlanSettings& settings)
      : collective_(collective),
        settings_(settings),
        graph_(settings.ranks, settings.staging_rings, settings.limits.staging),
        progress_(settings.progress) {
    if (settings.checking != Checking::off)
      verifier_.emplace(graph_, collective, settings.ranks, settings.limits);
    graph_.plan().checking = settings.checking;
    progress_.offsets.resize(collective.transfers.size());
  }
  PlanBuilder(const PlanBuilder&) = delete;
  PlanBuilder& operator=(const PlanBuilder&) = delete;

  const Collective& collective() const { return collective_; }
  const PlanSettings& settings() const { return settings_; }
  StepGraph& graph() { return graph_; }
  /// Null unless the plan verifies.
  Verifier* verifier() { return verifier_ ? &*verifier_ : nullptr; }

  /// Has dp's kernels make the plan's NCCL calls. Call it first.
  void use_kernels(const Router& router) {
    graph_.plan().by_kernels = true;
    kernel_links_ = &router;
  }
  /// Where a rank's NCCL calls run. dp's kernels need no stream of their own, which saves events.
  PlanStream stream_of_calls(int rank) const {
    return kernel_links_ != nullptr ? work_stream(rank) : PlanStream{PlanStream::Kind::nccl, rank};
  }
  /// Accounts for a call in which `payload` comes to `rank` from each other one, or goes to each.
  void carried_by_call(int rank, std::uint64_t payload) {
    for (int other = 0; other < settings_.ranks; ++other) {
      Transport transport = Transport::nccl;
      if (kernel_links_ != nullptr)
        transport = kernel_links_->has_link(rank, other) ? Transport::p2p : Transport::staged;
      if (other != rank) graph_.plan().traffic[transport] += payload;
    }
  }

  /// The checksum that a buffer needs at one end of a hop; none unless the plan verifies.
  Summary sum_at(Verifier::End end, const Chunk& chunk) {
    return verifier_ ? verifier_->sum_at(end, chunk) : Summary();
  }

  /// The chunk in the caller's memory if it can travel from or to there, or else a scratch block.
  Buffer direct_or_scratch(const FlatLayout& layout, const Chunk& chunk) {
    const std::optional<std::uintptr_t> address = layout.direct_address(chunk);
    return address ? Buffer{{layout.rank, *address, false}, chunk.bytes}
                   : graph_.acquire(layout.rank, chunk.bytes);
  }

  /// Fills those of one rank's buffers that are in scratch memory, by one step, and returns that.
  /// Returns -1 if there are none.
  int pack(gsl::span<ChunkBuffer> chunks) {
    MoveStep action;
    for (ChunkBuffer& each : chunks) add_parts(action, each, true);
    if (action.moves.empty()) return -1;
    const int step = add_moves(chunks.front().layout->rank, std::move(action));
    for (ChunkBuffer& each : chunks) {
      if (each.buffer.place.in_scratch) graph_.writes(step, each.buffer);
    }
    return step;
  }

  /// A buffer that holds the chunk.
  Buffer read(const FlatLayout& layout, const Chunk& chunk, Summary sum = {}) {
    ChunkBuffer one{&layout, chunk, direct_or_scratch(layout, chunk)};
    one.buffer.sum = sum;
    pack({&one, 1});
    return one.buffer;
  }

  /// Where a chunk for the layout should arrive. In-place results always wait in scratch.
  Buffer destination(const FlatLayout& layout, const Chunk& chunk) {
    return collective_.in_place ? graph_.acquire(layout.rank, chunk.bytes)
                                : direct_or_scratch(layout, chunk);
  }

  /// Takes over buffers from destination(), which later steps must not use. They are unpacked now,
  /// by one step per rank, or for an in-place reduction after the next bucket.
  void deliver(std::vector<ChunkBuffer> deliveries) {
    for (ChunkBuffer& each : deliveries) {
      // A commit comes too late to check what it reads.
      if (verifier_ && (collective_.in_place || !each.buffer.place.in_scratch))
        verifier_->take_sum(each.buffer);
    }
    if (collective_.in_place) {
      arrived_.insert(arrived_.end(), deliveries.begin(), deliveries.end());
    } else {
      unpack(std::move(deliveries), -1);
    }
  }

  /// Notes that a reduction's chunk is complete on every target. A transfer's come in flat order.
  void reduced(const Chunk& chunk) {
    progress_.offsets[chunk.transfer] = chunk.end();
    progress_.payload += collective_.transfers[chunk.transfer].sources.front().payload(chunk);
  }

  /// Leaves out the collective's local copy to this address, because another step makes it.
  void omit_local(std::uintptr_t target) { omitted_.insert(target); }

  /// Commits the previous bucket now, which frees its scratch memory for the one under way.
  void commit() { unpack(std::exchange(gated_, {}), gate_); }

  /// Ends a bucket. Its commit waits until the next bucket is under way, so that the GPUs have work
  /// while the host waits at the gate.
  void end_bucket() {
    if (verifier_) verifier_->launch(checked_at_once);
    if (!collective_.in_place) return;
    commit();
    gate_ = add_gate();
    gated_ = std::exchange(arrived_, {});
  }

  /// No later step will use the buffer.
  void release(Buffer& buffer) {
    const bool unchecked = verifier_ && buffer.sum;
    if (unchecked) verifier_->take_sum(buffer);
    if (unchecked && buffer.place.in_scratch) verifier_->launch();
    graph_.release(buffer);
  }

  /// One kernel that reduces up to max_reduce_inputs buffers of one rank. The `last` one of a chunk
  /// divides a mean.
  void reduce(const Chunk& chunk, gsl::span<Buffer> inputs, Buffer& output, bool last) {
    const auto operand = [](Buffer& buffer) {
      return ReduceStep::Operand{buffer.place, buffer.wide, std::exchange(buffer.sum, {}).word};
    };
    const int divisor = last && collective_.reduction == Reduction::mean ? settings_.ranks : 1;
    ReduceStep action{chunk, collective_.reduction, collective_.exact, divisor, operand(output)};
    for (Buffer& input : inputs) action.inputs.push_back(operand(input));
    const int step = graph_.add(work_stream(output.place.rank), output.bytes, std::move(action));
    graph_.writes(step, output);
    for (const Buffer& input : inputs) graph_.reads(step, input);
  }

  /// Room for a partial result. Narrow floats are kept as float32, so that only the end result is
  /// rounded, and the integers of an exact mean at twice their size, so that they cannot wrap.
  Buffer partial_result(int rank, const Chunk& chunk) {
    const bool wide = widens(chunk.dtype) || (is_integer(chunk.dtype) && collective_.exact &&
                                              collective_.reduction == Reduction::mean);
    Buffer buffer =
        graph_.acquire(rank, chunk.bytes / size_of(chunk.dtype) * stored_size(chunk.dtype, wide));
    buffer.wide = wide;
    return buffer;
  }

  /// Accounts for bytes that copies take from one rank to another, and has them checked. The two
  /// buffers have their sums from sum_at(), with this key.
  void carried(const void* key, int from, int to, Transport transport, std::uint64_t payload) {
    const bool with_host = from == host_rank || to == host_rank;
    Traffic& traffic = graph_.plan().traffic;
    (with_host ? traffic.host : traffic[transport]) += payload;
    hops_.insert({with_host ? -1 : static_cast<int>(transport), from, to});
    if (verifier_) verifier_->expect({key, from}, {key, to}, transport);
  }

  /// Adds the collective's local copies, once. By default they come last, so that on the sender's
  /// stream they hold up no pack.
  void copy_locally() {
    if (std::exchange(copied_locally_, true)) return;
    for (std::size_t rank = 0; rank < collective_.local.size(); ++rank) {
      MoveStep action;
      action.moves.reserve(collective_.local[rank].size());
      for (const Move& move : collective_.local[rank]) {
        graph_.plan().traffic.local += move.bytes;
        if (omitted_.count(move.to.address) == 0) action.moves.push_back(move);
      }
      add_moves(static_cast<int>(rank), std::move(action));
    }
  }

  Plan finish() && {
    commit();
    copy_locally();
    if (verifier_ && verifier_->has_checks()) add_gate();
    graph_.plan().route = route_text();
    return std::move(graph_).finish();
  }

 private:
  /// Chunks that no kernel touches are checked once a rank has so many bytes of them, which leaves
  /// little to check when the last has arrived.
  static constexpr std::uint64_t checked_at_once = std::uint64_t{16} << 20;

  /// Adds the moves that pack or unpack a buffer, if it is in scratch memory. Its checksum covers
  /// its padding too, as it does when any other kernel takes it.
  static void add_parts(MoveStep& action, ChunkBuffer& each, bool packing) {
    if (!each.buffer.place.in_scratch) return;
    const Summary sum = std::exchange(each.buffer.sum, {});
    std::uint64_t end = 0;
    const auto add_padding = [&](std::uint64_t until) {
      if (sum && end < until)
        action.moves.push_back({each.buffer.region(end), {}, until - end, sum.after(end)});
    };
    each.layout->for_each_part(each.chunk, [&](Region part, std::uint64_t at, std::uint64_t bytes) {
      add_padding(at);
      Move& move = action.moves.emplace_back(
          Move{std::move(part), each.buffer.region(at), bytes, sum.after(at)});
      if (!packing) std::swap(move.from, move.to);
      end = at + bytes;
    });
    add_padding(each.buffer.bytes);
  }

  /// -1 if there are none.
  int add_moves(int rank, MoveStep action) {
    if (action.moves.empty()) return -1;
    std::uint64_t bytes = 0;
    for (const Move& move : action.moves) bytes += move.bytes;
    return graph_.add(work_stream(rank), bytes, std::move(action));
  }

  void unpack(std::vector<ChunkBuffer> deliveries, int gate) {
    std::stable_sort(deliveries.begin(), deliveries.end(),
                     [](const auto& a, const auto& b) { return a.layout->rank < b.layout->rank; });
    for (auto first = deliveries.begin(), last = first; first != deliveries.end(); first = last) {
      MoveStep action;
      for (; last != deliveries.end() && last->layout->rank == first->layout->rank; ++last) {
        add_parts(action, *last, false);
      }
      const int step = add_moves(first->layout->rank, std::move(action));
      for (auto delivery = first; delivery != last; ++delivery) {
        if (step >= 0 && delivery->buffer.place.in_scratch) graph_.reads(step, delivery->buffer);
        graph_.release(delivery->buffer);
      }
      if (step < 0 || gate < 0) continue;
      graph_.depend(step, gate);
      ++std::get<GateStep>(graph_.at(gate).action).commits;
    }
  }

  int add_gate() {
    GateStep action = verifier_ ? verifier_->finish_gate() : GateStep();
    action.progress = progress_;
    action.traffic = graph_.plan().traffic;
    const int step = graph_.add(work_stream(host_rank), 0, std::move(action));
    graph_.depend_on_everything(step);
    return step;
  }

  std::string route_text() {
    std::string text = graph_.plan().traffic[Transport::nccl] > 0 ? "nccl" : "";
    for (const Transport transport : all_transports) {
      if (kernel_links_ != nullptr && graph_.plan().traffic[transport] > 0)
        text.append(text.empty() ? "" : ", ").append(to_string(transport)).append(" kernels");
    }
    int kind = -2;
    for (const auto& [transport, from, to] : hops_) {
      if (std::exchange(kind, transport) != transport) {
        text += text.empty() ? "" : ", ";
        text += transport < 0 ? "copy" : to_string(static_cast<Transport>(transport));
      }
      text += " " + rank_text(from) + ">" + rank_text(to);
    }
    return text.empty() ? "local" : text;
  }

  const Collective& collective_;
  const PlanSettings& settings_;
  StepGraph graph_;
  std::optional<Verifier> verifier_;
  const Router* kernel_links_ = nullptr;
  std::set<std::tuple<int, int, int>> hops_;  // Transport (-1 to or from the host), from, to.
  std::set<std::uintptr_t> omitted_;
  bool copied_locally_ = false;
  Progress progress_;
  std::vector<ChunkBuffer> arrived_;  // Of the bucket under way.
  std::vector<ChunkBuffer> gated_;    // Of the bucket before, waiting behind gate_.
  int gate_ = -1;
};

}  // namespace dp::detail
