#include "shim/transfers.hpp"

#include <string>

#include "dp/detail/api/arguments.hpp"
#include "dp/detail/values/nccl_call.hpp"

namespace dp::detail::shim {
namespace {

[[noreturn]] void refuse_argument(const std::string& problem) {
  throw NcclError(nccl_code::invalid_argument, problem);
}

[[noreturn]] void refuse_null(const char* buffer) {
  refuse_argument(std::string(buffer) + " is null");
}

[[noreturn]] void refuse_range(const char* argument, int value, std::size_t limit) {
  refuse_argument(std::string(argument) + " is " + std::to_string(value) + ", not 0 to " +
                  std::to_string(limit - 1));
}

// These run once per tensor and rank, so their messages are made elsewhere.
void check_below(const char* argument, int value, std::size_t limit) {
  if (static_cast<std::size_t>(value) >= limit) refuse_range(argument, value, limit);
}

/// Small enough for the widest type on the most ranks.
constexpr std::uint64_t most_elements = most_bytes / 8 / max_ranks;

/// Appends the calls for a transfer whose buffers consist of pieces of `count` elements.
class CallMaker {
 public:
  CallMaker(const DataCall& transfer, int ranks, std::vector<RankCall>& calls)
      : transfer_(transfer), calls_(calls) {
    const DType dtype = dtype_of(transfer.type);
    check_below("the reduction", transfer.reduction, nccl_reductions.size());
    check_below("the root or peer", transfer.peer, ranks);
    if (transfer.count > most_elements) {
      refuse_argument("the count " + std::to_string(transfer.count) + " is too large");
    }
    piece_ = transfer.count * size_of(dtype);
  }

  RankCall::Buffer from(int pieces = 1, int first = 0) const {
    return buffer("the send buffer", const_cast<void*>(transfer_.from), pieces, first);
  }
  RankCall::Buffer to(int pieces = 1, int first = 0) const {
    return buffer("the receive buffer", transfer_.to, pieces, first);
  }

  /// Copies go as bytes, so that all types coalesce. Inline and in place, since copying a struct
  /// that was just written stalls the CPU for longer than all the rest takes.
  [[gnu::always_inline]] void call(CollectiveKind kind, RankCall::Buffer input,
                                   RankCall::Buffer output) const {
    RankCall& made = calls_.emplace_back();
    made.kind = kind;
    made.peer = transfer_.peer;
    made.input = input;
    made.output = output;
    if (!is_reduction(kind)) return;
    made.reduction = nccl_reductions.at(transfer_.reduction);
    made.dtype = nccl_dtypes.at(transfer_.type);
  }
  void send(int peer, int piece) const {
    call(CollectiveKind::send, from(1, piece), {});
    calls_.back().peer = peer;
  }
  void receive(int peer, int piece) const {
    call(CollectiveKind::receive, {}, to(1, piece));
    calls_.back().peer = peer;
  }

 private:
  RankCall::Buffer buffer(const char* name, void* data, int pieces, int first) const {
    if (data == nullptr && piece_ != 0) refuse_null(name);
    return {nullptr, static_cast<std::byte*>(data) + first * piece_, pieces * piece_};
  }

  const DataCall& transfer_;
  std::vector<RankCall>& calls_;
  std::uint64_t piece_ = 0;
};

}  // namespace

DType dtype_of(int type) {
  check_below("the data type", type, nccl_dtypes.size());
  return nccl_dtypes[type];
}

bool is_programs_own(int reduction) {
  return reduction >= static_cast<int>(nccl_reductions.size());
}

void append_calls(const DataCall& transfer, int rank, int ranks, std::vector<RankCall>& calls,
                  bool empty_messages) {
  const CallMaker make(transfer, ranks, calls);
  const bool message =
      transfer.kind == CollectiveKind::send || transfer.kind == CollectiveKind::receive;
  if (transfer.count == 0 && !(message && empty_messages)) return;
  using Call = CollectiveKind;
  const bool root = rank == transfer.peer;
  const RankCall::Buffer ignored;
  switch (transfer.kind) {
    case CollectiveKind::broadcast:
      return make.call(Call::broadcast, root ? make.from() : ignored, make.to());
    case CollectiveKind::reduce:
      return make.call(Call::reduce, make.from(), root ? make.to() : ignored);
    case CollectiveKind::all_reduce:
      return make.call(Call::all_reduce, make.from(), make.to());
    case CollectiveKind::all_gather:
      return make.call(Call::all_gather, make.from(), make.to(ranks));
    case CollectiveKind::reduce_scatter:
      return make.call(Call::reduce_scatter, make.from(ranks), make.to());
    case CollectiveKind::gather:
      make.send(transfer.peer, 0);
      for (int peer = 0; root && peer < ranks; ++peer) make.receive(peer, peer);
      return;
    case CollectiveKind::scatter:
      for (int peer = 0; root && peer < ranks; ++peer) make.send(peer, peer);
      return make.receive(transfer.peer, 0);
    case CollectiveKind::all_to_all:
      for (int peer = 0; peer < ranks; ++peer) make.send(peer, peer);
      for (int peer = 0; peer < ranks; ++peer) make.receive(peer, peer);
      return;
    case CollectiveKind::barrier:  // NCCL has none.
      return;
    case CollectiveKind::send:
      return make.send(transfer.peer, 0);
    case CollectiveKind::receive:
      return make.receive(transfer.peer, 0);
  }
}

}  // namespace dp::detail::shim
