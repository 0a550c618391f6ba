#include "nccl_group.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "reduce.hpp"

namespace dp::detail::simulation {
namespace {

using Calls = std::vector<const NcclOperation*>;

bool same_collective(const NcclCall& a, const NcclCall& b) {
  return a.kind == b.kind && a.elements == b.elements && a.dtype == b.dtype &&
         (!has_root(a.kind) || a.peer == b.peer) &&
         (!is_reduction(a.kind) || a.reduction == b.reduction);
}

/// Whether a rank's share overlaps its buffer of all shares anywhere but at the rank's own place.
bool overlaps_wrongly(const NcclOperation& op, std::uint64_t ranks, std::uint64_t bytes) {
  const bool gathers = op.call.kind == CollectiveKind::all_gather;
  if (!gathers && op.call.kind != CollectiveKind::reduce_scatter) return false;
  const auto share = reinterpret_cast<std::uintptr_t>(gathers ? op.from : op.to);
  const auto all = reinterpret_cast<std::uintptr_t>(gathers ? op.to : op.from);
  return share != all + op.rank * bytes && share < all + ranks * bytes && all < share + bytes;
}

/// Passes the root's input round the ring, into each rank's buffer at `offset`. Each rank reads
/// what the one before it received, so corruption travels on.
void add_broadcast(Exchange& exchange, const Calls& by_rank, int root, std::uint64_t offset) {
  const void* upstream = by_rank[root]->from;
  exchange.inputs.push_back({root, upstream});
  const auto ranks = static_cast<int>(by_rank.size());
  int sender = root;
  for (int step = 0; step < ranks; ++step) {
    const int rank = step == 0 ? root : exchange.edges[sender].to;
    void* to = static_cast<std::byte*>(by_rank[rank]->to) + offset;
    if (step == 0 && to == upstream) continue;
    if (step > 0) exchange.carry(std::exchange(sender, rank), exchange.bytes());
    exchange.outputs.push_back({rank, to, upstream});
    if (step > 0) upstream = to;
  }
}

/// Reduces the inputs at `offset` round the ring, from the rank after the root to the root.
void add_reduce(Exchange& exchange, const Calls& by_rank, int root, std::uint64_t offset) {
  for (const NcclOperation* each : by_rank) {
    if (each->rank != root) exchange.carry(each->rank, exchange.bytes());
  }
  exchange.outputs.push_back({root, by_rank[root]->to, nullptr, offset});
}

/// An operand with one stretch damaged: a rank's share of the ring, or 64 KiB of it. Where nothing
/// is written, NCCL's buffer still holds the stretch before.
std::vector<std::byte> in_transit(const Exchange& exchange, const std::byte* operand,
                                  sim::Corruption corruption, Random& random) {
  const std::uint64_t width = size_of(exchange.call.dtype);
  const std::uint64_t elements = std::clamp<std::uint64_t>(
      exchange.call.elements / exchange.inputs.size(), 1, (64 << 10) / width);
  const std::uint64_t at = random.below(exchange.call.elements / elements) * elements * width;
  const std::uint64_t bytes = elements * width;
  std::vector<std::byte> arrived(operand, operand + exchange.bytes());
  std::copy_n(operand + (at == 0 ? exchange.bytes() : at) - bytes, bytes, &arrived[at]);
  deliver(&arrived[at], operand + at, bytes, corruption, random);
  return arrived;
}

}  // namespace

NcclGroup::NcclGroup(std::vector<int> rank_gpus, const std::vector<int>& ring,
                     gsl::span<const NcclOperation> operations)
    : gpus(std::move(rank_gpus)), next_(ring.size()) {
  for (std::size_t i = 0; i < ring.size(); ++i) next_[ring[i]] = ring[(i + 1) % ring.size()];
  std::vector<Calls> collectives(gpus.size());
  std::map<std::pair<int, int>, std::pair<Calls, Calls>> transfers;
  for (const NcclOperation& each : operations) {
    if (each.call.kind == CollectiveKind::send) {
      transfers[{each.rank, each.call.peer}].first.push_back(&each);
    } else if (each.call.kind == CollectiveKind::receive) {
      transfers[{each.call.peer, each.rank}].second.push_back(&each);
    } else {
      collectives[each.rank].push_back(&each);
    }
  }

  for (const Calls& calls : collectives) {
    if (calls.size() == collectives.front().size()) continue;
    mismatch = "the ranks issue different numbers of collectives";
    return;
  }
  Calls by_rank(gpus.size());
  for (std::size_t k = 0; k < collectives.front().size(); ++k) {
    for (std::size_t rank = 0; rank < gpus.size(); ++rank) {
      by_rank[rank] = collectives[rank][k];
      if (same_collective(by_rank[rank]->call, by_rank[0]->call)) continue;
      mismatch = "the ranks issue different collectives";
      return;
    }
    add_collective(by_rank);
  }
  for (const auto& [ends, calls] : transfers) {
    const auto& [sends, receives] = calls;
    if (sends.size() != receives.size()) {
      mismatch = "a send or a receive has no partner";
      return;
    }
    for (std::size_t k = 0; k < sends.size(); ++k) add_transfer(*sends[k], *receives[k]);
  }
}

void NcclGroup::add_collective(const std::vector<const NcclOperation*>& by_rank) {
  const NcclCall& call = by_rank[0]->call;
  if (call.elements == 0) return;
  Exchange& exchange = exchanges.emplace_back();
  exchange.call = call;
  const auto ranks = static_cast<int>(gpus.size());
  const std::uint64_t bytes = exchange.bytes();
  for (int rank = 0; rank < ranks; ++rank) {
    exchange.edges.push_back({rank, next_[rank], 0, {}});
    if (is_reduction(call.kind)) exchange.inputs.push_back({rank, by_rank[rank]->from});
    if (overlaps_wrongly(*by_rank[rank], ranks, bytes)) {
      mismatch = "an input and an output overlap, but are not in place";
    }
  }

  if (call.kind == CollectiveKind::broadcast) add_broadcast(exchange, by_rank, call.peer, 0);
  if (call.kind == CollectiveKind::reduce) add_reduce(exchange, by_rank, call.peer, 0);
  for (int rank = 0; rank < ranks; ++rank) {
    if (call.kind == CollectiveKind::all_gather)
      add_broadcast(exchange, by_rank, rank, rank * bytes);
    if (call.kind == CollectiveKind::reduce_scatter)
      add_reduce(exchange, by_rank, rank, rank * bytes);
    if (call.kind == CollectiveKind::all_reduce) {
      const auto sender = std::find(next_.begin(), next_.end(), rank) - next_.begin();
      exchange.carry(static_cast<int>(sender), 2 * bytes * (ranks - 1) / ranks);
      exchange.outputs.push_back({rank, by_rank[rank]->to, nullptr});
    }
  }
}

void NcclGroup::add_transfer(const NcclOperation& send, const NcclOperation& receive) {
  if (send.call.elements != receive.call.elements || send.call.dtype != receive.call.dtype) {
    mismatch = "a send and its receive differ in size or dtype";
    return;
  }
  if (send.call.elements == 0) return;
  Exchange& exchange = exchanges.emplace_back();
  exchange.call = send.call;
  exchange.inputs.push_back({send.rank, send.from});
  exchange.outputs.push_back({receive.rank, receive.to, send.from});
  exchange.edges.push_back({send.rank, receive.rank, exchange.bytes(), {0}});
}

void NcclGroup::run(World& world) const {
  std::vector<std::byte> result;
  for (const Exchange& exchange : exchanges) {
    const std::uint64_t bytes = exchange.bytes();
    for (const Exchange::Input& input : exchange.inputs) {
      if (!world.kernel_may_touch(nccl_group_call, gpus[input.rank], input.data,
                                  exchange.input_bytes()))
        return;
    }
    for (const Exchange::Output& output : exchange.outputs) {
      if (!world.kernel_may_touch(nccl_group_call, gpus[output.rank], output.data, bytes)) return;
      world.statistics.nccl_bytes += bytes;
    }
    if (!world.description.move_bytes || !moves_bytes) continue;

    const NcclCall& call = exchange.call;
    std::optional<std::uint64_t> reduced_at;
    for (const Exchange::Output& output : exchange.outputs) {
      // Outputs at one offset share a result, since the first of them may overwrite an input.
      if (output.from == nullptr && reduced_at != output.offset) {
        reduced_at = output.offset;
        std::vector<ReduceInput> operands;
        std::vector<std::vector<std::byte>> damaged;
        for (const Exchange::Input& input : exchange.inputs) {
          const std::byte* data = static_cast<const std::byte*>(input.data) + output.offset;
          if (input.corruption) {
            data = damaged.emplace_back(in_transit(exchange, data, *input.corruption, world.random))
                       .data();
          }
          operands.push_back({data});
        }
        result.resize(bytes);
        const int divisor = call.reduction == Reduction::mean ? static_cast<int>(gpus.size()) : 1;
        reduce_on_host(
            {call.dtype, call.reduction, divisor, call.elements, operands, result.data()});
      }
      deliver(output.data, output.from ? output.from : result.data(), bytes, output.corruption,
              world.random);
    }
  }
}

void NcclGroup::abandon(World& world, int rank) const {
  for (const Exchange& exchange : exchanges) {
    for (const Exchange::Output& output : exchange.outputs) {
      if (output.rank != rank) continue;
      if (!world.kernel_may_touch(nccl_group_call, gpus[rank], output.data, exchange.bytes()))
        return;
      if (!world.description.move_bytes) continue;
      world.random.fill(output.data, 1 + world.random.below(exchange.bytes()));
    }
  }
}

}  // namespace dp::detail::simulation
