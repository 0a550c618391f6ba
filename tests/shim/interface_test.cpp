// The functions that libdp_nccl.so exports, called as nccl.h declares them, on the simulator.

#if DP_TEST_CUDA

#include <nccl.h>

#include <array>
#include <catch2/generators/catch_generators.hpp>
#include <cstring>

#include "shim/library/process.hpp"
#include "shim/world.hpp"

dp::detail::shim::Shim& dp::detail::shim::process_shim() noexcept {
  return test::World::current->shim;
}

#if NCCL_VERSION_CODE < 23100
using ncclCollConfig_t = dp::detail::shim::CallConfig;
// An older nccl.h lacks these.
extern "C" {
#define DP_DECLARE(name, ...) \
  ncclResult_t name(const void*, void*, size_t, __VA_ARGS__, cudaStream_t, const ncclCollConfig_t*)
DP_DECLARE(ncclBroadcastConfig, ncclDataType_t, int, ncclComm_t);
DP_DECLARE(ncclReduceConfig, ncclDataType_t, ncclRedOp_t, int, ncclComm_t);
DP_DECLARE(ncclAllReduceConfig, ncclDataType_t, ncclRedOp_t, ncclComm_t);
DP_DECLARE(ncclReduceScatterConfig, ncclDataType_t, ncclRedOp_t, ncclComm_t);
DP_DECLARE(ncclAllGatherConfig, ncclDataType_t, ncclComm_t);
DP_DECLARE(ncclAlltoAllConfig, ncclDataType_t, ncclComm_t);
DP_DECLARE(ncclGatherConfig, ncclDataType_t, int, ncclComm_t);
DP_DECLARE(ncclScatterConfig, ncclDataType_t, int, ncclComm_t);
}
#endif

// It is not in nccl.h.
extern "C" ncclResult_t ncclCommQueryProperties(ncclComm_t, dp::detail::shim::Properties*);

namespace dp::test {
namespace {

/// Three ranks whose inputs run up from 1000 times the rank, and whose outputs start as -1.
class ThreeRanks {
 public:
  static constexpr int ranks = 3;
  static constexpr std::size_t length = 6;

  explicit ThreeRanks(bool streams = false) {
    if (streams) world.use_stream_mode();
    const std::array<int, ranks> devices{0, 1, 2};
    REQUIRE(ncclCommInitAll(comms.data(), ranks, devices.data()) == ncclSuccess);
  }
  ThreeRanks(const ThreeRanks&) = delete;
  ThreeRanks& operator=(const ThreeRanks&) = delete;
  ~ThreeRanks() {
    for (ncclComm_t comm : comms) CHECK(ncclCommDestroy(comm) == ncclSuccess);
  }

  /// Makes one group of `call(input, output, comm, rank)`, and returns rank 1's output.
  template <class Body>
  Numbers output_of(const Body& call) {
    for (std::int32_t* output : outputs_) std::fill_n(output, length, -1);
    REQUIRE(ncclGroupStart() == ncclSuccess);
    for (int rank = 0; rank < ranks; ++rank) {
      CHECK(call(inputs_[rank], outputs_[rank], comms[rank], rank) == ncclSuccess);
    }
    REQUIRE(ncclGroupEnd() == ncclSuccess);
    if (world.streams) REQUIRE(world.machine.drain());
    return numbers_at(outputs_[1], length);
  }

  World world;
  std::array<ncclComm_t, ranks> comms{};

