#include <algorithm>
#include <catch2/generators/catch_generators.hpp>
#include <cstdlib>
#include <deque>

#include "dp/detail/driver/nccl_versions.hpp"
#include "gpu_fixture.hpp"
#include "held_stream.hpp"

namespace dp::gpu_test {
namespace {

/// Two GPUs, or one twice. Skips the test if NCCL cannot join them.
std::vector<Device> two_nccl_ranks() {
  std::vector<Device> ranks{gpu_count() - 1, 0};
  for (const Device device : ranks) must(real_driver().open(device));
  const NcclLibrary library = real_driver().load_nccl("");
  if (!library.problem.empty()) SKIP(library.problem);
  if (ranks[0] == ranks[1] && !library.shares_gpus) SKIP("NCCL needs two GPUs");
  return ranks;
}

void abort_and_wait(Communicators& communicators) {
  communicators.begin_abort();
  must(settle([&] { return communicators.poll_abort(); }));
}

}  // namespace

TEST_CASE("NCCL carries each kind of call", "[gpu][nccl]") {
  const std::vector<Device> ranks = two_nccl_ranks();
  std::deque<GpuFixture> fixtures;
  std::vector<std::byte*> inputs;
  std::vector<std::byte*> outputs;
  constexpr std::size_t size = 100'000;
  for (const Device device : ranks) {
    GpuFixture& fixture = fixtures.emplace_back(device);
    inputs.push_back(fixture.upload(Bytes(size, inputs.empty() ? std::byte{10} : std::byte{30})));
    outputs.push_back(fixture.allocate(size));
  }
  std::unique_ptr<Communicators> communicators;
  must(real_driver().connect(ranks, communicators));
  must(settle([&] { return communicators->poll(); }));

  using Kind = CollectiveKind;
  const auto part = [&](int rank, Kind kind, int peer, Reduction reduction = Reduction::sum) {
    return NcclOperation{rank, fixtures[rank].queue.stream,
                         NcclCall{kind, peer, size, DType::uint8, reduction}, inputs[rank],
                         outputs[rank]};
  };
  const auto second_output = [&](const std::vector<NcclOperation>& group) {
    const Status launched = communicators->launch(group);
    if (!launched.pending()) must(launched);
    must(settle([&] { return communicators->poll(); }));
    for (GpuFixture& fixture : fixtures) fixture.finish();
    return fixtures[1].download(outputs[1], size);
  };
  const auto second_rank_gets = [&](int value, const std::vector<NcclOperation>& group) {
    return second_output(group) == Bytes(size, static_cast<std::byte>(value));
  };
  CHECK(second_rank_gets(10, {part(0, Kind::broadcast, 0), part(1, Kind::broadcast, 0)}));
  CHECK(second_rank_gets(40, {part(0, Kind::reduce, 1), part(1, Kind::reduce, 1)}));
  CHECK(second_rank_gets(20, {part(0, Kind::all_reduce, 0, Reduction::mean),
                              part(1, Kind::all_reduce, 0, Reduction::mean)}));
  CHECK(second_rank_gets(10, {part(0, Kind::send, 1), part(1, Kind::receive, 0)}));

  const auto in_halves = [&](Kind kind) {
    std::vector<NcclOperation> group{part(0, kind, 0), part(1, kind, 0)};
    for (NcclOperation& each : group) each.call.elements = size / 2;
    return second_output(group);
  };
  Bytes expected(size, std::byte{30});
  std::fill_n(expected.begin(), size / 2, std::byte{10});
  CHECK((in_halves(Kind::all_gather) == expected));
  std::fill_n(expected.begin(), size / 2, std::byte{40});
  CHECK((in_halves(Kind::reduce_scatter) == expected));

  abort_and_wait(*communicators);
  CHECK(communicators->poll().code == nccl_code::invalid_usage);
}

TEST_CASE("NCCL can be aborted while its init is under way", "[gpu][nccl]") {
  const std::vector<Device> ranks = two_nccl_ranks();
  std::unique_ptr<Communicators> communicators;
  must(real_driver().connect(ranks, communicators));
  abort_and_wait(*communicators);
  CHECK(communicators->poll_abort().ok());
}

TEST_CASE("A revoke ends a hung collective while another stream is busy", "[gpu][nccl][revoke]") {
  const std::vector<Device> ranks = two_nccl_ranks();
  if (real_driver().load_nccl("").version < nccl_since::revoke) SKIP("this NCCL has no revoke");
  std::deque<GpuFixture> fixtures;
  std::vector<NcclOperation> group;
  for (const Device device : ranks) {
    GpuFixture& fixture = fixtures.emplace_back(device);
    std::byte* buffer = fixture.upload(Bytes(1000));
    group.push_back({static_cast<int>(group.size()), fixture.queue.stream,
                     NcclCall{CollectiveKind::all_reduce, 0, 1000, DType::uint8, Reduction::sum},
                     buffer, buffer});
  }
  const GpuFixture unrelated(ranks[1]);
  std::unique_ptr<Communicators> communicators;
  must(real_driver().connect(ranks, communicators));
  must(settle([&] { return communicators->poll(); }));
  const auto launch = [&] {
    const Status launched = communicators->launch(group);
    if (!launched.pending()) must(launched);
    return settle([&] { return communicators->poll(); }, 10s);
  };
  const auto drains_within = [&](Duration limit) {
    return settle([&] { return real_driver().query_stream(fixtures[0].queue); }, limit).ok();
  };
  // The first group connects the ranks. In the second, one waits for the other in vain.
  must(launch());
  for (GpuFixture& fixture : fixtures) fixture.finish();
  group.pop_back();
  CHECK(launch().ok());
  CHECK_FALSE(drains_within(100ms));
  const bool after_error = GENERATE(false, true);
  if (after_error) {
    group[0].call = {CollectiveKind::broadcast, 7, 1000, DType::uint8, Reduction::sum};
    CHECK(communicators->launch_rank(group[0]).code == nccl_code::invalid_argument);
  }
  {
    const HeldStream held(unrelated.queue.stream);
    CHECK((after_error ? communicators->revoke_failed() : communicators->revoke()));
    CHECK(drains_within(5s));
    CHECK(real_driver().query_stream(unrelated.queue).pending());
  }
  abort_and_wait(*communicators);
}

TEST_CASE("NCCL is refused when it is set to block") {
  const NcclLibrary library = real_driver().load_nccl("");
  if (!library.problem.empty()) SKIP(library.problem);
  CHECK(library.version >= 21900);
  CHECK(!library.path.empty());
  setenv("NCCL_COMM_BLOCKING", "1", 1);
  const std::string problem = real_driver().load_nccl("").problem;
  unsetenv("NCCL_COMM_BLOCKING");
  CHECK(problem.find("NCCL_COMM_BLOCKING") != std::string::npos);
}

}  // namespace dp::gpu_test
