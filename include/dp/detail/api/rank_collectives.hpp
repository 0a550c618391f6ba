#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "dp/detail/api/make_collective.hpp"
#include "dp/detail/group/matching.hpp"

// Makes Collectives of the calls that the ranks made one by one.

namespace dp::detail {

/// Every matched send and receive, as one transfer for each pair of ranks.
inline Collective exchange_collective(const CallContext& context, const Matching& matching) {
  Collective collective{CollectiveKind::all_to_all, "dp::Rank::exchange"};
  ArgumentChecker checker(context, collective.call);
  const int ranks = checker.ranks();
  TensorList views;
  views.reserve(2 * matching.messages().size());
  // By distance first: then in each run of `ranks` transfers, no rank sends or receives twice.
  std::map<std::pair<int, int>, std::vector<FlatLayout>> transfers;
  for (const Matching::Message& message : matching.messages()) {
    const auto place = [&](const RankCall& call, int rank,
                           const ArgumentName& name) -> const TensorView& {
      const TensorView& view =
          views.emplace_back(call.view_of(*call.common(), context.ranks[rank]));
      checker.check_on_rank(view, rank, name);
      return view;
    };
    const ArgumentName sent = checker.name("the send of ranks")[message.from];
    const ArgumentName received = checker.name("the receive of ranks")[message.to];
    const TensorView& from = place(matching.send(message), message.from, sent);
    const TensorView& to = place(matching.receive(message), message.to, received);
    if (same_elements(from, to)) continue;
    std::vector<FlatLayout>& layouts =
        transfers[{(message.to - message.from + ranks) % ranks, message.from}];
    if (layouts.empty()) layouts = {{message.from, {}}, {message.to, {}}};
    layouts[0].tensors.push_back(checker.add(from, sent, ArgumentChecker::Use::read));
    layouts[1].tensors.push_back(checker.add(to, received, ArgumentChecker::Use::write));
  }
  checker.finish(collective);
  for (auto& [key, layouts] : transfers) add_copies(collective, checker, std::move(layouts));
  return collective;
}

/// Checks one rank's sends and receives against each other, since they may run in different rounds.
inline void check_messages(const CallContext& context, int rank,
                           const std::vector<RankCall>& calls) {
  Collective collective{CollectiveKind::all_to_all, "dp::Rank::exchange"};
  ArgumentChecker checker(context, collective.call);
  std::size_t sends = 0;
  std::multimap<const void*, const TensorView*> to_self;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    const bool sending = calls[i].kind == CollectiveKind::send;
    const TensorView& view = *calls[i].common()->view;
    const ArgumentName name =
        sending ? checker.name("sends")[sends++] : checker.name("receives")[i - sends];
    checker.check_on_rank(view, rank, name);
    if (sending && calls[i].peer == rank) to_self.emplace(view.data(), &view);
    const auto [first, last] = to_self.equal_range(view.data());
    const bool in_place =
        !sending && calls[i].peer == rank && view.elements() != 0 &&
        std::any_of(first, last, [&](const auto& sent) {
          return sent.second->shape() == view.shape() && same_elements(*sent.second, view);
        });
    if (!in_place)
      checker.add(view, name, sending ? ArgumentChecker::Use::read : ArgumentChecker::Use::write);
  }
  checker.finish(collective);
}

/// The collectives with these numbers, coalesced. They differ in nothing but their buffers and
/// dtypes, and a scatter or gather comes alone.
inline Collective matched_collective(const CallContext& context, const Matching& matching,
                                     const std::vector<std::size_t>& numbers) {
  const RankCall& lead = matching.collective(numbers.front(), 0);
  check_rank(lead.call(), "root", lead.peer, matching.ranks());
  TensorLists inputs(context.ranks.size());
  TensorLists outputs(context.ranks.size());
  for (int rank = 0; rank < matching.ranks(); ++rank) {
    for (const std::size_t n : numbers) {
      const RankCall& call = matching.collective(n, rank);
      if (call.rows == 0) continue;
      inputs[rank].push_back(call.view_of(call.input, context.ranks[rank]));
      outputs[rank].push_back(call.view_of(call.output, context.ranks[rank]));
    }
  }
  // A scatter or gather has one tensor on each rank, and its errors name no row.
  const bool root_sends = is_from_root(lead.kind);
  TensorList parts;
  Call call{lead.kind, inputs, outputs, lead.reduction, lead.dim};
  if (is_point_to_point(lead.kind)) {
    for (const TensorList& list : root_sends ? outputs : inputs) parts.push_back(list.front());
    call.inputs = call.outputs = parts;
  }
  if (root_sends) call.inputs = inputs[lead.peer];
  if (is_to_root(lead.kind)) call.outputs = outputs[lead.peer];
  try {
    Collective collective = make_collective(context, call);
    collective.call = lead.call();
    return collective;
  } catch (const InvalidArgument& error) {
    const InvalidArgument::Path& path = error.path();
    const bool of_root = path.name == "source" || path.name == "sources" || path.name == "output" ||
                         (path.name == "outputs" && has_root(lead.kind));
    const int rank = of_root ? lead.peer : path.first;
    const std::string owner = rank < 0 ? "" : "of rank " + std::to_string(rank) + " ";
    throw InvalidArgument(lead.call(), error.argument(), owner + error.problem(), path);
  }
}

}  // namespace dp::detail
