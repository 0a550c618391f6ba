// Which route carries a Communicator's call, what report() says of it, and which bits it gives.

#include <limits>
#include <map>

#include "dp/sim.hpp"
#include "suite/common.hpp"
#include "support/communicator_rig.hpp"
#include "support/invocation.hpp"

namespace dp::test::communicator_routes {

/// Checks an all-reduce of this many bytes, and gives its route.
static std::string route_for(CommunicatorRig& ranks, std::int64_t bytes, Form form = Form::direct) {
  ranks.check({Op::all_reduce, {{DType::float32, {bytes / 4}}}}, form);
  return ranks.handles()[0].report().last_route;
}

/// CHECKs that each share of an all-gather goes over the link between two ranks if they have one,
/// and otherwise through the host. It returns the pairs that have one, in either order.
static std::uint64_t check_links(CommunicatorRig& ranks) {
  std::uint64_t linked = 0;
  for (const Size size : {Size::small, Size::medium}) {
    const Spec spec = ranks.spec(Op::all_gather, size, DType::uint8);
    const Report before = ranks.handles()[0].report();
    ranks.check(spec, Form::graph);
    const Report after = ranks.handles()[0].report();
    linked = 0;
    for (int a = 0; a < ranks.size(); ++a) {
      for (int b = 0; b < a; ++b) linked += are_linked(after, ranks.options(), a, b) ? 2 : 0;
    }
    const std::uint64_t count = ranks.size();
    const std::uint64_t share = spec.tensors[0].shape[0] / count;
    CHECK(after[Transport::p2p].bytes - before[Transport::p2p].bytes == linked * share);
    CHECK(after[Transport::staged].bytes - before[Transport::staged].bytes ==
          (count * (count - 1) - linked) * share);
  }
  return linked;
}

TEST_CASE("a Communicator chooses the route by size", "[suite][communicator]") {
  for_each_communicator(
      [](CommunicatorRig& ranks) {
        CHECK(route_for(ranks, 0) == "packets");
        CHECK(route_for(ranks, bucket / 8) == "packets");
        CHECK(route_for(ranks, bucket / 8 + 4) == "pieces");
        CHECK(route_for(ranks, bucket / 4) == "pieces");
        const std::string own = ranks.uses_copies() ? "copies" : "pieces";
        CHECK(route_for(ranks, bucket / 4 + 4) == own);
        CHECK(route_for(ranks, bucket / 2) == own);
        CHECK(route_for(ranks, bucket / 2 + 4) == (ranks.routes().nccl ? "nccl" : own));
        CHECK(route_for(ranks, bucket / 2 + 4, Form::graph) == "pieces");
        CHECK((check_links(ranks) > 0) == ranks.routes().p2p);

        const Report report = ranks.handles().back().report();
        CHECK(report.ranks == std::vector<Device>(ranks.rig().devices()));
        CHECK(report[Transport::nccl].available == ranks.routes().nccl);
        CHECK(report[Transport::staged].available);
        CHECK(report.verified_operations == report.operations);
      },
      Coverage::every);
}

TEST_CASE("a Communicator divides large calls among its blocks", "[suite][communicator]") {
  for_each_communicator([](CommunicatorRig& shared) {
    Rig& rig = shared.rig();
    if (rig.machine() && !rig.next_is_in_shard()) return;
    Options options = shared.options();
    // A simulated machine would take long over the default sizes. These cut a call in the same way.
    options.bucket_bytes = rig.machine() ? 256 << 10 : Options().bucket_bytes;
    options.staging_bytes = rig.machine() ? 8 << 20 : Options().staging_bytes;
    CommunicatorRig ranks(rig, options);
    CHECK(route_for(ranks, 16 << 10) == "packets");
    CHECK(route_for(ranks, (16 << 10) + 4) == "pieces");
    // These are more than half a bucket.
    const auto share = static_cast<std::int64_t>(options.bucket_bytes / 7 / ranks.size() | 1);
    for (const Op op : all_ops) {
      if (!ranks.routes().nccl && op != Op::all_reduce && op != Op::gather) continue;
      ranks.check({op, {{DType::float32, {ranks.size() * share}}}, 1, 0, {}, {}, has_root(op)});
    }
    const Report report = ranks.handles()[0].report();
    CHECK(report.staging_bytes <= options.staging_bytes * 9 / 8);
    CHECK(report.scratch_bytes <= options.bucket_bytes + 2 * options.staging_bytes / ranks.size());
  });
}

TEST_CASE("a Communicator mixes links and the host within the peer cap",
          "[machines][communicator]") {
  for (const int cap : {0, 2, 8}) {
    CAPTURE(cap);
    Rig rig{sim::Machine("pcie-x10", cap)};
    {
      Options options = CommunicatorRig::options_for(rig);
      options.transports = {Transport::p2p};
      options.peer_cap = cap;
      options.avoid_links = {{0, 1}};
      CommunicatorRig ranks(rig, options);
      std::uint64_t slots = 0;
      for (const sim::Gauge& peers : rig.machine()->statistics().peers) {
        CHECK(peers.peak <= static_cast<std::uint64_t>(cap));
        slots += peers.live;
      }
      // Where not all pairs fit, dp takes at most four slots on each GPU.
      CHECK(slots >= std::uint64_t{9} * std::min(cap, 4));
      CHECK(check_links(ranks) == slots);
      CHECK_FALSE(rig.machine()->peer_enabled(0, 1));
      ranks.check(ranks.spec(Op::all_reduce, Size::large));
    }
    rig.finish();
  }
}

TEST_CASE("dp's own routes give the same bits for any input", "[suite][communicator]") {
  constexpr std::int64_t slice_bytes = bucket / 8;
  // By the number of ranks and the variant, from the first machine and transports to run it.
  std::map<std::pair<int, int>, Bytes> results;
  for_each_communicator([&](CommunicatorRig& ranks) {
    int variant = 0;
    for (const DType dtype :
         {DType::float8_e5m2, DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
      for (const Reduction reduction : all_reductions) {
        ++variant;
        if (!ranks.rig().next_is_in_shard()) continue;
        INFO(to_string(reduction) << " of " << to_string(dtype));
        const auto slice = slice_bytes / static_cast<std::int64_t>(size_of(dtype));
        const std::vector<Buffer> inputs = ranks.rig().buffers(dtype, {2, slice});
        const std::vector<Buffer> whole = ranks.rig().buffers(dtype, {2, slice});
        const std::vector<Buffer> sliced = ranks.rig().buffers(dtype, {2, slice});
        // Random bits have NaNs, infinities and subnormal numbers among them.
        for (int rank = 0; rank < ranks.size(); ++rank) {
          inputs[rank].write(random_bytes(2 * slice_bytes, 100 * variant + rank));
        }
        ranks.run([&](const Communicator& each, Stream stream) {
          each.all_reduce(inputs[each.rank()], whole[each.rank()], reduction, stream);
        });
        CHECK(ranks.handles()[0].report().last_route == "pieces");
        for (const int row : {0, 1}) {
          ranks.run([&](const Communicator& each, Stream stream) {
            each.all_reduce(inputs[each.rank()].narrow(0, row, 1),
                            sliced[each.rank()].narrow(0, row, 1), reduction, stream);
          });
        }
        CHECK(ranks.handles()[0].report().last_route == "packets");
        const Bytes& first =
            results.try_emplace({ranks.size(), variant}, whole[0].read()).first->second;
        for (int rank = 0; rank < ranks.size(); ++rank) {
          CHECK(whole[rank].differs_from(first) + sliced[rank].differs_from(first) == "");
        }
        Traffic traffic = reduction_traffic(ranks.size(), 4 * slice_bytes);
        traffic.operations = 3;
        ranks.expect(traffic);
      }
    }
  });
}

/// Runs `body` where the Communicator has NCCL, and SKIPs if that is nowhere.
static void with_nccl(const std::function<void(CommunicatorRig&)>& body) {
  bool ran = false;
  for_each_communicator([&](CommunicatorRig& ranks) {
    if (!ranks.routes().nccl) return;
    ran = true;
    body(ranks);
  });
  if (!ran) SKIP("No Communicator has NCCL here.");
}

TEST_CASE("NCCL carries a Communicator's lists, and sums that round", "[suite][communicator]") {
  with_nccl([](CommunicatorRig& ranks) {
    Spec spec{Op::all_reduce, std::vector<TensorSpec>(30, {DType::float32, {61}})};
    spec.rounding = true;
    spec.in_place = true;
    const CheckedOperation checked(ranks.rig(), spec);
    const Invocation call = checked.invocation();
    ranks.run([&](const Communicator& each, Stream stream) { call.enqueue(each, stream); });
    CHECK(checked.errors(true) == "");
    // A Replicator counts the same.
    ranks.expect({std::uint64_t{2} * (ranks.size() - 1) * 30 * 61 * 4}, ByNccl::some);
  });
}

TEST_CASE("a Communicator does not blame NCCL for sums that are not finite",
          "[suite][communicator]") {
  with_nccl([](CommunicatorRig& ranks) {
    const std::vector<Buffer> tensors = ranks.rig().buffers(DType::float16, {bucket / 2});
    std::vector<Bytes> inputs;
    for (const Buffer& tensor : tensors) {
      std::vector<double> numbers(bucket / 2, 1);
      numbers[5] = 60000;
      if (inputs.empty()) numbers.back() = std::numeric_limits<double>::quiet_NaN();
      tensor.write(inputs.emplace_back(encode(DType::float16, numbers)));
    }
    ranks.run([&](const Communicator& each, Stream stream) {
      each.all_reduce(tensors[each.rank()], stream);
    });
    const Bytes sum = reduce(inputs, DType::float16, Reduction::sum);
    for (const Buffer& tensor : tensors) {
      CHECK(difference(tensor.read(), sum, DType::float16, 0) == "");
    }
    ranks.expect(reduction_traffic(ranks.size(), bucket), ByNccl::maybe);
    CHECK(route_for(ranks, bucket) == "nccl");
  });
}

TEST_CASE("repeatable keeps reductions off NCCL, and verify_every leaves its results unchecked",
          "[suite][communicator]") {
  with_nccl([](CommunicatorRig& shared) {
    for (const bool repeatable : {true, false}) {
      Options options = shared.options();
      options.repeatable = repeatable;
      options.verify_every = repeatable ? 100 : 0;
      CommunicatorRig ranks(shared.rig(), options);
      for (const Op op : {Op::reduce, Op::all_reduce, Op::reduce_scatter, Op::broadcast}) {
        ranks.check(ranks.spec(op, Size::large));
        const Report report = ranks.handles()[0].report();
        CHECK((report.last_route == "nccl") == (op == Op::broadcast || !repeatable));
        CHECK(report.verified_operations == (repeatable ? report.operations : 0));
      }
    }
  });
}

TEST_CASE("a Communicator does without NCCL once only some ranks replay a large call",
          "[suite][communicator]") {
  with_nccl([](CommunicatorRig& shared) {
    CommunicatorRig ranks(shared.rig(), shared.options());
    const CheckedOperation checked(ranks.rig(), ranks.spec(Op::all_reduce, Size::large));
    const Invocation call = checked.invocation();
    const CommunicatorRig::Calls direct = [&](const Communicator& each, Stream stream) {
      call.enqueue(each, stream);
    };
    const CommunicatorRig::Calls replay = ranks.capture(direct);
    for (const int replaying : {ranks.size() - 1, -1}) {
      checked.refill();
      ranks.run([&](const Communicator& each, Stream stream) {
        (each.rank() == replaying ? replay : direct)(each, stream);
      });
      CHECK(checked.errors(false) == "");
    }
    const Report report = ranks.handles()[0].report();
    CHECK(report.last_route == "pieces");
    CHECK(report[Transport::nccl].bytes == 0);
    CHECK_FALSE(report[Transport::nccl].available);
    // NCCL is not at fault, so other Communicators keep it.
    CHECK(route_for(shared, bucket) == "nccl");
  });
}

}  // namespace dp::test::communicator_routes
