#include "shim/stream_plans.hpp"

#include <algorithm>
#include <deque>

#include "shim/abi.hpp"

namespace dp::detail::shim {
namespace {

/// NCCL's mean of integers is their sum, which may wrap, divided afterwards.
bool divides(const RankCall& call) {
  return call.reduction == Reduction::mean && is_integer(call.dtype);
}

bool are_alike(const RankCall& a, const RankCall& b) {
  return a.kind == b.kind && a.reduction == b.reduction && a.peer == b.peer &&
         (a.dtype == b.dtype || (!divides(a) && !divides(b)));
}

/// Where there are shares, the smaller side is one of them.
Row row_of(const RankCall& call) {
  const bool by_output = call.input.data == nullptr || protocol::has_input_shares(call.kind);
  return {call.input.data,
          call.output.data,
          call.dtype,
          (by_output ? call.output : call.input).bytes / size_of(call.dtype),
          0,
          call.peer,
          call.kind == CollectiveKind::send};
}

class CallPlanner {
 public:
  CallPlanner(const StreamEngine& engine, int rank, std::byte* scratch)
      : engine_(engine),
        rank_(rank),
        ranks_(static_cast<int>(engine.devices().size())),
        scratch_(scratch) {}

  /// `alone` says that no other collective can follow.
  void add_collective(const RankCall& call, bool alone) {
    // With a root the ranks have different buffers, and would not agree on what overlaps.
    const bool ordered = !alone && !has_root(call.kind);
    if (!rows_.empty() && (!are_alike(*first_, call) || (ordered && used_.conflict(call)))) flush();
    if (rows_.empty()) first_ = &call;
    rows_.push_back(row_of(call));
    if (ordered) used_.add(call);
  }

  /// Multiplies the input into scratch memory and sums that, a part at a time.
  void add_scaled_sum(const RankCall& call, Operand factor) {
    flush();
    const Row whole = row_of(call);
    const std::uint64_t shares = protocol::has_input_shares(call.kind) ? ranks_ : 1;
    const std::uint64_t most = scratch_bytes(engine_) / shares / 256 * 256;
    // All the parts are one call, whose copies could overfill CUDA's queue.
    LaunchLimits limits = engine_.limits();
    limits.most_copy_steps = 0;
    LaunchPlan& plan = plans_.emplace_back(LaunchPlan{call.kind, {}});
    for (std::uint64_t done = 0; done < whole.bytes(); done += most) {
      const std::uint64_t bytes = std::min(most, whole.bytes() - done);
      const std::uint64_t elements = bytes / size_of(call.dtype);
      std::vector<Row> inputs;
      for (std::uint64_t share = 0; share < shares; ++share) {
        inputs.push_back({static_cast<const std::byte*>(whole.input) + share * whole.bytes() + done,
                          scratch_ + share * bytes, call.dtype, elements});
      }
      add_local(plan, protocol::LocalStep::scale, inputs, factor);
      auto* const output = static_cast<std::byte*>(whole.output);
      const LaunchPlan sum = plan_collective(
          limits, engine_.network(), call.kind, Reduction::sum, call.peer,
          {{scratch_, output != nullptr ? output + done : nullptr, call.dtype, elements}});
      plan.parts.insert(plan.parts.end(), sum.parts.begin(), sum.parts.end());
      if (done + bytes < whole.bytes()) plan.parts.back().launch.arguments.ends_call = 0;
    }
  }

  void add_message(const RankCall& call) {
    const Row row = row_of(call);
    if (call.peer != rank_) return add_to_round(row);
    std::deque<Row>& others = row.sending ? from_self_ : to_self_;
    if (others.empty()) return (row.sending ? to_self_ : from_self_).push_back(row);
    Row both = row.sending ? row : others.front();
    both.output = (row.sending ? others.front() : row).output;
    if (others.front().elements != row.elements)
      throw NcclError(nccl_code::invalid_usage,
                      "a rank sends itself another size than it receives");
    others.pop_front();
    add_to_round(both);
  }

  std::vector<LaunchPlan> finish() && {
    if (!to_self_.empty() || !from_self_.empty()) {
      throw NcclError(nccl_code::invalid_usage,
                      "a message from a rank to itself needs both its ends in one group");
    }
    flush();
    std::vector<Row> messages;
    for (const std::vector<Row>& round : rounds_) {
      if (messages.size() + round.size() > protocol::most_segments) exchange(messages);
      messages.insert(messages.end(), round.begin(), round.end());
    }
    exchange(messages);
    return std::move(plans_);
  }

 private:
  void flush() {
    if (rows_.empty()) return;
    std::vector<Row> outputs;
    for (const Row& row : rows_) {
      if (divides(*first_) && row.output != nullptr)
        outputs.push_back({row.output, row.output, row.dtype, row.elements});
    }
    plans_.push_back(plan_collective(engine_.limits(), engine_.network(), first_->kind,
                                     divides(*first_) ? Reduction::sum : first_->reduction,
                                     first_->peer, std::exchange(rows_, {})));
    add_local(plans_.back(), protocol::LocalStep::scale, outputs, {}, ranks_);
    used_ = {};
  }

  /// Round N has the Nth message to and from each peer. Its other end is then in round N too, so no
  /// rank waits for a later launch, however each one cuts its rounds into launches.
  void add_to_round(const Row& message) {
    const std::size_t round = counts_[{message.peer, message.sending}]++;
    if (round == rounds_.size()) rounds_.emplace_back();
    rounds_[round].push_back(message);
  }

  void exchange(std::vector<Row>& messages) {
    if (messages.empty()) return;
    const CollectiveKind kind = CollectiveKind::all_to_all;
    plans_.push_back(
        engine_.network() != nullptr
            ? plan_exchange_across_machines(engine_.limits(), *engine_.network(), kind, messages)
            : plan_exchange(engine_.limits(), kind, messages));
    messages.clear();
  }

  const StreamEngine& engine_;
  int rank_;
  int ranks_;
  std::byte* scratch_;
  std::vector<LaunchPlan> plans_;

  // The collectives that are being coalesced.
  const RankCall* first_ = nullptr;
  std::vector<Row> rows_;
  MemoryUse used_;

  std::vector<std::vector<Row>> rounds_;
  std::map<std::pair<int, bool>, std::size_t> counts_;
  std::deque<Row> to_self_;  // These two wait for their other ends.
  std::deque<Row> from_self_;
};

}  // namespace

std::uint64_t scratch_bytes(const StreamEngine& engine) {
  return std::clamp<std::uint64_t>(engine.engine().options().bucket_bytes / 4,
                                   256 * engine.devices().size(), 8 << 20);
}

std::vector<LaunchPlan> plan_calls(const StreamEngine& engine, int rank,
                                   const std::vector<RankCall>& calls, const Factors& factors,
                                   std::byte* scratch) {
  CallPlanner planner(engine, rank, scratch);
  for (std::size_t i = 0; i < calls.size(); ++i) {
    if (const auto factor = factors.find(i); factor != factors.end()) {
      planner.add_scaled_sum(calls[i], factor->second);
    } else if (calls[i].collective()) {
      planner.add_collective(calls[i], calls.size() == 1);
    } else {
      planner.add_message(calls[i]);
    }
  }
  return std::move(planner).finish();
}

}  // namespace dp::detail::shim
