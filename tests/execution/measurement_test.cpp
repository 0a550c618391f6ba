// Routes are chosen by their times on the simulator's clock. The options are the default ones.

#include <map>
#include <set>
#include <sstream>

#include "dp/communicator.hpp"
#include "dp/detail/execution/engine.hpp"
#include "dp/detail/execution/stopwatch.hpp"
#include "faults/fixture.hpp"

namespace dp::test {
namespace {

using namespace std::chrono_literals;

sim::Description on_the_clock(sim::Description description) {
  description.schedule = sim::Schedule::timed;
  return description;
}

class TimedFixture : public FaultFixture {
 public:
  explicit TimedFixture(const sim::Description& description, std::string_view faults = "")
      : FaultFixture(on_the_clock(description), faults) {
    options.bucket_bytes = Options().bucket_bytes;
    options.staging_bytes = Options().staging_bytes;
    options.measure_budget = Options().measure_budget;
  }
  explicit TimedFixture(std::string_view preset, std::string_view faults = "")
      : TimedFixture(sim::preset(preset), faults) {}

  void slow_down(std::string_view fault, double slowdown) const {
    machine.inject(fault_with(fault, [&](sim::Fault& each) { each.slowdown = slowdown; }));
  }

  std::uint64_t bytes_between(int a, int b) const {
    const sim::Statistics statistics = machine.statistics();
    return statistics.link_bytes[a][b] + statistics.link_bytes[b][a];
  }

  /// Broadcasts 1 MiB or, without a root, sums it, and CHECKs the result.
  void run_on_streams(const std::vector<Communicator>& handles, std::optional<int> root) const {
    constexpr std::int64_t count = 1 << 18;
    std::vector<float*> data;
    for (const Communicator& each : handles) {
      const Device gpu = each.rank();
      data.push_back(static_cast<float*>(machine.allocate(gpu, count * sizeof(float))));
      std::fill_n(data.back(), count, static_cast<float>(each.rank() + 1));
      const TensorView tensor(data.back(), gpu, DType::float32, {count});
      root ? each.broadcast(tensor, *root) : each.all_reduce(tensor, Reduction::sum);
    }
    const int ranks = machine.gpu_count();
    const int result = root ? *root + 1 : ranks * (ranks + 1) / 2;
    for (const Communicator& each : handles) {
      each.synchronize();
      const float* own = data[each.rank()];
      CHECK(std::count(own, own + count, static_cast<float>(result)) == count);
    }
  }