 private:
  std::vector<std::int32_t*> inputs_ = world.numbers(ranks, length);
  std::vector<std::int32_t*> outputs_ = world.numbers(ranks, length);
};

using In = std::int32_t*;

}  // namespace

TEST_CASE("each exported transfer reads its arguments as nccl.h orders them", "[nccl]") {
  ThreeRanks job(GENERATE(false, true));
  CHECK(job.output_of([](In from, In to, ncclComm_t comm, int) {
    return ncclBroadcast(from, to, 3, ncclInt32, 2, comm, nullptr);
  }) == Numbers{2000, 2001, 2002, -1, -1, -1});
  CHECK(job.output_of([](In from, In to, ncclComm_t comm, int rank) {
    return ncclBcast(rank == 2 ? from : to, 1, ncclInt64, 2, comm, nullptr);
  }) == Numbers{2000, 2001, -1, -1, -1, -1});
  CHECK(job.output_of([](In from, In to, ncclComm_t comm, int) {
    return ncclReduce(from, to, 2, ncclInt32, ncclMax, 1, comm, nullptr);
  }) == Numbers{2000, 2001, -1, -1, -1, -1});
  CHECK(job.output_of([](In from, In to, ncclComm_t comm, int) {
    return ncclAllReduce(from, to, 3, ncclInt32, ncclAvg, comm, nullptr);
  }) == Numbers{1000, 1001, 1002, -1, -1, -1});
  CHECK(job.output_of([](In from, In to, ncclComm_t comm, int) {
    return ncclReduceScatter(from, to, 2, ncclInt32, ncclMin, comm, nullptr);
  }) == Numbers{2, 3, -1, -1, -1, -1});
  CHECK(job.output_of([](In from, In to, ncclComm_t comm, int) {
    return ncclAllGather(from, to, 2, ncclInt32, comm, nullptr);
  }) == Numbers{0, 1, 1000, 1001, 2000, 2001});
  CHECK(job.output_of([](In from, In to, ncclComm_t comm, int rank) {
    if (rank == 0) return ncclSend(from + 4, 2, ncclInt32, 1, comm, nullptr);
    return rank == 1 ? ncclRecv(to, 2, ncclInt32, 0, comm, nullptr) : ncclSuccess;
  }) == Numbers{4, 5, -1, -1, -1, -1});
#if NCCL_VERSION_CODE >= 22803
  CHECK(job.output_of([](In from, In to, ncclComm_t comm, int) {
    return ncclGather(from, to, 1, ncclInt32, 1, comm, nullptr);
  }) == Numbers{0, 1000, 2000, -1, -1, -1});
  CHECK(job.output_of([](In from, In to, ncclComm_t comm, int) {
    return ncclScatter(from, to, 1, ncclInt32, 2, comm, nullptr);
  }) == Numbers{2001, -1, -1, -1, -1, -1});
  CHECK(job.output_of([](In from, In to, ncclComm_t comm, int) {
    return ncclAlltoAll(from, to, 2, ncclInt32, comm, nullptr);
  }) == Numbers{2, 3, 1002, 1003, 2002, 2003});
#endif
}

#if NCCL_VERSION_CODE >= 22400
TEST_CASE("the shim tells the two 8-bit floats apart", "[nccl]") {
  ThreeRanks job;
  // 0x38 is 1 with four exponent bits, and 0.5 with five.
  const auto product = [&](ncclDataType_t type) {
    return job.output_of([type](In, In to, ncclComm_t comm, int) {
      *to = 0x38383838;
      return ncclAllReduce(to, to, 4, type, ncclProd, comm, nullptr);
    })[0];
  };
  CHECK(product(ncclFloat8e4m3) == 0x38383838);
  CHECK(product(ncclFloat8e5m2) == 0x30303030);
}
#endif

TEST_CASE("the collectives that take a configuration stay in their group", "[nccl]") {
  ThreeRanks job(GENERATE(false, true));
  const auto output_of = [&](auto function, auto... arguments) {
    return job.output_of([=](In from, In to, ncclComm_t comm, int) {
      return function(from, to, 2, ncclInt32, arguments..., comm, nullptr, nullptr);
    });
  };
  CHECK(output_of(ncclBroadcastConfig, 2) == Numbers{2000, 2001, -1, -1, -1, -1});
  CHECK(output_of(ncclReduceConfig, ncclMax, 1) == Numbers{2000, 2001, -1, -1, -1, -1});
  CHECK(output_of(ncclAllReduceConfig, ncclAvg) == Numbers{1000, 1001, -1, -1, -1, -1});
  CHECK(output_of(ncclReduceScatterConfig, ncclSum) == Numbers{3006, 3009, -1, -1, -1, -1});
  CHECK(output_of(ncclAllGatherConfig) == Numbers{0, 1, 1000, 1001, 2000, 2001});
  CHECK(output_of(ncclAlltoAllConfig) == Numbers{2, 3, 1002, 1003, 2002, 2003});
  CHECK(output_of(ncclGatherConfig, 1) == Numbers{0, 1, 1000, 1001, 2000, 2001});
  CHECK(output_of(ncclScatterConfig, 2) == Numbers{2002, 2003, -1, -1, -1, -1});
}

TEST_CASE("a call's configuration is checked, and kept until the real NCCL gets it", "[nccl]") {
  using detail::shim::CallConfig;
  ThreeRanks job;
  job.world.install_real();
  job.world.real["ncclAllGatherConfig"] = reinterpret_cast<void*>(
      +[](const void*, void*, std::size_t, int, Comm, Stream, const CallConfig* config) {
        return World::current->note(config->algorithms);
      });
  std::string algorithms = "ring";
  CallConfig config{
      sizeof config, detail::shim::Config::initialised, 0, nullptr, {}, algorithms.c_str(), {}, 0,
      nullptr};
  const auto gather = [&](ncclComm_t comm) {
    return ncclAllGatherConfig(nullptr, nullptr, 0, ncclInt32, comm, nullptr,
                               reinterpret_cast<ncclCollConfig_t*>(&config));
  };
  CHECK(job.world.group([&] {
    CHECK(gather(job.world.real_comm(0)) == ncclSuccess);
    algorithms = "tree";
    config.magic = 0;
  }) == 0);
  CHECK(job.world.real_calls == "start ring end");
  CHECK(gather(job.comms[0]) == ncclInvalidArgument);
  CHECK(mentions(job.world.last_error(), "NCCL_COLLCONFIG_INITIALIZER"));
}

TEST_CASE("an integer mean wraps as NCCL's does", "[nccl]") {
  ThreeRanks job(GENERATE(false, true));
  // Three times 200 is 88 in a byte, and three times -7 is -21.
  CHECK(job.output_of([](In, In to, ncclComm_t comm, int) {
    to[0] = static_cast<std::int32_t>(0xc8c8c8c8);
    to[1] = -7;
    ncclAllReduce(to, to, 4, ncclUint8, ncclAvg, comm, nullptr);
    return ncclReduce(to + 1, to + 2, 1, ncclInt32, ncclAvg, 1, comm, nullptr);
  }) == Numbers{0x1d1d1d1d, -7, -7, -1, -1, -1});
}

TEST_CASE("a sum may multiply each rank's input first", "[nccl]") {
  ThreeRanks job(true);
  const auto residence = GENERATE(ncclScalarHostImmediate, ncclScalarDevice);
  const std::vector<std::int32_t*> scalars = job.world.numbers(ThreeRanks::ranks, 1);
  const auto scaled = [&](auto call) {
    return job.output_of([&](In from, In to, ncclComm_t comm, int rank) {
      ncclRedOp_t op = ncclSum;
      *scalars[rank] = residence == ncclScalarDevice ? 0 : rank + 1;
      CHECK(ncclRedOpCreatePreMulSum(&op, scalars[rank], ncclInt32, residence, comm) == 0);
      const ncclResult_t result = call(from, to, op, comm);
      // The one is read when the call runs, and the other has been read already.
      *scalars[rank] = residence == ncclScalarDevice ? rank + 1 : 0;
      CHECK(ncclRedOpDestroy(op, comm) == ncclSuccess);
      return result;
    });
  };
  CHECK(scaled([](In from, In to, ncclRedOp_t op, ncclComm_t comm) {
          return ncclAllReduce(from, to, 5, ncclInt32, op, comm, nullptr);
        }) == Numbers{8000, 8006, 8012, 8018, 8024, -1});
  CHECK(scaled([](In from, In to, ncclRedOp_t op, ncclComm_t comm) {
          return ncclReduceScatter(from, to, 2, ncclInt32, op, comm, nullptr);
        }) == Numbers{8012, 8018, -1, -1, -1, -1});
  CHECK(scaled([](In from, In to, ncclRedOp_t op, ncclComm_t comm) {
          return ncclReduce(from, to, 1, ncclInt32, op, 1, comm, nullptr);
        }) == Numbers{8000, -1, -1, -1, -1, -1});
  CHECK(ncclRedOpDestroy(ncclNumOps, job.comms[0]) == ncclInvalidArgument);
}

#if NCCL_VERSION_CODE >= 22700
TEST_CASE("what dp lacks goes to a real communicator, and dp says so once", "[nccl]") {
  const bool streams = GENERATE(false, true);
  ThreeRanks job(streams);
  World& world = job.world;
  std::array<char, 64> buffer{};
  ncclWindow_t window = nullptr;
  const auto register_window = [&](int rank) {
    return ncclCommWindowRegister(job.comms[rank], &buffer, 4, &window, 0);
  };
  CHECK(register_window(0) == ncclInvalidUsage);
  CHECK(mentions(world.last_error(), "needs the real NCCL"));

  world.install_real();
  world.real["ncclCommWindowRegister"] = reinterpret_cast<void*>(+[](Comm comm) {
    return World::current->note("window" + std::to_string(*reinterpret_cast<int*>(comm)));
  });
  const int logged = world.logged;
  CHECK(world.for_all(ThreeRanks::ranks, register_window) == 0);
  CHECK(world.real_calls == "init start window0 window1 window2 end");
  CHECK(logged == 2);
  CHECK(world.logged == logged);

  void* handle = nullptr;
  CHECK(ncclCommRegister(job.comms[1], &buffer, 4, &handle) == ncclSuccess);
  CHECK(ncclCommDeregister(job.comms[1], handle) == ncclSuccess);
  CHECK(job.output_of([](In from, In to, ncclComm_t own, int) {
    return ncclAllReduce(from, to, 1, ncclInt32, ncclSum, own, nullptr);
  })[0] == 3000);
  world.real_calls.clear();
  CHECK(ncclCommDestroy(std::exchange(job.comms[1], nullptr)) == ncclSuccess);
  CHECK(world.real_calls == "destroy");
}
#endif

TEST_CASE("in blocking mode a scaled sum goes to a real communicator", "[nccl]") {
  ThreeRanks job;
  World& world = job.world;
  world.install_real();
  world.real["ncclRedOpCreatePreMulSum"] = reinterpret_cast<void*>(+[](int* op) {
    *op = 77;
    return 0;
  });
  world.real["ncclAllReduce"] =
      reinterpret_cast<void*>(+[](const void*, void*, std::size_t, int, int op, Comm comm) {
        return World::current->note(std::to_string(op + *reinterpret_cast<int*>(comm)));
      });
  ncclRedOp_t op = ncclSum;
  int factor = 2;
  REQUIRE(ncclRedOpCreatePreMulSum(&op, &factor, ncclInt32, ncclScalarHostImmediate,
                                   job.comms[0]) == ncclSuccess);
  job.output_of([op](In from, In to, ncclComm_t comm, int) {
    return ncclAllReduce(from, to, 1, ncclInt32, op, comm, nullptr);
  });
  CHECK(world.real_calls == "init start 77 78 79 end");
}

TEST_CASE("a communicator's properties need no real one, and deny the device API", "[nccl]") {
  ThreeRanks job;
  struct {
    detail::shim::Properties start;
    std::array<int, 4> abilities;
  } properties{{sizeof properties, detail::shim::Config::initialised, 0, -1, -1, -1, -1},
               {1, 1, 1, 1}};
  CHECK(ncclCommQueryProperties(job.comms[2], &properties.start) == ncclSuccess);
  CHECK(Numbers{properties.start.rank, properties.start.ranks, properties.start.device} ==
        Numbers{2, 3, 2});
  CHECK(properties.abilities == std::array{0, 0, 0, 0});
  CHECK(job.world.logged == 0);
}

TEST_CASE("a communicator splits by color, and orders its parts by key", "[nccl][threads]") {
  ThreeRanks job(GENERATE(false, true));
  std::array<ncclComm_t, ThreeRanks::ranks> parts{};
  const auto split = [&](int rank) {
    const int color = rank == 0 ? NCCL_SPLIT_NOCOLOR : 7;
    return ncclCommSplit(job.comms[rank], color, -rank, &parts[rank], nullptr);
  };
  if (GENERATE(false, true)) {
    REQUIRE(World::on_threads(ThreeRanks::ranks, split) == std::vector<Result>(ThreeRanks::ranks));
  } else {
    REQUIRE(job.world.for_all(ThreeRanks::ranks, split) == 0);
  }
  CHECK(parts[0] == nullptr);
  CHECK(job.output_of([&](In from, In to, ncclComm_t, int rank) {
    return rank == 0 ? ncclSuccess : ncclAllGather(from, to, 1, ncclInt32, parts[rank], nullptr);
  }) == Numbers{2000, 1000, -1, -1, -1, -1});
  for (ncclComm_t part : parts) CHECK(ncclCommDestroy(part) == ncclSuccess);
}

#if NCCL_VERSION_CODE >= 22807
TEST_CASE("a revoked communicator takes no calls, and can be shrunk", "[nccl]") {
  ThreeRanks job(GENERATE(false, true));
  for (ncclComm_t comm : job.comms) CHECK(ncclCommRevoke(comm, 0) == ncclSuccess);
  ncclResult_t state = ncclInternalError;
  CHECK(ncclCommGetAsyncError(job.comms[1], &state) == ncclSuccess);
  CHECK(state == ncclSuccess);
  CHECK(job.world.call(job.comms[1], sum_of(job.world.numbers(2, 1)[1])) == code::invalid_usage);

  std::array<ncclComm_t, ThreeRanks::ranks> rest{};
  int lost = 0;
  CHECK(ncclCommShrink(job.comms[0], &lost, 1, rest.data(), nullptr, 0) == ncclInvalidArgument);
  REQUIRE(job.world.group([&] {
    for (const int rank : {1, 2})
      ncclCommShrink(job.comms[rank], &lost, 1, &rest[rank], nullptr, 0);
  }) == 0);
  CHECK(job.output_of([&](In from, In to, ncclComm_t, int rank) {
    return rank == 0 ? ncclSuccess : ncclAllGather(from, to, 1, ncclInt32, rest[rank], nullptr);
  }) == Numbers{1000, 2000, -1, -1, -1, -1});
  for (ncclComm_t comm : rest) CHECK(ncclCommDestroy(comm) == ncclSuccess);
}
#endif

TEST_CASE("a non-blocking init gives its communicator at once", "[nccl][threads]") {
  World world;
  world.use_stream_mode();
  ncclUniqueId id{};
  REQUIRE(ncclGetUniqueId(&id) == ncclSuccess);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  std::array<ncclComm_t, 2> comms{};
  const auto state_of = [&](int rank) {
    ncclResult_t state = ncclInternalError;
    ncclCommGetAsyncError(comms[rank], &state);
    return state;
  };
  World::device = 0;
  CHECK(ncclCommInitRankConfig(comms.data(), 2, id, 0, &config) == ncclInProgress);
  CHECK(state_of(0) == ncclInProgress);
  if (GENERATE(false, true)) {
    World::device = 1;
    CHECK(ncclCommInitRankConfig(&comms[1], 2, id, 1, &config) == ncclInProgress);
    eventually([&] { return state_of(0) == ncclSuccess && state_of(1) == ncclSuccess; });
    CHECK(world.shim.member(comms[0]).clique == world.shim.member(comms[1]).clique);
  }
  for (ncclComm_t comm : comms) CHECK(ncclCommAbort(comm) == ncclSuccess);
  CHECK(world.machine.statistics().device_bytes.live == 0);
}

TEST_CASE("each kind of init makes communicators that dp serves", "[nccl]") {
  World world;
  if (GENERATE(false, true)) world.use_stream_mode();
  std::array<ncclUniqueId, 2> ids{};
  for (ncclUniqueId& id : ids) REQUIRE(ncclGetUniqueId(&id) == ncclSuccess);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  const auto check_init = [](const auto& init) {
    std::array<ncclComm_t, 3> comms{};
    REQUIRE(ncclGroupStart() == ncclSuccess);
    for (int rank = 0; rank < 3; ++rank) {
      World::device = 3 - rank;
      CHECK(init(&comms[rank], rank) == ncclSuccess);
    }
    REQUIRE(ncclGroupEnd() == ncclSuccess);
    Numbers answers(3);
    CHECK(ncclCommCount(comms[2], &answers[0]) == ncclSuccess);
    CHECK(ncclCommUserRank(comms[2], &answers[1]) == ncclSuccess);
    CHECK(ncclCommCuDevice(comms[2], &answers[2]) == ncclSuccess);
    CHECK(answers == Numbers{3, 2, 1});
    for (ncclComm_t comm : comms) CHECK(ncclCommFinalize(comm) == ncclSuccess);
    for (ncclComm_t comm : comms) CHECK(ncclCommAbort(comm) == ncclSuccess);
  };
  check_init([&](ncclComm_t* comm, int rank) { return ncclCommInitRank(comm, 3, ids[0], rank); });
  check_init([&](ncclComm_t* comm, int rank) {
    return ncclCommInitRankConfig(comm, 3, ids[0], rank, &config);
  });
#if NCCL_VERSION_CODE >= 22304
  check_init([&](ncclComm_t* comm, int rank) {
    return ncclCommInitRankScalable(comm, 3, rank, 2, ids.data(), &config);
  });
  ncclComm_t comm = nullptr;
  CHECK(ncclCommInitRankScalable(&comm, 1, 0, 2, ids.data(), &config) == ncclInvalidArgument);
#endif
  CHECK(world.machine.statistics().communicators.live == 0);
}

TEST_CASE("a configuration that was never initialised is refused", "[nccl]") {
  const World world;
  ncclUniqueId id{};
  REQUIRE(ncclGetUniqueId(&id) == ncclSuccess);
  ncclConfig_t config;
  std::memset(&config, 0x5a, sizeof config);
  config.size = GENERATE(std::size_t{0}, sizeof(ncclConfig_t), ~std::size_t{0});
  ncclComm_t comm = nullptr;
  CHECK(ncclCommInitRankConfig(&comm, 1, id, 0, &config) == ncclInvalidArgument);
  CHECK(mentions(ncclGetLastError(nullptr), "NCCL_CONFIG_INITIALIZER"));
#if NCCL_VERSION_CODE >= 22304
  CHECK(ncclCommInitRankScalable(&comm, 1, 0, 1, &id, &config) == ncclInvalidArgument);
#endif
  CHECK(comm == nullptr);
}

}  // namespace dp::test

#endif
