#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "dp/detail/planning/algorithms/equal_shares.hpp"
#include "dp/detail/planning/tree_broadcast.hpp"

namespace dp::detail {

/// Adds the steps of one NCCL group to a plan: a pack per rank, a call per rank and chunk, and
/// an unpack per rank.
class NcclGroup {
 public:
  /// `shares` is null unless the collective goes as NCCL's all-gather or reduce-scatter.
  NcclGroup(PlanBuilder& builder, const EqualShares* shares, bool gathers_inputs,
            const std::vector<Chunk>& chunks)
      : builder_(builder),
        graph_(builder.graph()),
        collective_(builder.collective()),
        ranks_(builder.settings().ranks),
        shares_(shares),
        gathers_inputs_(gathers_inputs),
        chunks_(chunks),
        calls_(chunks.size(), OperandsByRank(ranks_)) {}

  void add() {
    Verifier* const verifier = builder_.verifier();
    for (int rank = 0; rank < ranks_; ++rank) pack(rank);
    for (std::size_t c = 0; c < chunks_.size(); ++c) {
      if (shares_ != nullptr) {
        set_shares(chunks_[c], calls_[c]);
      } else if (gathers_inputs_) {
        set_gather(chunks_[c], calls_[c]);
      } else if (is_reduction(collective_.kind)) {
        set_reduction(chunks_[c], calls_[c]);
      } else {
        set_copy(chunks_[c], calls_[c]);
      }
    }
    // The sources are checked while NCCL launches, when the GPUs have nothing else to do.
    if (verifier != nullptr) verifier->launch();
    for (int rank = 0; rank < ranks_; ++rank) launch(rank);
    std::get<NcclStep>(graph_.at(graph_.last()).action).closes_group = true;
    for (std::size_t c = 0; c < chunks_.size(); ++c) {
      if (gathers_inputs_) reduce_gathered(chunks_[c], calls_[c]);
      if (verifier != nullptr &&
          (nccl_reduces() || builder_.settings().checking == Checking::confirming))
        project(*verifier, chunks_[c], calls_[c]);
    }
    if (verifier != nullptr) verifier->launch();
    unpack();
    if (verifier != nullptr) verifier->launch();
  }

 private:
  /// One rank's call for one chunk.
  struct Operands {
    NcclCall nccl;
    std::optional<Buffer> from;
    std::optional<Buffer> to;
    const FlatLayout* target = nullptr;  // Who gets `to`, or without that `from`.
  };
  using OperandsByRank = std::vector<std::optional<Operands>>;

  bool nccl_reduces() const { return is_reduction(collective_.kind) && !gathers_inputs_; }

  /// The checksum for a rank's copy of a chunk, which must match the one that has `origin` for its
  /// key. A source on the host enters NCCL on rank 0.
  Summary expect_copy(const FlatLayout& origin, int rank, const Chunk& chunk) {
    if (builder_.verifier() == nullptr) return {};
    const Verifier::End end{&origin.segments, rank};
    builder_.verifier()->expect({&origin, std::max(origin.rank, 0)}, end, Transport::nccl);
    return builder_.sum_at(end, chunk);
  }

  /// A rank's buffer for all the shares of a chunk.
  Buffer whole(int rank, const Chunk& chunk) {
    const std::optional<std::uintptr_t> address = shares_->direct_address(rank, chunk);
    return address ? Buffer{{rank, *address, false}, ranks_ * chunk.bytes}
                   : graph_.acquire(rank, ranks_ * chunk.bytes);
  }

  /// Appends the slices that an all-gather has filled. The rank's own counts only in the caller's
  /// memory: otherwise a local copy stands in for it.
  void add_received(const Buffer& buffer, const Chunk& chunk, std::vector<ChunkBuffer>& list) {
    const int rank = buffer.place.rank;
    for (int owner = 0; owner < ranks_; ++owner) {
      if (owner == rank && buffer.place.in_scratch) continue;
      list.push_back({&shares_->slice(rank, owner), chunk, slice_of(buffer, owner, chunk)});
      list.back().buffer.sum = expect_copy(shares_->share(owner), rank, chunk);
    }
  }

  static Buffer slice_of(const Buffer& buffer, int owner, const Chunk& chunk) {
    return buffer.slice(owner * chunk.bytes, chunk.bytes);
  }

  /// The layout that a rank reads, if any.
  const FlatLayout* source(const Chunk& chunk, int rank) const {
    if (shares_ != nullptr) return &shares_->share(rank);
    const std::vector<FlatLayout>& sources = collective_.transfers[chunk.transfer].sources;
    if (sources.size() > 1) return &sources[rank];
    return sources[0].rank == rank ? sources.data() : nullptr;
  }

