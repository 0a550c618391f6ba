#include "dp/replicator.hpp"
#include "faults/trial.hpp"

namespace dp::test {
namespace {

TensorList first_of_each(const TensorLists& lists) {
  TensorList list;
  for (const TensorList& own : lists) list.push_back(own.at(0));
  return list;
}

/// The operations that have a list form too. Returns an empty Operation unless it is to prepare.
template <class PerRank>
Operation call_with(Replicator& r, const Trial::Call& call, const PerRank& from, const PerRank& to,
                    const Streams& streams) {
  const Reduction how = call.reduction;
  if (call.style == Trial::Style::plain) {
    if (call.op == Op::broadcast) r.broadcast(from[0], to, streams);
    if (call.op == Op::all_gather) r.all_gather(from, to, call.dim, streams);
    if (call.op == Op::reduce) r.reduce(from, to[0], how, streams);
    if (call.op == Op::all_reduce && call.in_place) r.all_reduce(to, how, streams);
    if (call.op == Op::all_reduce && !call.in_place) r.all_reduce(from, to, how, streams);
    if (call.op == Op::reduce_scatter) r.reduce_scatter(from, to, how, call.dim, streams);
    return {};
  }
  if (call.op == Op::broadcast) return r.prepare_broadcast(from[0], to);
  if (call.op == Op::all_gather) return r.prepare_all_gather(from, to, call.dim);
  if (call.op == Op::reduce) return r.prepare_reduce(from, to[0], how);
  if (call.op == Op::reduce_scatter) return r.prepare_reduce_scatter(from, to, how, call.dim);
  return call.in_place ? r.prepare_all_reduce(to, how) : r.prepare_all_reduce(from, to, how);
}

}  // namespace

void Trial::run(Replicator& replicator, const Streams& streams) {
  if (call_.style == Style::allocating) return run_allocating(replicator, streams);
  const TensorLists from_lists = views(sources_);
  const TensorLists to_lists = views(targets_);
  const TensorList from = first_of_each(from_lists);
  const TensorList to = first_of_each(to_lists);
  const bool plain = call_.style == Style::plain;
  Operation operation;
  if (call_.op == Op::scatter) {
    if (plain) return replicator.scatter(from[0], to, call_.dim, streams);
    operation = replicator.prepare_scatter(from[0], to, call_.dim);
  } else if (call_.op == Op::gather) {
    if (plain) return replicator.gather(from, to[0], call_.dim, streams);
    operation = replicator.prepare_gather(from, to[0], call_.dim);
  } else {
    operation = call_.list ? call_with(replicator, call_, from_lists, to_lists, streams)
                           : call_with(replicator, call_, from, to, streams);
  }
  if (call_.style == Style::prepared) operation.run(streams);
  if (call_.style == Style::started) operation.start(streams).wait();
}

void Trial::run_allocating(Replicator& replicator, const Streams& streams) {
  const TensorLists from = views(sources_);
  if (call_.list) {
    allocated_ = replicator.broadcast(from[0], streams);
    return;
  }
  std::vector<Tensor> results;
  if (call_.op == Op::broadcast) {
    results = replicator.broadcast(from[0][0], streams);
  } else if (call_.op == Op::scatter) {
    Split split(call_.dim);
    for (const std::vector<Argument>& list : targets_) {
      const Buffer& part = list[0].buffer;
      split.sizes.push_back(part.shape()[part.dimension("Trial", call_.dim)]);
    }
    results = replicator.scatter(from[0][0], split, streams);
  } else {
    const Device home = targets_[0][0].buffer.device();
    results = {replicator.gather(first_of_each(from), home, call_.dim, streams)};
  }
  allocated_.clear();
  for (const Tensor& result : results) allocated_.push_back({result});
}

}  // namespace dp::test