  /// Sums on a new Communicator, and gives the report.
  Report sum_on_streams() {
    const std::vector<Communicator> handles = Communicator::all(machine.devices(), options);
    const Report before = handles[0].report();
    CHECK(before.operations == 0);
    CHECK(before[Transport::p2p].bytes + before[Transport::staged].bytes == 0);
    run_on_streams(handles, std::nullopt);
    CHECK(handles[0].report().fallback_count == 0);
    return handles[0].report();
  }
};

Spec large(Op op) { return {op, {{DType::float32, {1 << 20}}}}; }

std::string bypassed_links(const Report& report) {
  std::string text;
  for (const LinkReport& link : report.links) {
    if (link.bypassed)
      text += std::to_string(link.a.ordinal()) + "-" + std::to_string(link.b.ordinal());
  }
  return text;
}

std::string choices_for_largest(const Report& report) {
  std::string text;
  for (const RouteMeasurement& row : report.measurements) {
    if (row.bytes == 32 << 20) text += row.operation + " " + row.chosen + ", ";
  }
  return text;
}

}  // namespace

TEST_CASE("each kind of call is timed, and the report shows the choice", "[measurement]") {
  TimedFixture fixture("gtx1080ti-x2");
  const Report report = fixture.report();
  CHECK(report.measurements.size() >= 7 * 8);
  for (const RouteMeasurement& row : report.measurements) {
    CAPTURE(row.operation, row.bytes);
    double chosen = 0;
    for (const auto& [route, seconds] : row.times) chosen = route == row.chosen ? seconds : chosen;
    CHECK(chosen > 0);
    for (const RouteMeasurement::Time& time : row.times) CHECK(chosen < 1.1 * time.seconds);
  }
  CHECK(report.operations == 0);
  CHECK(fixture.machine.statistics().operations == 0);
  CHECK(fixture.machine.statistics().device_bytes.live == 0);
  CHECK(fixture.log.empty());
  std::ostringstream text;
  text << report;
  CHECK_THAT(text.str(), ContainsSubstring("measured") && ContainsSubstring("all_gather: "));
}

TEST_CASE("a slow link loses to the host, unless the user says otherwise", "[measurement]") {
  TimedFixture fixture("gtx1080ti-x2");
  fixture.slow_down("peer-slow", GENERATE(2, 20));
  std::string carrier = "staged";
  SECTION("by default") {}
  SECTION("in the user's order") {
    fixture.options.transports = p2p_and_staged();
    carrier = "p2p";
  }
  SECTION("without a budget") {
    fixture.options.measure_budget = 0s;
    carrier = "nccl";
  }
  CHECK(fixture.run(large(Op::broadcast)) == carrier);
  CHECK(fixture.report().measurements.empty() == (carrier != "staged"));
  CHECK(fixture.fallbacks() == "");
}

TEST_CASE("peer copies go round a link that is slower than its kind", "[measurement]") {
  TimedFixture fixture(
      sim::uniform(4, GENERATE(Link{LinkKind::pix, 0, true}, Link{LinkKind::nvswitch, 12, true})));
  fixture.options.transports = p2p_and_staged();
  fixture.slow_down("peer-slow:1-2", GENERATE(2, 20));
  CHECK(bypassed_links(fixture.report()) == "1-2");
  const std::uint64_t before = fixture.bytes_between(1, 2);
  CHECK(fixture.run({Op::all_gather, {{DType::float32, {1 << 18}}}}) == "p2p");
  CHECK(fixture.bytes_between(1, 2) == before);
}

TEST_CASE("the ends of a slow link have their own choice as roots", "[measurement]") {
  sim::Description description = sim::preset("k80-x4");
  description.largest_kernel_sample = 0;
  TimedFixture fixture(description);
  fixture.slow_down("peer-slow:0-1", 3);
  for (const Op op : {Op::broadcast, Op::reduce}) {
    Spec spec{op, {{DType::float32, {2 << 20}}}};
    for (spec.root = 0; spec.root < 4; ++spec.root) {
      CAPTURE(to_string(spec));
      // NCCL's ring leaves out the link that leads to a broadcast's root, or from a reduction's.
      CHECK((fixture.run(spec) == "nccl") == (spec.root == (op == Op::broadcast ? 1 : 0)));
    }
  }
  std::ostringstream text;
  text << fixture.report();
  CHECK_THAT(text.str(), ContainsSubstring("broadcast with root 1: "));
}

TEST_CASE("the choice for most roots is timed from a GPU with no slow link", "[measurement]") {
  sim::Description description = sim::uniform(5, {LinkKind::nvswitch, 12, true});
  description.largest_kernel_sample = 0;
  TimedFixture fixture(description, "peer-slow:0-3, peer-slow:1-2");
  Spec spec{Op::reduce, {{DType::float32, {4 << 20}}}};
  spec.root = GENERATE(2, 4);
  CHECK(fixture.run(spec) == "p2p");
}

TEST_CASE("every kind is timed before the largest samples may lack memory", "[measurement]") {
  sim::Description description = sim::preset("k80-x4").set_memory(150 << 20);
  description.largest_kernel_sample = 0;
  CHECK_THAT(choices_for_largest(TimedFixture(description).report()),
             ContainsSubstring(", gather "));
}

TEST_CASE("the extra sample shows a route that gains by larger chunks", "[measurement]") {
  // At 32 MiB, launches bind the peer copies on both machines, and NCCL is as fast.
  const auto [preset, slowdown] =
      GENERATE(table<std::string, double>({{"nvswitch-x8", 2}, {"k80-x16", 5}}));
  sim::Description description = sim::preset(preset);
  description.largest_kernel_sample = 0;
  TimedFixture fixture(description);
  fixture.slow_down("peer-slow:0-1", slowdown);
  std::string choices;
  for (const RouteMeasurement& row : fixture.report().measurements) {
    if (row.operation == "all_gather" && row.bytes >= 32 << 20) choices += row.chosen + " ";
  }
  CHECK(choices == "nccl p2p ");
}

TEST_CASE("no measurement bears on a repeatable reduction", "[measurement]") {
  const auto plan_with = [](std::string_view faults, Duration budget, Op op) {
    TimedFixture fixture(sim::uniform(3), faults);
    fixture.options.repeatable = true;
    fixture.options.measure_budget = budget;
    return CheckedOperation(fixture.rig, large(op)).prepare(fixture.replicator()).plan();
  };
  CHECK(plan_with("peer-slow:0-1", 2s, Op::all_reduce) == plan_with("", 0s, Op::all_reduce));
  CHECK(plan_with("peer-slow:0-1", 2s, Op::broadcast) != plan_with("", 0s, Op::broadcast));
}

TEST_CASE("copies take over where kernels reach the host slowly", "[measurement]") {
  TimedFixture fixture(sim::uniform(2, {LinkKind::phb, 0, false}), "host-slow");
  CHECK(fixture.run(large(Op::all_reduce)) == "staged");
  CHECK(fixture.run({Op::all_reduce, {{DType::float32, {1 << 14}}}}) == "staged");
  CHECK_THAT(fixture.report().last_route, !ContainsSubstring("kernels"));
}

TEST_CASE("a busy GPU condemns no link, and hides none that is slow", "[measurement]") {
  sim::Description description = sim::uniform(4);
  description.seed = GENERATE(range(0, 6));
  const bool slow = description.seed % 2 == 1;
  TimedFixture fixture(description, slow ? "gpu-busy:1, peer-slow:1-2" : "gpu-busy:1");
  fixture.options.transports = p2p_and_staged();
  CHECK(bypassed_links(fixture.report()) == (slow ? "1-2" : ""));
  CHECK(fixture.log.size() == (slow ? 1 : 0));
}

TEST_CASE("a busy GPU leaves small reductions with the kernels", "[measurement]") {
  TimedFixture fixture(GENERATE("gtx1080ti-x2", "rtx2080ti-x4"), "gpu-busy:1");
  for (const std::int64_t elements : {1 << 10, 1 << 12, 1 << 14}) {
    CAPTURE(elements);
    fixture.run({Op::all_reduce, {{DType::float32, {elements}}}});
    CHECK_THAT(fixture.report().last_route, ContainsSubstring("kernels"));
  }
}

TEST_CASE("one lucky run does not keep a route that is usually slower", "[measurement]") {
  const TimedFixture fixture("gtx1080ti-x2");
  const auto engine = detail::Engine::start(fixture.machine.devices(), fixture.options);
  detail::Driver& driver = engine->driver();
  const auto spend = [&](Duration time) {
    const Duration since = driver.now();
    while (driver.now() < since + time) driver.pause(since, since + time);
  };
  int runs = 0;
  const std::vector<detail::Timing> timings =
      detail::Stopwatch(engine->executor(), nullptr, {})
          .compare({{[&] { spend(++runs == 2 ? 10ms : 30ms); }}, {[&] { spend(15ms); }}});
  CHECK(detail::fastest_of(timings) == 1);
}

TEST_CASE("busy GPUs leave a clear choice as it is", "[measurement]") {
  TimedFixture idle("gtx1080ti-x2", "peer-slow");
  TimedFixture busy("gtx1080ti-x2", GENERATE("peer-slow, gpu-busy:1", "peer-slow, gpu-busy"));
  CHECK(choices_for_largest(busy.report()) == choices_for_largest(idle.report()));
  CHECK_THAT(busy.report().measurement_summary, ContainsSubstring("busy"));
}

TEST_CASE("one busy GPU changes only near ties, and calls that outlast a slice", "[measurement]") {
  const char* preset = GENERATE("gtx1080ti-x2", "dgx1");
  const Report idle = TimedFixture(preset).report();
  const Report busy = TimedFixture(preset, "gpu-busy:1").report();
  CHECK_THAT(busy.measurement_summary, ContainsSubstring("time slices"));
  REQUIRE(busy.measurements.size() == idle.measurements.size());
  for (std::size_t i = 0; i < idle.measurements.size(); ++i) {
    const RouteMeasurement& row = idle.measurements[i];
    CAPTURE(row.operation, row.bytes);
    std::map<std::string, double> seconds;
    for (const auto& [route, time] : row.times) seconds[route] = time;
    const std::string& chosen = busy.measurements[i].chosen;
    if (chosen == "nccl" && seconds.at(row.chosen) > 1.5e-3) continue;
    CHECK(seconds.at(chosen) <= 1.1 * seconds.at(row.chosen));
  }
}

TEST_CASE("what the budget does not reach keeps the fixed order", "[measurement]") {
  TimedFixture fixture("gtx1080ti-x2");
  fixture.slow_down("peer-slow", 3);
  fixture.options.measure_budget = 1ms;
  CHECK(fixture.run(large(Op::broadcast)) == "nccl");
  CHECK_THAT(fixture.report().measurement_summary, ContainsSubstring("ran out"));
  CHECK(fixture.machine.now() < 50ms);
}

TEST_CASE("a failure during the measurement is a fallback like any other", "[measurement]") {
  const auto [fault, fallback, carrier] = GENERATE(table<std::string, std::string, std::string>({
      {"nccl-op", "nccl-error", "p2p"},
      {"nccl-hang", "nccl-timeout", "staged"},
      {"peer-error", "peer-error 0-1", "nccl"},
      {"oom", "", "nccl"},
  }));
  CAPTURE(fault);
  TimedFixture fixture("gtx1080ti-x2");
  fixture.machine.inject(fault_above(fault, 1 << 20));
  CHECK_THAT(fixture.report().measurement_summary, ContainsSubstring("fixed order"));
  fixture.machine.clear_faults();
  CHECK(fixture.run(large(Op::broadcast)) == carrier);
  CHECK(fixture.fallbacks() == fallback);
}

TEST_CASE("a Communicator leaves a link that is slower than the host", "[measurement]") {
  const bool slow = GENERATE(false, true);
  TimedFixture fixture(sim::uniform(3), slow ? "peer-slow:0-2" : "");
  const Report report = fixture.sum_on_streams();
  CHECK(bypassed_links(report) == (slow ? "0-2" : ""));
  CHECK(report.last_route == "pieces");
  CHECK((report[Transport::staged].bytes > 0) == slow);
  CHECK(report[Transport::p2p].bytes > 0);
}

TEST_CASE("each kind of a Communicator's calls takes the links that suit it", "[measurement]") {
  // Both GPUs of the slow link share one way to the host, which an all-reduce would fill.
  TimedFixture fixture("rtx2080ti-x4");
  fixture.slow_down("peer-slow:0-1", 5);
  const std::vector<Communicator> handles =
      Communicator::all(fixture.machine.devices(), fixture.options);
  const auto link_bytes_of = [&](bool sums) {
    const std::uint64_t before = handles[0].report()[Transport::p2p].bytes;
    fixture.run_on_streams(handles, sums ? std::nullopt : std::optional(0));
    return handles[0].report()[Transport::p2p].bytes - before;
  };
  // In the all-reduce, two quarters of the tensor cross each of the two links in each direction. In
  // the broadcast, one quarter crosses the good link each way.
  for (int round = 0; round < 2; ++round) {
    CHECK(link_bytes_of(true) == 2 << 20);
    CHECK(link_bytes_of(false) == 1 << 19);
  }
  CHECK(handles[0].report().fallback_count == 0);
  fixture.machine.inject("peer-corrupt:0-1");
  for (const bool sums : {false, true, false}) link_bytes_of(sums);
  CHECK(handles[0].report().link(0, 1).value().state == LinkState::corrupt);
}

TEST_CASE("a Communicator takes NCCL only from the root whose ring is fast", "[measurement]") {
  TimedFixture fixture(sim::uniform(3, {LinkKind::nvlink, 1, true}), "peer-slow:0-1, host-slow");
  fixture.options.bucket_bytes = 1 << 20;
  const std::vector<Communicator> handles =
      Communicator::all(fixture.machine.devices(), fixture.options);
  for (int root = 0; root < 3; ++root) {
    CAPTURE(root);
    fixture.run_on_streams(handles, root);
    CHECK((handles[0].report().last_route == "nccl") == (root == 1));
  }
}

TEST_CASE("an end of a Communicator's slowest link never chooses for other roots",
          "[measurement]") {
  TimedFixture fixture(sim::uniform(4, {LinkKind::nvlink, 1, true}), "peer-slow:0-1");
  fixture.slow_down("peer-slow:2-3", 3);
  std::set<std::optional<int>> roots;
  for (const RouteMeasurement& row : fixture.sum_on_streams().measurements) roots.insert(row.root);
  CHECK(roots == std::set<std::optional<int>>{std::nullopt, 0, 1});
}

TEST_CASE("the time to queue copies for many ranks is not taken for a low rate", "[measurement]") {
  sim::Description description = sim::uniform(3, {LinkKind::nvlink, 1, true});
  description.speeds.host_launch *= 40;
  const Report report = TimedFixture(description).sum_on_streams();
  const auto timed_copies = [](const RouteMeasurement& row) {
    return row.operation == "all_reduce" && row.times.back().route == "copies";
  };
  CHECK(std::count_if(report.measurements.begin(), report.measurements.end(), timed_copies) == 2);
}

TEST_CASE("a choice of links that the budget cuts short is not reported", "[measurement]") {
  TimedFixture fixture("gtx1080ti-x2");
  fixture.options.measure_budget = std::chrono::milliseconds(GENERATE(range(10, 40, 4)));
  CAPTURE(fixture.options.measure_budget);
  const Report report = fixture.sum_on_streams();
  CHECK_THAT(report.measurement_summary, ContainsSubstring("ran out"));
  const auto rows_at = [&](std::uint64_t bytes) {
    return std::count_if(report.measurements.begin(), report.measurements.end(),
                         [bytes](const RouteMeasurement& row) { return row.bytes == bytes; });
  };
  CHECK(rows_at(16 << 10) == rows_at(256 << 10));
}

TEST_CASE("a Communicator adds staging to the user's order, and follows it", "[measurement]") {
  sim::Description description = sim::uniform(2);
  description.nccl.p2p_disabled = true;
  TimedFixture fixture(description);
  fixture.options.transports = {Transport::nccl, Transport::p2p};
  const std::vector<Communicator> handles =
      Communicator::all(fixture.machine.devices(), fixture.options);
  CHECK_THAT(handles[0].report().measurement_summary, ContainsSubstring("order of transports"));
  CHECK(fixture.machine.peer_enabled(0, 1));
}

TEST_CASE("links are used and timed where dp run has kept NCCL off them", "[measurement]") {
  ::setenv("DP_RUN_DISABLED_NCCL_P2P", "1", 1);
  const auto unset = gsl::finally([] { ::unsetenv("DP_RUN_DISABLED_NCCL_P2P"); });
  sim::Description description = sim::uniform(2);
  description.nccl.p2p_disabled = true;
  const Report report = TimedFixture(description).sum_on_streams();
  CHECK_FALSE(report.measurements.empty());
  CHECK(report[Transport::p2p].bytes > 0);
}

TEST_CASE("a Communicator takes NCCL only where it is faster", "[measurement]") {
  // NCCL's ring can do without the missing link, and pieces must pass through the host there.
  const bool mesh = GENERATE(true, false);
  sim::Description description = sim::uniform(mesh ? 2 : 4, {LinkKind::nvlink, 2, true});
  if (!mesh) description.connect(0, 2, {LinkKind::sys, 0, false});
  TimedFixture fixture(description, "host-slow");
  fixture.options.bucket_bytes = 1 << 20;
  fixture.options.repeatable = !mesh && GENERATE(false, true);
  CHECK(fixture.sum_on_streams().last_route ==
        (mesh ? "pieces" : (fixture.options.repeatable ? "copies" : "nccl")));
}

TEST_CASE("a Communicator is measured with a bucket of any size", "[measurement]") {
  sim::Description description = sim::uniform(2, {LinkKind::nvlink, 2, true});
  description.largest_kernel_sample = UINT64_MAX;
  TimedFixture fixture(description);
  fixture.options.bucket_bytes = (1 << 20) + 8;
  CHECK(fixture.sum_on_streams().measurements.back().chosen == "pieces");
}

TEST_CASE("a Communicator takes copy engines where kernels reach the host slowly",
          "[measurement]") {
  TimedFixture fixture(sim::uniform(2, {LinkKind::phb, 0, false}), "host-slow");
  const Report report = fixture.sum_on_streams();
  CHECK(report.last_route == "copies");
  CHECK(report[Transport::staged].bytes == 2 << 20);
  CHECK(report.measurements.back().chosen == "copies");
}

}  // namespace dp::test
