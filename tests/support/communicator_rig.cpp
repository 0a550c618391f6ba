#include "support/communicator_rig.hpp"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <future>
#include <map>
#include <utility>

#include "support/invocation.hpp"

namespace dp::test {
namespace {

bool allows(const std::vector<Transport>& transports, Transport transport) {
  return std::count(transports.begin(), transports.end(), transport) != 0;
}

Routes communicator_routes(const Rig& rig, std::vector<Transport> transports,
                           const Report& report) {
  if (!allows(transports, Transport::staged)) transports.push_back(Transport::staged);
  const Routes all(rig, transports);
  // What NCCL does not take, dp's kernels carry as if there were none.
  transports.erase(std::remove(transports.begin(), transports.end(), Transport::nccl),
                   transports.end());
  Routes own(rig, transports);
  own.nccl = all.nccl && report.versions.nccl >= 22807;
  own.fallbacks = all.fallbacks;
  if (rig.size() == 1) own.fallbacks.clear();
  return own;
}

}  // namespace

/// The streams are made in a row, and right after dp's and NCCL's own. CUDA deals its hardware
/// queues out in turn, and two ranks whose streams shared one would wait for each other.
struct CommunicatorRig::Members {
  Members(const Rig& rig, const Options& options)
      : handles(Communicator::all(rig.devices(), options)) {
    for (Streams& set : streams) {
      for (const Device gpu : rig.devices()) {
        owned.push_back(rig.shared_stream(gpu));
        set.push_back(owned.back().get());
      }
    }
  }

