#include <catch2/catch_test_macros.hpp>

#include "dp/replicator.hpp"
#include "support/exercise.hpp"
#include "support/routes.hpp"

namespace dp::test {
namespace {

/// Each rank's only tensor.
TensorList singles(const TensorLists& lists) {
  TensorList list;
  for (const TensorList& own : lists) list.push_back(own.at(0));
  return list;
}

}  // namespace

void Exercise::run(Replicator& r, const Streams& streams) const {
  const TensorLists from = views(sources_);
  const TensorLists to = views(targets_);
  const bool list = spec_.forms.size() > 1;
  const Reduction how = spec_.reduction;
  const int dim = spec_.dim;
  switch (spec_.op) {
    case Op::broadcast:
      return list ? r.broadcast(from[0], to, streams)
                  : r.broadcast(from[0][0], singles(to), streams);
    case Op::scatter:
      return r.scatter(from[0][0], singles(to), dim, streams);
    case Op::gather:
      return r.gather(singles(from), to[0][0], dim, streams);
    case Op::all_gather:
      return list ? r.all_gather(from, to, dim, streams)
                  : r.all_gather(singles(from), singles(to), dim, streams);
    case Op::reduce:
      return list ? r.reduce(from, to[0], how, streams)
                  : r.reduce(singles(from), to[0][0], how, streams);
    case Op::all_reduce:
      if (spec_.in_place) {
        return list ? r.all_reduce(to, how, streams) : r.all_reduce(singles(to), how, streams);
      }
      return list ? r.all_reduce(from, to, how, streams)
                  : r.all_reduce(singles(from), singles(to), how, streams);
    case Op::reduce_scatter:
      return list ? r.reduce_scatter(from, to, how, dim, streams)
                  : r.reduce_scatter(singles(from), singles(to), how, dim, streams);
  }
}

Operation Exercise::prepare(Replicator& r) const {
  const TensorLists from = views(sources_);
  const TensorLists to = views(targets_);
  const bool list = spec_.forms.size() > 1;
  const Reduction how = spec_.reduction;
  const int dim = spec_.dim;
  switch (spec_.op) {
    case Op::broadcast:
      return list ? r.prepare_broadcast(from[0], to) : r.prepare_broadcast(from[0][0], singles(to));
    case Op::scatter:
      return r.prepare_scatter(from[0][0], singles(to), dim);
    case Op::gather:
      return r.prepare_gather(singles(from), to[0][0], dim);
    case Op::all_gather:
      return list ? r.prepare_all_gather(from, to, dim)
                  : r.prepare_all_gather(singles(from), singles(to), dim);
    case Op::reduce:
      return list ? r.prepare_reduce(from, to[0], how)
                  : r.prepare_reduce(singles(from), to[0][0], how);
    case Op::all_reduce:
      // In place, a list is spelt with outputs that are the inputs.
      if (list) return r.prepare_all_reduce(from, to, how);
      return spec_.in_place ? r.prepare_all_reduce(singles(to), how)
                            : r.prepare_all_reduce(singles(from), singles(to), how);
    case Op::reduce_scatter:
      break;
  }
  return list ? r.prepare_reduce_scatter(from, to, how, dim)
              : r.prepare_reduce_scatter(singles(from), singles(to), how, dim);
}

Traffic Exercise::traffic() const {
  const bool host = has_root(spec_.op) && spec_.root == Spec::host;
  const std::uint64_t ranks = rig_->size();
  std::uint64_t whole = 0;
  const bool joined = spec_.op == Op::gather || spec_.op == Op::all_gather;
  for (const Slot& slot : (joined ? targets_ : sources_)[0]) whole += slot.buffer.bytes();
  const std::uint64_t kept = spec_.in_place ? 0 : 1;

  if (spec_.op == Op::scatter || spec_.op == Op::gather) {
    if (host) return {0, whole, 0};
    const std::uint64_t own = views(joined ? sources_ : targets_)[root_][0].bytes();
    return {whole - own, 0, own * kept, true};
  }
  if (!reduces(spec_.op)) return {whole * (ranks - 1), 0, whole * kept};
  Traffic reduced = reduction_traffic(ranks, whole);
  reduced.host = host ? whole : 0;
  return reduced;
}

bool Exercise::possible() const {
  const Traffic once = traffic();
  return !once.star || once.between_ranks.most == 0 ||
         Routes(*rig_, rig_->which().transports, true, rig_->replicator().report().links).joined;
}

void Exercise::expect(Meter& meter, std::uint64_t runs) const {
  if (spec_.op == Op::broadcast && spec_.root == Spec::host) {
    meter.expect_broadcast(Device::host(), traffic().local.most, runs);
    return;
  }
  Traffic all = traffic();
  for (Amount* amount : {&all.between_ranks, &all.host, &all.local}) {
    *amount = {amount->least * runs, amount->most * runs};
  }
  all.operations = runs;
  meter.expect(all);
}

void check(Rig& rig, const Spec& spec) {
  if (!rig.takes_turn()) return;
  INFO(to_string(spec));
  const Exercise exercise(rig, spec);
  Meter meter(rig);
  if (!exercise.possible()) {
    CHECK_THROWS_AS(exercise.run(rig.replicator()), TransferError);
    CHECK(exercise.changes() == "");
    meter.expect_nothing();
    return;
  }
  CHECK_NOTHROW(exercise.run(rig.replicator()));
  CHECK(exercise.errors() == "");
  exercise.expect(meter);
}

std::vector<Exercise> every_exercise(Rig& rig, const Spec& like) {
  std::vector<Exercise> list;
  for (const Op op : all_ops) {
    for (const bool in_place : {false, true}) {
      Spec spec = like;
      spec.op = op;
      spec.in_place = in_place;
      if (op == Op::scatter || op == Op::gather) spec.forms.resize(1);
      if (spec.root == Spec::host && (in_place || !has_root(op))) continue;
      if (!rig.takes_turn()) continue;
      list.emplace_back(rig, spec);
      if (!list.back().possible()) list.pop_back();
    }
  }
  return list;
}

}  // namespace dp::test