  void pack(int rank) {
    std::vector<ChunkBuffer> wanted;
    std::vector<Buffer*> inputs;
    for (std::size_t c = 0; c < chunks_.size(); ++c) {
      const Chunk& chunk = chunks_[c];
      const FlatLayout* layout = source(chunk, rank);
      if (layout == nullptr) continue;
      Buffer& from = *inputs.emplace_back(&calls_[c][rank].emplace().from.emplace());
      if (shares_ != nullptr && !shares_->gathers()) {
        from = whole(rank, chunk);
        for (int owner = 0; owner < ranks_; ++owner) {
          wanted.push_back({&shares_->slice(rank, owner), chunk, slice_of(from, owner, chunk)});
        }
        continue;
      }
      wanted.push_back({layout, chunk, from = builder_.direct_or_scratch(*layout, chunk)});
      if (!nccl_reduces()) wanted.back().buffer.sum = builder_.sum_at({layout, rank}, chunk);
    }
    const int step = builder_.pack(wanted);
    for (ChunkBuffer& each : wanted) {
      if (each.buffer.sum) builder_.verifier()->take_sum(each.buffer);
    }
    for (Buffer* input : inputs) {
      if (input->place.in_scratch) input->ready = step;
    }
  }

  void set_copy(const Chunk& chunk, OperandsByRank& calls) {
    const Transfer& transfer = collective_.transfers[chunk.transfer];
    const FlatLayout& from = transfer.sources.front();
    const std::uint64_t payload = from.payload(chunk);
    const int root = std::max(from.rank, 0);
    const bool to_all = transfer.targets.size() + 1 >= calls.size();
    for (const FlatLayout& target : transfer.targets) {
      Operands& call = calls[target.rank].emplace();
      call.target = &target;
      Buffer destination = builder_.destination(target, chunk);
      if (target.rank == root) {
        // A source on the host crosses to rank 0 once, and NCCL takes it from there.
        Buffer origin = builder_.read(from, chunk, builder_.sum_at({&from, host_rank}, chunk));
        destination.sum = builder_.sum_at({&from, root}, chunk);
        send(builder_, &from, origin, destination, true, payload);
        builder_.release(origin);
        call.from = destination;
        continue;
      }
      destination.sum = expect_copy(from, target.rank, chunk);
      call.to = destination;
      call.nccl = {to_all ? CollectiveKind::broadcast : CollectiveKind::receive, root, chunk.bytes};
      graph_.plan().traffic[Transport::nccl] += payload;
    }
    calls[root].value().nccl = {to_all ? CollectiveKind::broadcast : CollectiveKind::send,
                                to_all ? root : transfer.targets.front().rank, chunk.bytes};
  }

  NcclCall typed_call(CollectiveKind kind, int root, const Chunk& chunk) const {
    return {kind, root, chunk.bytes / size_of(chunk.dtype), chunk.dtype, collective_.reduction};
  }

  void set_reduction(const Chunk& chunk, OperandsByRank& calls) {
    const Transfer& transfer = collective_.transfers[chunk.transfer];
    const bool to_all = collective_.kind == CollectiveKind::all_reduce;
    for (std::optional<Operands>& call : calls) {
      call.value().nccl = typed_call(to_all ? CollectiveKind::all_reduce : CollectiveKind::reduce,
                                     std::max(transfer.targets.front().rank, 0), chunk);
    }
    for (const FlatLayout& target : transfer.targets) {
      Operands& call = calls[std::max(target.rank, 0)].value();
      call.target = &target;
      call.to = target.rank == host_rank ? graph_.acquire(0, chunk.bytes)
                                         : builder_.destination(target, chunk);
      // Projections check rank 0's result, and the others must have the same.
      const FlatLayout& first = transfer.targets.front();
      if (target.rank > 0 && to_all) {
        call.to->sum = expect_copy(first, target.rank, chunk);
      } else if (to_all || target.rank == host_rank) {
        call.to->sum = builder_.sum_at({&first, 0}, chunk);
      }
    }
    // In from every other rank and, for an all-reduce, out again. There each rank owns a part.
    const std::uint64_t payload = transfer.sources.front().payload(chunk);
    if (!to_all)
      return builder_.carried_by_call(std::max(transfer.targets.front().rank, 0), payload);
    for (int rank = 0; rank < ranks_; ++rank)
      builder_.carried_by_call(rank, (2 * payload + rank) / ranks_);
  }

  void set_shares(const Chunk& chunk, OperandsByRank& calls) {
    for (int rank = 0; rank < ranks_; ++rank) {
      Operands& call = calls[rank].value();
      const FlatLayout& share = shares_->share(rank);
      call.nccl = typed_call(collective_.kind, 0, chunk);
      builder_.carried_by_call(rank, share.payload(chunk));
      if (shares_->gathers()) {
        const Place& place = call.to.emplace(whole(rank, chunk)).place;
        if (!place.in_scratch) builder_.omit_local(place.address + rank * chunk.bytes);
      } else {
        call.to = builder_.destination(share, chunk);
        call.target = &share;
      }
    }
  }

