// Routes that use several trees at once: over NVLinks, and along the rails between bridged groups.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <map>
#include <random>

#include "dp/detail/planning/rails.hpp"
#include "dp/detail/planning/tree_packer.hpp"
#include "dp/replicator.hpp"
#include "dp/sim.hpp"
#include "support/checked_operation.hpp"

namespace dp::test {
namespace {

using detail::Forest;
using detail::Router;
using detail::TreePacker;

Router router_of(const sim::Description& machine) {
  detail::Rates rates;
  for (const std::vector<Link>& row : machine.topology.links) {
    rates.emplace_back();
    for (const Link& link : row)
      rates.back().push_back(link.capable ? detail::nominal_rate(link) : 0);
  }
  return Router(rates);
}

/// Pairs with NVLink bridges, and `between` from one pair to another.
sim::Description bridged_pairs(int pairs, Link between) {
  sim::Description machine = sim::uniform(2 * pairs, between);
  for (int gpu = 0; gpu < 2 * pairs; gpu += 2)
    machine.connect(gpu, gpu + 1, {LinkKind::nvlink, 4, true});
  return machine;
}

sim::Description machine_with_nvlinks(const std::string& name) {
  if (name == "pairs") return bridged_pairs(2, {LinkKind::node, 0, true});
  if (name == "closed pairs") return bridged_pairs(3, {LinkKind::node, 0, false});
  if (name == "switch") return sim::uniform(5, {LinkKind::nvswitch, 12, true});
  return sim::preset(name);
}

/// Whether it reaches every rank once, over links that exist, and each sender before it sends.
bool spans(const detail::Tree& tree, int root, const Router& router) {
  std::vector<bool> reached(router.ranks());
  reached[root] = true;
  for (const detail::Hop& hop : tree) {
    if (!reached[hop.from] || reached[hop.to] || hop.staged == router.has_link(hop.from, hop.to))
      return false;
    reached[hop.to] = true;
  }
  return static_cast<int>(tree.size()) == router.ranks() - 1;
}

Forest packed(const Router& router, int root, std::size_t chunks) {
  return TreePacker::of(router).value().pack(
      std::vector<TreePacker::Source>(chunks, {root, 1 << 20}), TreePacker::Order::by_start);
}

Options with_own_routes(const Rig& rig) {
  Options options = rig.options();
  options.transports = {Transport::p2p, Transport::staged};
  options.bucket_bytes = 64 << 10;
  options.prove = false;
  return options;
}

/// Just too large for the routes of small transfers.
Spec just_large(Op op, int ranks) {
  return {op, {{DType::int64, {op == Op::all_gather ? 33'000 * ranks : 33'000}}}, 1};
}

}  // namespace

TEST_CASE("packed trees span any NVLink graph, within their window", "[unit][planning]") {
  std::mt19937 random(4);
  for (int trial = 0; trial < 200; ++trial) {
    CAPTURE(trial);
    const int ranks = 3 + trial % 9;
    const bool switched = trial % 4 == 0;
    sim::Description machine = sim::uniform(
        ranks, switched ? Link{LinkKind::nvswitch, 18, true} : Link{LinkKind::phb, 0, true});
    for (int gpu = 1; gpu < ranks && !switched; ++gpu) {
      for (int i = 0; i < 2; ++i) {
        machine.connect(gpu, static_cast<int>(random() % gpu),
                        {LinkKind::nvlink, 1 + static_cast<int>(random() % 3), true});
      }
    }
    const Router router = router_of(machine);
    std::vector<TreePacker::Source> sources(1 + random() % 80);
    for (auto& each : sources)
      each = {static_cast<int>(random() % ranks), 1 + random() % (256U << trial % 13)};
    const std::size_t window = 1 + random() % 12;
    const auto order = trial % 3 != 0 ? TreePacker::Order::by_end : TreePacker::Order::by_start;
    const Forest forest = TreePacker::of(router).value().pack(sources, order, window);
    bool all_span = true;
    for (std::size_t i = 0; i < sources.size(); ++i)
      all_span = all_span && spans(forest.trees[i], sources[i].root, router);
    CHECK(all_span);

    std::map<std::size_t, int> under_way;
    std::size_t most = 0;
    for (const std::size_t chunk : forest.order) {
      const int hops = ++under_way[chunk];
      most = std::max(most, under_way.size());
      if (hops == ranks - 1) under_way.erase(chunk);
    }
    CHECK(under_way.empty());
    CHECK(most <= window);
  }
}

TEST_CASE("on a cube mesh no link carries much more than its share", "[unit][planning]") {
  const sim::Description machine = sim::preset("dgx1");
  const int root = GENERATE(range(0, 8));
  std::map<std::pair<int, int>, int> loads;
  for (const detail::Tree& tree : packed(router_of(machine), root, 60).trees) {
    for (const detail::Hop& hop : tree) ++loads[{hop.from, hop.to}];
  }
  // Each GPU has six NVLinks.
  for (const auto& [ends, load] : loads)
    CHECK(load <= 12 * machine.topology.links[ends.first][ends.second].nvlinks);
}

TEST_CASE("behind a switch no rank sends much more than the data", "[unit][planning]") {
  const int ranks = GENERATE(3, 5, 8, 16);
  std::vector<int> sent(ranks);
  const Router router = router_of(sim::uniform(ranks, {LinkKind::nvswitch, 18, true}));
  for (const detail::Tree& tree : packed(router, 1, 20).trees) {
    for (const detail::Hop& hop : tree) ++sent[hop.from];
  }
  CHECK(*std::max_element(sent.begin(), sent.end()) <= 23);
}

TEST_CASE("a rail that would need the host where the groups do not is left out",
          "[unit][planning]") {
  sim::Description machine = bridged_pairs(2, {LinkKind::node, 0, true});
  const Router whole = router_of(machine);
  const detail::Rails rails = detail::Rails::of(whole).value();
  REQUIRE(rails.size() == 2);
  for (int root = 0; root < 4; ++root) {
    const auto chain = [](const Router& along, int first) { return along.chain(first, true); };
    for (const std::size_t rail : {0, 1}) CHECK(spans(rails.tree(root, rail, chain), root, whole));
  }
  CHECK_FALSE(detail::Rails::of(router_of(machine.connect(1, 3, {LinkKind::node, 0, false}))));
  CHECK_FALSE(detail::Rails::of(router_of(sim::preset("k80-x4"))));
  CHECK_FALSE(TreePacker::of(whole));
}

TEST_CASE("bridged pairs send and receive on both GPUs' ports", "[unit][planning]") {
  const sim::Machine machine(machine_with_nvlinks("pairs"));
  Rig rig(machine);
  {
    Replicator replicator(rig.devices(), with_own_routes(rig));
    CheckedOperation(rig, just_large(Op::broadcast, 4)).run(replicator);
    const auto bytes = machine.statistics().link_bytes;
    CHECK(bytes[0][2] + bytes[1][3] == 264'000);
    CHECK(std::min(bytes[0][2], bytes[1][3]) > 100'000);
  }
  rig.finish();
}

TEST_CASE("a broadcast passes from socket to socket where there are many", "[unit][planning]") {
  sim::Description description = sim::uniform(6, {LinkKind::sys, 0, false});
  description.connect(2, 3, {LinkKind::node, 0, GENERATE(false, true)});
  const sim::Machine machine(description);
  Rig rig(machine);
  {
    Replicator replicator(rig.devices(), with_own_routes(rig));
    const CheckedOperation checked(rig, just_large(Op::broadcast, 6));
    checked.run(replicator);
    CHECK(checked.errors() == "");
    CHECK(replicator.report().fallback_count == 0);
    // Every socket but the last copies it to the host for the next.
    CHECK(machine.statistics().to_host_bytes / 264'000 == 4);
  }
  rig.finish();
}

TEST_CASE("operations on several trees give the right bytes", "[unit][planning]") {
  const std::string name = GENERATE("dgx1", "switch", "pairs", "closed pairs");
  const sim::Machine machine(machine_with_nvlinks(name));
  // Five of the cube mesh's GPUs have uneven links, and are quicker to test than eight.
  Rig rig(machine, name == "dgx1" ? DeviceList{0, 1, 2, 3, 4} : DeviceList{});
  {
    Replicator replicator(rig.devices(), with_own_routes(rig));
    for (const Op op :
         {Op::broadcast, Op::all_gather, Op::reduce, Op::all_reduce, Op::reduce_scatter}) {
      if (op == Op::all_gather && name != "dgx1") continue;
      Spec spec = just_large(op, rig.size());
      spec.in_place = op == Op::all_reduce;
      if (op == Op::broadcast) spec.to.kind = Memory::pool;
      INFO(name << ": " << to_string(spec));
      const CheckedOperation checked(rig, spec);
      checked.run(replicator);
      CHECK(checked.errors() == "");
    }
    const Report report = replicator.report();
    CHECK(report.fallback_count == 0);
    CHECK(report[Transport::p2p].bytes > 0);
    CHECK((report[Transport::staged].bytes > 0) == (name == "closed pairs"));
    CHECK(report.scratch_bytes <= 8 * replicator.options().bucket_bytes);
  }
  rig.finish();
}

TEST_CASE("a link that turns corrupt under several trees is the only one retired",
          "[unit][planning]") {
  const std::string name = GENERATE("dgx1", "switch", "pairs");
  const Op op = GENERATE(Op::broadcast, Op::all_reduce);
  const sim::Machine machine(machine_with_nvlinks(name));
  Rig rig(machine);
  {
    Replicator replicator(rig.devices(), with_own_routes(rig));
    machine.inject("peer-corrupt:1-3");
    Spec spec = just_large(op, rig.size());
    spec.in_place = op == Op::all_reduce;
    INFO(name << ": " << to_string(spec));
    const CheckedOperation checked(rig, spec);
    checked.run(replicator);
    CHECK(checked.errors() == "");
    const Report report = replicator.report();
    REQUIRE(report.fallbacks.size() == 1);
    CHECK(report.link(1, 3).value().state == LinkState::corrupt);
    CHECK(report[Transport::staged].bytes == 0);
  }
  rig.finish();
}

TEST_CASE("a sum over packed trees repeats bit for bit under any schedule", "[unit][planning]") {
  std::vector<std::vector<float>> results;
  for (const std::uint64_t seed : {1, 2}) {
    const sim::Machine machine("dgx1", seed);
    const Rig rig(machine);
    constexpr std::int64_t elements = 66'000;
    TensorList tensors;
    std::mt19937 random(5);
    for (const Device gpu : machine.devices()) {
      auto* data = static_cast<float*>(machine.allocate(gpu, elements * sizeof(float)));
      std::generate_n(data, elements, [&] { return static_cast<float>(random()) / 7; });
      tensors.emplace_back(data, gpu, DType::float32, Shape{elements});
    }
    Replicator replicator(machine.devices(), with_own_routes(rig));
    replicator.all_reduce(tensors, tensors);
    CHECK(replicator.report()[Transport::p2p].bytes == 14 * elements * sizeof(float));
    for (const int rank : {0, 7}) {
      const auto* data = static_cast<const float*>(tensors[rank].data());
      results.emplace_back(data, data + elements);
    }
  }
  CHECK(std::count(results.begin(), results.end(), results.front()) == 4);
}

}  // namespace dp::test
