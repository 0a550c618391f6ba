#pragma once

#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "dp/detail/api/argument_checker.hpp"
#include "dp/detail/execution/stream_engine.hpp"

namespace dp::detail {

/// Checks one rank's arguments to a Communicator, and plans the call.
class StreamCallChecker {
 public:
  StreamCallChecker(const StreamEngine& engine, int rank, const char* call)
      : limits_(engine.limits()),
        network_(engine.network()),
        context_(engine.engine(), engine.devices()),
        checker_(context_, call),
        rank_(rank) {}

  LaunchPlan collective(Call call, int root) {
    const bool one_argument = !call.outputs.given();
    if (one_argument) call.outputs = call.inputs;
    const CollectiveKind kind = call.kind;
    check_rank(checker_.name("root").call, "root", root, checker_.ranks());
    if (call.reduction > Reduction::max) checker_.name("reduction").refuse("is no dp::Reduction");
    const bool from_root = is_from_root(kind);
    const bool reads = !from_root || rank_ == root;
    const bool writes = !is_to_root(kind) || rank_ == root;
    const ArgumentName inputs =
        checker_.name(one_argument ? "tensor" : (from_root ? "source" : "input"));
    const ArgumentName outputs =
        one_argument ? inputs : checker_.name(from_root ? "target" : "output");
    const std::size_t count =
        !call.inputs.given() ? 0 : (reads ? call.inputs : call.outputs).size();
    check_length(count, reads ? inputs : outputs);
    if (reads && writes && call.outputs.given())
      ArgumentChecker::check_rows(call.outputs, count, outputs);

    std::vector<Row> rows;
    rows.reserve(count);
    for (std::size_t i = 0; i < count; ++i) {
      rows.push_back(row_of(kind, {reads ? &call.inputs[i] : nullptr, inputs.of(call.inputs, i)},
                            {writes ? &call.outputs[i] : nullptr, outputs.of(call.outputs, i)}));
      if (network_ != nullptr && call.reduction == Reduction::mean && is_integer(rows[i].dtype)) {
        inputs.of(call.inputs, i)
            .refuse("has integers, whose mean is not supported between machines. Take their sum");
      }
    }
    finish();
    return plan_collective(limits_, network_, kind, call.reduction, root, std::move(rows));
  }

  /// `Messages` holds dp::Message.
  template <class Messages>
  LaunchPlan exchange(CollectiveKind kind, const Messages& sends, const Messages& receives,
                      const char* sends_name, const char* receives_name) {
    const auto check_count = [&](std::size_t count, const char* what, std::size_t most) {
      if (count <= most) return;
      checker_.name(sends_name)
          .refuse("and " + std::string(receives_name) + " have " + std::to_string(count) + what +
                  ", and the most in one call is " + std::to_string(most));
    };
    check_count(sends.size() + receives.size(), " messages",
                network_ != nullptr ? network_->most_messages() : protocol::most_segments);
    const auto side_of = [&](const Messages& list, std::size_t i, const char* argument) {
      const ArgumentName name = checker_.name(argument);
      check_rank(name.call, "peer", list[i].peer, checker_.ranks());
      return Side{&list[i].tensor, kind == CollectiveKind::all_to_all ? name[i] : name};
    };
    std::vector<Row> rows;
    const auto add = [&](const Side& input, const Side& output, int peer) {
      Row& row = rows.emplace_back(row_of(CollectiveKind::send, input, output));
      row.peer = peer;
      row.sending = input.view != nullptr;
    };
    std::deque<Side> to_self;
    for (std::size_t i = 0; i < sends.size(); ++i) {
      const Side side = side_of(sends, i, sends_name);
      sends[i].peer == rank_ ? to_self.push_back(side) : add(side, {}, sends[i].peer);
    }
    const auto refuse_lone = [](const Side& side) {
      side.name.refuse(
          "is a message between this rank and itself, whose other end must be in the same "
          "exchange()");
    };
    for (std::size_t i = 0; i < receives.size(); ++i) {
      const Side side = side_of(receives, i, receives_name);
      const bool from_self = receives[i].peer == rank_;
      if (from_self && to_self.empty()) refuse_lone(side);
      add(from_self ? to_self.front() : Side{}, side, receives[i].peer);
      if (from_self) to_self.pop_front();
    }
    if (!to_self.empty()) refuse_lone(to_self.front());
    finish();
    if (rows.empty()) return {kind, {}};
    if (network_ == nullptr) return plan_exchange(limits_, kind, rows);
    const auto is_local = [&](const Row& row) { return !network_->is_remote(row.peer); };
    check_count(std::count_if(rows.begin(), rows.end(), is_local), " messages within this machine",
                protocol::most_segments);
    return plan_exchange_across_machines(limits_, *network_, kind, rows);
  }

