#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdlib>
#include <future>

#include "dp/backend.hpp"
#include "dp/detail/driver/devices.hpp"
#include "dp/detail/driver/sharing.hpp"
#include "dp/detail/execution/nccl_session.hpp"
#include "mocks.hpp"

// The cases are hidden, because each tag needs a process of its own.

namespace dp::mock {
namespace {

using namespace detail;
using namespace std::chrono_literals;
using Catch::Matchers::ContainsSubstring;

/// Two GPUs with an NCCL of this version.
struct TwoRanks {
  explicit TwoRanks(int version) {
    nccl().version = version;
    open_devices(driver, "test", ranks);
    REQUIRE(driver.load_nccl("").problem == "");
  }

  /// Launches a group, and polls it once.
  static Status broadcast(NcclSession& session) {
    std::vector<NcclOperation> group(2);
    group[0].call.kind = group[1].call.kind = CollectiveKind::broadcast;
    group[1].rank = 1;
    const Status status = session.communicators().launch(group);
    return status.pending() ? session.communicators().poll() : status;
  }

  Driver& driver = *Backend().driver();
  DeviceList ranks{0, 1};
  std::vector<Queue> queues{{0, nullptr}, {1, nullptr}};
};

}  // namespace

TEST_CASE("releases that cannot be aborted safely are refused", "[.][unfit_nccl]") {
  const auto problem_of = [](int version) {
    nccl().version = version;
    return Backend().driver()->load_nccl("").problem;
  };
  unsetenv("NCCL_RUNTIME_CONNECT");
  CHECK_THAT(problem_of(21806), ContainsSubstring("NCCL 2.18.6, and before 2.19"));
  CHECK_THAT(problem_of(22203), ContainsSubstring("NCCL_RUNTIME_CONNECT=0"));
  setenv("NCCL_RUNTIME_CONNECT", "0", 1);
  CHECK(problem_of(22203) == "");
}

TEST_CASE("two sets of communicators take turns on one thread", "[.][group_job]") {
  const TwoRanks two(22501);
  NcclSession first(two.driver, 10s);
  NcclSession second(two.driver, 10s);
  REQUIRE(first.start(two.ranks).ok());
  REQUIRE(second.start(two.ranks).ok());
  for (NcclSession* session : {&first, &second, &first}) CHECK(TwoRanks::broadcast(*session).ok());
  CHECK(nccl().crashes == 0);
}

TEST_CASE("a thread starts no group while its earlier one is being aborted", "[.][group_job]") {
  const TwoRanks two(22501);
  nccl().groups_hang = true;
  std::unique_ptr<Communicators> hung;
  REQUIRE(two.driver.connect(two.ranks, hung).ok());
  nccl().groups_hang = false;
  {
    const std::lock_guard busy(nccl().busy);
    hung->begin_abort();
    NcclSession early(two.driver, 10s);
    const Status status = early.start(two.ranks);
    CHECK_THAT(early.explain(status), ContainsSubstring("an earlier one has not ended"));
  }
  REQUIRE(poll_for(two.driver, 10s, [&] { return hung->poll_abort(); }).ok());
  CHECK(NcclSession(two.driver, 10s).start(two.ranks).ok());
  CHECK(nccl().crashes == 0);
}

TEST_CASE("an abort that failed does not count as done", "[.][abort]") {
  const TwoRanks two(22707);
  for (const bool fails : {false, true}) {
    NcclSession session(two.driver, 10s);
    REQUIRE(session.start(two.ranks).ok());
    REQUIRE(TwoRanks::broadcast(session).ok());
    nccl().aborts_fail = fails;
    CHECK(session.stop(two.queues) == !fails);
  }
  CHECK(nccl().revokes == 0);
}

TEST_CASE("a rank among processes can keep to sockets, and close without an abort", "[.][revoke]") {
  const TwoRanks two(23007);
  const int aborts = nccl().aborts;
  for (const bool sockets : {false, true}) {
    NcclSession session(two.driver, 10s);
    const auto connect = [&](std::unique_ptr<Communicators>& made) {
      return sharing_of(two.driver).connect_rank(1, {{}, 2, 4, sockets}, made);
    };
    REQUIRE(session.start_with(connect).ok());
    CHECK(nccl().network == (sockets ? "Socket" : ""));
    session.communicators().begin_close();
  }
  CHECK(nccl().destroys == 2);
  CHECK(nccl().aborts == aborts);
}

TEST_CASE("only a group that has been enqueued is revoked", "[.][revoke]") {
  const TwoRanks two(23007);
  NcclSession session(two.driver, 10s);
  REQUIRE(session.start(two.ranks).ok());
  REQUIRE(TwoRanks::broadcast(session).ok());
  CHECK(session.stop(two.queues));
  CHECK(nccl().revokes == 2);
  CHECK(nccl().aborts == 0);

  REQUIRE(session.start(two.ranks).ok());
  CHECK(nccl().aborts == 2);
  nccl().groups_hang = true;
  REQUIRE(TwoRanks::broadcast(session).pending());
  CHECK(session.stop(two.queues));
  CHECK(nccl().revokes == 2);
  CHECK(nccl().aborts == 4);
  CHECK(nccl().crashes == 0);
}

TEST_CASE("ranks launch alone, and each learns only its own result", "[.][launch_rank]") {
  const TwoRanks two(23007);
  NcclSession session(two.driver, 10s);
  REQUIRE(session.start(two.ranks).ok());
  REQUIRE(TwoRanks::broadcast(session).ok());
  Communicators& communicators = session.communicators();
  const auto launch = [&](int rank, int root = 0) {
    return communicators.launch_rank({rank, nullptr, {CollectiveKind::broadcast, root, 1}});
  };
  SECTION("a revoke needs a poll of all ranks") {
    const auto enqueue = [&](int rank) {
      const Status status = launch(rank);
      return status.pending() ? communicators.poll_rank(rank) : status;
    };
    auto other = std::async(std::launch::async, enqueue, 1);
    CHECK(enqueue(0).ok());
    CHECK(other.get().ok());
    CHECK_FALSE(communicators.revoke());
    CHECK(communicators.poll().ok());
    CHECK(communicators.revoke());
    CHECK(launch(0).code == nccl_code::invalid_usage);
  }
  SECTION("a failure leaves another rank's launch pending") {
    nccl().groups_hang = true;
    CHECK(launch(0).pending());
    nccl().groups_hang = false;
    CHECK(communicators.poll_rank(1).ok());
    CHECK(launch(1, -1).code == nccl_code::invalid_argument);
    CHECK(communicators.poll_rank(0).pending());
    CHECK(communicators.poll_rank(1).code == nccl_code::invalid_argument);
    CHECK(communicators.poll().code == nccl_code::invalid_argument);
    CHECK_FALSE(communicators.revoke());
  }
  SECTION("after a failure all ranks are revoked, and none is aborted") {
    const int revokes = nccl().revokes;
    const int aborts = nccl().aborts;
    CHECK(launch(1, -1).code == nccl_code::invalid_argument);
    CHECK(communicators.revoke_failed());
    CHECK(session.abort());
    CHECK(nccl().revokes == revokes + 2);
    CHECK(nccl().aborts == aborts);
  }
  SECTION("a launch that is pending rules that out") {
    nccl().groups_hang = true;
    CHECK(launch(0).pending());
    CHECK_FALSE(communicators.revoke_failed());
    nccl().groups_hang = false;
  }
  CHECK(session.abort());
  CHECK(nccl().crashes == 0);
}

}  // namespace dp::mock