  std::vector<std::shared_ptr<CUstream_st>> owned;
  std::array<Streams, 2> streams;
  std::vector<Communicator> handles;
};

Options CommunicatorRig::options_for(const Rig& rig) {
  Options options = rig.options();
  const std::uint64_t ranks = std::max(rig.size(), 2);
  options.staging_bytes = ranks * ranks * (16 << 10);
  options.copy_engines = options.transports == std::vector{Transport::staged};
  // A test that is stuck fails, and the others go on.
  if (!rig.machine()) options.caller_timeout = std::chrono::seconds(20);
  return options;
}

CommunicatorRig::CommunicatorRig(Rig& rig) : CommunicatorRig(rig, options_for(rig), true) {}
CommunicatorRig::CommunicatorRig(Rig& rig, const Options& options)
    : CommunicatorRig(rig, options, false) {}

CommunicatorRig::CommunicatorRig(Rig& rig, Options options, bool shared)
    : rig_(rig),
      options_(std::move(options)),
      members_([&] {
        std::shared_ptr<void> own;
        std::shared_ptr<void>& kept = shared && !rig.machine() ? rig.kept("Communicator") : own;
        if (!kept) kept = std::make_shared<Members>(rig, options_);
        return std::static_pointer_cast<const Members>(kept);
      }()),
      routes_(communicator_routes(rig, options_.transports, handles()[0].report())) {
  for (const Communicator& each : handles()) before_.push_back(each.report());
  expect_construction(before_[0], routes_);
}

const std::vector<Communicator>& CommunicatorRig::handles() const { return members_->handles; }
const Streams& CommunicatorRig::streams(int set) const { return members_->streams.at(set); }

void CommunicatorRig::or_abort(const std::function<void()>& step) const {
  try {
    step();
  } catch (...) {
    for (const Communicator& each : handles()) each.abort("the test has failed");
    throw;
  }
}

void CommunicatorRig::queue(const Calls& calls, int set) const {
  or_abort([&] {
    for (const Communicator& each : handles()) calls(each, streams(set)[each.rank()]);
  });
}

void CommunicatorRig::wait() const {
  for (const int set : {0, 1}) {
    queue([](const Communicator& each, Stream stream) { each.synchronize(stream); }, set);
  }
}

void CommunicatorRig::run_on_threads(const Calls& calls) const {
  std::vector<std::future<void>> threads;
  queue([&](const Communicator& each, Stream stream) {
    threads.push_back(std::async(std::launch::async, [this, &calls, each, stream] {
      or_abort([&] {
        calls(each, stream);
        each.synchronize();
      });
    }));
  });
  for (std::future<void>& thread : threads) thread.get();
}

CommunicatorRig::Calls CommunicatorRig::capture(const Calls& calls) const {
  std::vector<Replay> graphs;
  queue([&](const Communicator& each, Stream stream) {
    graphs.push_back(rig_.platform().capture(each.device(), stream, [&] { calls(each, stream); }));
  });
  return [graphs](const Communicator& each, Stream stream) { graphs[each.rank()](stream); };
}

CommunicatorRig::Calls CommunicatorRig::joined(const Steps& steps) {
  return [steps](const Communicator& each, Stream stream) {
    for (const Calls& step : steps) step(each, stream);
  };
}

void CommunicatorRig::run(const Steps& steps, Form form) const {
  const Steps launches = form == Form::graph ? Steps{capture(joined(steps))} : steps;
  for (const Calls& step : launches) queue(step);
  wait();
}

Spec CommunicatorRig::spec(Op op, Size size, DType dtype) const {
  const std::int64_t ranks = rig_.size();
  const bool gathers = op == Op::gather || op == Op::all_gather;
  const std::array<std::int64_t, 3> share_bytes{40, gathers ? 1100 : 3000 / ranks, 28000 / ranks};
  const std::int64_t share =
      share_bytes.at(static_cast<std::size_t>(size)) / static_cast<std::int64_t>(size_of(dtype));
  Spec made{op, {{dtype, {ranks * (share | 1)}}}};
  made.names_root = true;
  return made;
}

bool CommunicatorRig::suits_nccl(const Spec& spec, DType dtype) const {
  if (!routes_.nccl || is_point_to_point(spec.op)) return false;
  return !is_reduction(spec.op) ||
         (!options_.repeatable && dtype >= DType::float16 &&
          (spec.reduction == Reduction::sum || spec.reduction == Reduction::mean));
}

bool CommunicatorRig::uses_copies() const {
  // More ranks leave the rig's small bucket no room for their pieces.
  bool alone = options_.copy_engines && !routes_.nccl && size() > 1 && size() <= 10;
  for (int a = 0; a < size(); ++a) {
    for (int b = 0; b < a; ++b) alone = alone && !are_linked(before_[0], options_, a, b);
  }
  return alone;
}

std::string CommunicatorRig::route_of(const Spec& spec, Form form) const {
  const auto& [dtype, shape] = spec.tensors.at(0);
  const bool splits = spec.op == Op::scatter || spec.op == Op::reduce_scatter;
  const bool joins = spec.op == Op::gather || spec.op == Op::all_gather;
  const std::uint64_t shares = splits || joins ? size() : 1;
  std::uint64_t share = size_of(dtype);
  for (const std::int64_t extent : shape) share *= extent;
  // Shares travel in units of 16 bytes, and what suits NCCL is cut into buckets.
  share = (share / shares + 15) / 16 * 16;
  const bool suits = suits_nccl(spec, dtype);
  if (suits) share = std::min(share, options_.bucket_bytes / shares / 16 * 16);
  const std::uint64_t most_packets = std::min<std::uint64_t>(16 << 10, options_.bucket_bytes / 8);
  if (share * (splits ? shares : 1) <= most_packets) return "packets";
  if (uses_copies() && 4 * share * shares > options_.bucket_bytes && form != Form::graph)
    return "copies";
  const bool large = 2 * share * shares > options_.bucket_bytes;
  return suits && large && form != Form::graph ? "nccl" : "pieces";
}

void CommunicatorRig::check(Spec spec, Form form) {
  const bool list = spec.tensors.size() > 1;
  const std::string route = list ? "" : route_of(spec, form);
  ByNccl nccl = route == "nccl" ? ByNccl::some : ByNccl::none;
  for (const TensorSpec& tensor : spec.tensors) {
    if (list && form != Form::graph && suits_nccl(spec, tensor.dtype)) nccl = ByNccl::maybe;
  }
  // dp's own routes must give the bits of a reduction in rank order.
  spec.rounding = nccl == ByNccl::none;
  spec.names_root = true;
  INFO(to_string(spec) << ", form " << static_cast<int>(form));
  const CheckedOperation checked(rig_, spec);
  const Invocation call = checked.invocation();
  run(
      [&](const Communicator& each, Stream stream) {
        form == Form::prepared ? call.prepare(each).enqueue(stream) : call.enqueue(each, stream);
      },
      form);
  CHECK(checked.errors(!spec.rounding && is_reduction(spec.op) &&
                       spec.reduction == Reduction::mean) == "");
  expect(checked.traffic(), nccl);
  CHECK(before_.back().last_operation == name_of(spec.op));
  if (!list) CHECK(before_.back().last_route == route);
}

void CommunicatorRig::expect(const Traffic& traffic, ByNccl nccl) {
  std::vector<Report> after;
  std::string wrong;
  for (const Communicator& each : handles()) {
    after.push_back(each.report());
    wrong += outside("operations", after.back().operations - before_[each.rank()].operations,
                     traffic.operations);
  }
  const Report& now = after[0];
  const auto carried = [&](Transport transport) {
    return now[transport].bytes - before_[0][transport].bytes;
  };
  bool all_linked = true;
  for (int a = 0; a < size(); ++a) {
    for (int b = 0; b < a; ++b) all_linked = all_linked && are_linked(now, options_, a, b);
  }
  const std::uint64_t most = traffic.between_ranks.most;
  const std::uint64_t by_nccl = carried(Transport::nccl);
  const std::uint64_t p2p = carried(Transport::p2p);
  const std::uint64_t staged = carried(Transport::staged);
  wrong += outside("bytes between ranks", by_nccl + p2p + staged, traffic.between_ranks) +
           outside("NCCL's bytes", by_nccl,
                   {nccl == ByNccl::some ? 1U : 0U, nccl == ByNccl::none ? 0 : most}) +
           outside("P2P's bytes", p2p, {0, routes_.p2p ? most : 0}) +
           outside("staged bytes", staged, {0, all_linked ? 0 : most}) +
           outside("fallbacks", now.fallback_count - before_[0].fallback_count, 0);
  INFO("latest fallback: " << (now.fallbacks.empty() ? "none" : now.fallbacks.back().reason));
  CHECK(wrong == "");
  before_ = std::move(after);
}

bool are_linked(const Report& report, const Options& options, int a, int b) {
  const std::optional<LinkReport> link = report.link(report.ranks.at(a), report.ranks.at(b));
  return allows(options.transports, Transport::p2p) && (!link || link->state == LinkState::open);
}

void for_each_communicator(const std::function<void(CommunicatorRig&)>& body, Coverage coverage) {
  std::vector<Case> list = cases(coverage);
  if (list.empty()) SKIP("There is no GPU.");
  std::map<std::vector<Transport>, std::size_t> machines;
  const bool sharded = is_quick() && !on_real_gpus();
  for (Case& which : list) {
    if (sharded) which.shard = machines[which.transports]++;
  }
  for (Case& which : list) {
    const bool forced = which.transports == Options().transports;
    if (which.transports == std::vector{Transport::p2p} && !forced) continue;
    if (sharded) which.shards = machines[which.transports];
    INFO(to_string(which));
    Rig rig(which);
    try {
      CommunicatorRig ranks(rig);
      body(ranks);
    } catch (const std::exception& error) {
      // A failure is final, so later tests need another Communicator.
      if (!rig.machine()) rig.kept("Communicator").reset();
      FAIL_CHECK(error.what());
    }
    rig.finish();
  }
}

}  // namespace dp::test