 private:
  struct Side {
    const TensorView* view = nullptr;  ///< Null where this rank has none.
    ArgumentName name{};
  };

  /// Returns a hash of its order in memory. Only a whole tensor may have any order but row-major.
  std::uint64_t check_dense(const Side& side, bool any_order) const {
    const TensorView& view = *side.view;
    checker_.check_on_rank(view, rank_, side.name);
    if (view.elements() == 0) return 0;
    const Order order = any_order ? memory_order(view) : Order{};
    if (region_of(view, order).layout) {
      side.name.refuse("has shape " + to_string(view.shape()) + " and strides " +
                       to_string(view.strides()) + ", and this call takes only " +
                       (any_order ? "tensors without gaps" : "row-major tensors") +
                       ". Pass a contiguous copy, or use dp::Replicator");
    }
    std::uint64_t hash = 0;
    for (const std::size_t d : order) {
      if (view.shape()[d] > 1)
        hash = hash64(hash, static_cast<std::uint64_t>(view.shape()[d]) << 8 | d);
    }
    return hash;
  }

  Row row_of(CollectiveKind kind, const Side& input, const Side& output) {
    const bool any_order = !protocol::has_shares(kind) && kind != CollectiveKind::send;
    // The side that every rank has, and the other one.
    const bool by_output = input.view == nullptr || protocol::has_input_shares(kind);
    const Side& part = by_output ? output : input;
    const Side& other = by_output ? input : output;
    const std::uint64_t order = check_dense(part, any_order);
    const TensorView& view = *part.view;
    if (is_reduction(kind) && !is_reducible(view.dtype()))
      part.name.refuse(irreducible_text(view.dtype()));

    bool in_place = false;
    if (other.view != nullptr) {
      const std::uint64_t shares = protocol::has_shares(kind) ? checker_.ranks() : 1;
      const bool same_order = check_dense(other, any_order) == order;
      check_dtype(*other.view, other.name, view, part.name);
      if (other.view->elements() != shares * view.elements()) {
        other.name.refuse("has " + std::to_string(other.view->elements()) + " elements, where " +
                          std::to_string(shares * view.elements()) + " are expected" +
                          (shares > 1 ? ": " + part.name.text() + "'s for each of " +
                                            std::to_string(shares) + " ranks"
                                      : ""));
      }
      if (!same_order)
        other.name.refuse("lies in memory in another order than " + part.name.text());
      in_place = reinterpret_cast<std::uintptr_t>(view.data()) ==
                 reinterpret_cast<std::uintptr_t>(other.view->data()) +
                     (shares > 1 ? rank_ * view.bytes() : 0);
    }

    using Use = ArgumentChecker::Use;
    if (in_place) {
      // A broadcast's root only reads, so its tensor may be const.
      const bool changes = kind != CollectiveKind::broadcast && kind != CollectiveKind::send;
      if (changes && output.view->read_only())
        output.name.refuse("is a view of const data, and would be written");
      checker_.add(*other.view, other.name,
                   changes && !other.view->read_only() ? Use::write : Use::read);
    } else {
      if (input.view != nullptr) checker_.add(*input.view, input.name, Use::read);
      if (output.view != nullptr) checker_.add(*output.view, output.name, Use::write);
    }
    return {input.view != nullptr ? input.view->data() : nullptr,
            output.view != nullptr ? output.view->data() : nullptr, view.dtype(), view.elements(),
            order};
  }

  void finish() {
    Collective unused{};
    checker_.finish(unused);
  }

  const LaunchLimits& limits_;
  const NetworkLayout* network_;
  CallContext context_;
  ArgumentChecker checker_;
  int rank_;
};

}  // namespace dp::detail
