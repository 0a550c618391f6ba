#include "support/invocation.hpp"

#include "dp/replicator.hpp"

namespace dp::test {
namespace {

// For the operations that take lists too. `PerRank` has a tensor or a list for each rank.

template <class PerRank>
void run_with(Replicator& r, const Invocation& call, const PerRank& from, const PerRank& to,
              const Streams& streams) {
  const Reduction how = call.reduction;
  if (call.op == Op::broadcast) return r.broadcast(from[0], to, streams);
  if (call.op == Op::all_gather) return r.all_gather(from, to, call.dim, streams);
  if (call.op == Op::reduce) return r.reduce(from, to[0], how, streams);
  if (call.op == Op::reduce_scatter) return r.reduce_scatter(from, to, how, call.dim, streams);
  return call.one_argument ? r.all_reduce(to, how, streams) : r.all_reduce(from, to, how, streams);
}

template <class PerRank>
Operation prepare_with(Replicator& r, const Invocation& call, const PerRank& from,
                       const PerRank& to) {
  const Reduction how = call.reduction;
  if (call.op == Op::broadcast) return r.prepare_broadcast(from[0], to);
  if (call.op == Op::all_gather) return r.prepare_all_gather(from, to, call.dim);
  if (call.op == Op::reduce) return r.prepare_reduce(from, to[0], how);
  if (call.op == Op::reduce_scatter) return r.prepare_reduce_scatter(from, to, how, call.dim);
  return call.one_argument ? r.prepare_all_reduce(to, how) : r.prepare_all_reduce(from, to, how);
}

}  // namespace

TensorList singles(const TensorLists& lists) {
  TensorList list;
  for (const TensorList& own : lists) list.push_back(own.at(0));
  return list;
}

void Invocation::run(Replicator& replicator, const Streams& streams) const {
  if (op == Op::scatter) return replicator.scatter(from[0][0], singles(to), dim, streams);
  if (op == Op::gather) return replicator.gather(singles(from), to[0][0], dim, streams);
  return list ? run_with(replicator, *this, from, to, streams)
              : run_with(replicator, *this, singles(from), singles(to), streams);
}

Operation Invocation::prepare(Replicator& replicator) const {
  if (op == Op::scatter) return replicator.prepare_scatter(from[0][0], singles(to), dim);
  if (op == Op::gather) return replicator.prepare_gather(singles(from), to[0][0], dim);
  return list ? prepare_with(replicator, *this, from, to)
              : prepare_with(replicator, *this, singles(from), singles(to));
}

}  // namespace dp::test