  void launch(int rank) {
    NcclStep action;
    std::uint64_t bytes = 0;
    std::vector<Operands*> own;
    for (OperandsByRank& calls : calls_) {
      std::optional<Operands>& call = calls[rank];
      if (!call) continue;
      own.push_back(&*call);
      NcclStep::Entry& entry = action.entries.emplace_back(NcclStep::Entry{call->nccl, {}, {}});
      if (call->from) entry.from = call->from->place;
      if (call->to) entry.to = call->to->place;
      if (call->nccl.kind == CollectiveKind::broadcast) {
        entry.from = entry.to = call->from ? entry.from : entry.to;
      }
      bytes += call->nccl.elements * size_of(call->nccl.dtype) * (shares_ != nullptr ? ranks_ : 1);
    }
    if (own.empty()) return;
    const int step = graph_.add(builder_.stream_of_calls(rank), bytes, std::move(action));
    for (Operands* call : own) {
      if (call->from) graph_.reads(step, *call->from);
      if (call->to) graph_.writes(step, *call->to);
    }
  }

  void set_gather(const Chunk& chunk, OperandsByRank& calls) {
    for (int rank = 0; rank < ranks_; ++rank) {
      calls[rank].value().nccl = {CollectiveKind::all_gather, 0, chunk.bytes};
      calls[rank].value().to = graph_.acquire(rank, ranks_ * chunk.bytes);
      builder_.carried_by_call(rank, source(chunk, rank)->payload(chunk));
    }
  }

  /// On each target's rank, reduces the gathered inputs in rank order, and makes that the call's
  /// result.
  void reduce_gathered(const Chunk& chunk, OperandsByRank& calls) {
    std::vector<Buffer> gathered;
    for (std::optional<Operands>& call : calls) gathered.push_back(call.value().to.value());
    const Transfer& transfer = collective_.transfers[chunk.transfer];
    for (const FlatLayout& target : transfer.targets) {
      const int rank = std::max(target.rank, 0);
      std::vector<Buffer> terms;
      for (int owner = 0; owner < ranks_; ++owner) {
        if (terms.size() == max_reduce_inputs) {
          Buffer partial = builder_.partial_result(rank, chunk);
          builder_.reduce(chunk, terms, partial, false);
          if (owner > max_reduce_inputs) graph_.release(terms.front());
          terms = {partial};
        }
        terms.push_back(slice_of(gathered[rank], owner, chunk));
        terms.back().sum = expect_copy(transfer.sources[owner], rank, chunk);
      }
      Operands& call = calls[rank].value();
      call.target = &target;
      Buffer& result =
          call.to.emplace(target.rank == host_rank ? graph_.acquire(0, chunk.bytes)
                                                   : builder_.destination(target, chunk));
      if (target.rank == host_rank) result.sum = builder_.sum_at({&target, 0}, chunk);
      builder_.reduce(chunk, terms, result, true);
      if (ranks_ > max_reduce_inputs) graph_.release(terms.front());
    }
    for (const Buffer& each : gathered) graph_.release(each);
  }

  void project(Verifier& verifier, Chunk chunk, const OperandsByRank& calls) const {
    for (int owner = 0; owner < (shares_ != nullptr ? ranks_ : 1); ++owner, ++chunk.transfer) {
      const std::size_t check = verifier.expect_sum(chunk);
      for (const std::optional<Operands>& call : calls) {
        verifier.project(check, slice_of(call.value().from.value(), owner, chunk), chunk, false);
      }
      const int root = std::max(collective_.transfers[chunk.transfer].targets.front().rank, 0);
      verifier.project(check, calls[root].value().to.value(), chunk, true);
    }
  }

  void unpack() {
    std::vector<ChunkBuffer> results;
    for (std::size_t c = 0; c < chunks_.size(); ++c) {
      Chunk chunk = chunks_[c];
      for (std::optional<Operands>& call : calls_[c]) {
        if (!call) continue;
        if (call->from && (call->to || call->target == nullptr)) graph_.release(*call->from);
        Buffer& result = call->to ? *call->to : call->from.value();
        if (shares_ != nullptr && shares_->gathers()) add_received(result, chunk, results);
        if (call->target == nullptr) continue;
        if (call->target->rank != host_rank) {
          results.push_back({call->target, chunk, result});
          continue;
        }
        Buffer destination = builder_.destination(*call->target, chunk);
        destination.sum = builder_.sum_at({call->target, host_rank}, chunk);
        send(builder_, call->target, result, destination, true, call->target->payload(chunk));
        builder_.release(result);
        builder_.deliver({{call->target, chunk, destination}});
      }
      if (!is_reduction(collective_.kind)) continue;
      for (int n = shares_ != nullptr ? ranks_ : 1; n > 0; --n, ++chunk.transfer) {
        builder_.reduced(chunk);
      }
    }
    builder_.deliver(std::move(results));
    builder_.end_bucket();
  }

  PlanBuilder& builder_;
  StepGraph& graph_;
  const Collective& collective_;
  int ranks_;
  const EqualShares* shares_;
  bool gathers_inputs_;
  const std::vector<Chunk>& chunks_;
  std::vector<OperandsByRank> calls_;  // By chunk.
};

}  // namespace dp::detail
