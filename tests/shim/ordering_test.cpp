// Groups with several communicators in them, dp's and the real NCCL's.

#include <catch2/generators/catch_generators.hpp>

#include "shim/world.hpp"

namespace dp::test {

TEST_CASE("a stream's order holds among dp's and real communicators", "[nccl]") {
  World world("k80-x4", GENERATE(1, 2, 3));
  world.install_real();
  const std::vector<Comm> first = world.init_all(2);
  const std::vector<Comm> second = world.init_all(2);
  const std::vector<Stream> streams{world.machine.create_stream(0), world.machine.create_stream(1)};
  const auto a = world.numbers(2, 1);
  const auto real_add = [&](int rank, int amount) {
    const auto enqueue = [&, rank, amount] {
      world.machine.enqueue(
          rank, streams[rank], [&, rank, amount] { *a[rank] += amount; },
          std::chrono::milliseconds(5));
    };
    world.enter([&] {
      return world.shim.order_real(world.real_comm(rank), streams[rank], [&, enqueue] {
        world.real_work.emplace_back(enqueue);
        return world.note("add");
      });
    });
  };
  REQUIRE(world.for_all(2, [&](int i) {
    real_add(i, 1);
    world.call(first[i], {Op::all_reduce, a[i], a[i], 1, nccl_int32}, streams[i]);
    real_add(i, 10 * (i + 1));
    world.call(second[i], {Op::broadcast, a[i], a[i], 1, nccl_int32, 0, 1}, streams[i]);
    world.call(first[i], {Op::all_reduce, a[i], a[i], 1, nccl_int32}, streams[i]);
    real_add(i, 5);
  }) == 0);
  REQUIRE(world.machine.drain());
  CHECK(*a[0] == 2 * (1002 + 20) + 5);
  CHECK(*a[1] == *a[0]);
  CHECK(world.real_calls == "start add add end start add add end start add add end");
}

TEST_CASE("threads may call two communicators in opposite orders", "[nccl][threads]") {
  World world;
  const std::vector<std::vector<Comm>> comms{world.init_all(2), world.init_all(2)};
  const auto a = world.numbers(2, 2);
  const auto results = World::on_threads(2, [&](int rank) {
    return world.group([&] {
      for (const int which : {rank, 1 - rank}) {
        world.call(comms[which][rank],
                   {Op::all_reduce, a[rank] + which, a[rank] + which, 1, nccl_int32},
                   world.machine.create_stream(rank));
      }
    });
  });
  CHECK(results == std::vector<Result>(2));
  for (int i = 0; i < 2; ++i) CHECK(numbers_at(a[i], 2) == series(2, 1000, 2));
}

TEST_CASE("a rank that sleeps in one communicator is woken by a group of two", "[nccl][threads]") {
  World world;
  // Long enough for the test's own limit to expire first.
  world.settings.caller_timeout = std::chrono::hours(1);
  const std::vector<Comm> x = world.init_all(2);
  const std::vector<Comm> y = world.init_all(2);
  const auto a = world.numbers(2, 2);
  const auto results = World::on_threads(2, [&](int rank) {
    if (rank == 1) {
      const Result first = world.call(y[1], sum_of(a[1] + 1));
      return first | world.call(x[1], sum_of(a[1]));
    }
    wait_until_others_block();
    return world.group([&] {
      world.call(x[0], sum_of(a[0]), world.machine.create_stream(0));
      world.call(y[0], sum_of(a[0] + 1), world.machine.create_stream(0));
    });
  });
  CHECK(results == std::vector<Result>(2));
  CHECK(numbers_at(a[0], 2) == series(2, 1000, 2));
}

TEST_CASE("an exchange may have another communicator's call inside it", "[nccl][threads]") {
  World world;
  const std::vector<Comm> x = world.init_all(2);
  const std::vector<Comm> y = world.init_all(2);
  const auto a = world.numbers(2, 4);
  const int summed = GENERATE(0, 2);
  const auto halo = [&](int i) {
    world.call(x[i], send_of(a[i], 1 - i));
    world.call(y[i], sum_of(a[i] + summed));
    world.call(x[i], sum_of(a[i] + 3));
    world.call(x[i], receive_of(a[i] + 1, 1 - i));
  };
  if (GENERATE(false, true)) {
    const auto one = [&](int rank) { return world.group([&] { halo(rank); }); };
    CHECK(World::on_threads(2, one) == std::vector<Result>(2));
  } else {
    CHECK(world.for_all(2, halo) == 0);
  }
  CHECK(Numbers{a[0][1], a[1][1]} == Numbers{1000, 0});
  CHECK(Numbers{a[0][summed], a[1][3]} == Numbers{1000 + 2 * summed, 1006});
}

TEST_CASE("a send still follows the call that fills its buffer", "[nccl]") {
  World world;
  const std::vector<Comm> x = world.init_all(2);
  const std::vector<Comm> y = world.init_all(2);
  const auto a = world.numbers(2, 3);
  REQUIRE(world.for_all(2, [&](int i) {
    world.call(x[i], i == 0 ? send_of(a[0], 1) : receive_of(a[1], 0));
    world.call(y[i], sum_of(a[i] + 1));
    world.call(x[i], i == 0 ? send_of(a[0] + 1, 1) : receive_of(a[1] + 2, 0));
  }) == 0);
  CHECK(numbers_at(a[1], 3) == Numbers{0, 1002, 1002});
}

TEST_CASE("the real NCCL gets the calls that belong together in one group", "[nccl]") {
  World world;
  world.install_real();
  const std::vector<Comm> own = world.init_all(2);
  const auto a = world.numbers(4, 4);
  const auto own_sum = [&](int i) { world.call(own[i], sum_of(a[i])); };
  const auto real_sum = [&](const char* name, int cell) {
    for (const int i : {3, 2, 1, 0}) world.call_real(i, name, sum_of(a[i] + cell));
  };

  SECTION("an exchange with other nodes, around a call of dp's") {
    const int sent = GENERATE(0, 1);
    CHECK(world.for_all(2, [&](int i) {
      world.call_real(i, "send", send_of(a[i] + sent, 7));
      own_sum(i);
      world.call_real(i, "receive", receive_of(a[i] + 2, 7));
    }) == 0);
    CHECK(world.real_calls == "start send0 receive0 send1 receive1 end");
  }
  SECTION("collectives on more GPUs than the call of dp's between them") {
    CHECK(world.group([&] {
      real_sum("a", 0);
      own_sum(0);
      own_sum(1);
      real_sum("b", 0);
    }) == 0);
    CHECK(world.real_calls == "start a3 a2 a1 a0 end start b3 b2 b1 b0 end");
  }
  SECTION("a collective of which one rank follows a call of dp's that another thread holds up") {
    World::on_threads(2, [&](int thread) {
      if (thread == 1) {
        wait_until_others_block();
        return world.call(own[1], sum_of(a[1]));
      }
      return world.group([&] {
        own_sum(0);
        for (const int i : {0, 2}) world.call_real(i, "a", sum_of(a[i]));
      });
    });
    CHECK(world.real_calls == "start a0 a2 end");
  }
  SECTION("a send that is free at once, after a collective that follows a call of dp's") {
    CHECK(world.for_all(2, [&](int i) {
      own_sum(i);
      if (i == 0) world.call_real(0, "a", sum_of(a[0]));
      if (i == 0) world.call_real(0, "send", send_of(a[0] + 1, 7));
    }) == 0);
    CHECK(world.real_calls == "start a0 send0 end");
  }
  SECTION("no call ahead of one of dp's that another thread makes first") {
    const std::vector<Comm> next = world.init_all(2);
    const Stream first = world.machine.create_stream(0, false);
    const Stream second = world.machine.create_stream(0, false);
    const DataCall real = sum_of(a[0] + 2);
    std::promise<void> arrived;
    // As when it connects, the real NCCL waits for the other thread.
    const auto connect = [&] {
      const auto status = arrived.get_future().wait_for(std::chrono::seconds(5));
      return status == std::future_status::ready ? 0 : code::system_error;
    };
    CHECK(World::on_threads(2, [&](int thread) {
            if (thread == 1) {
              wait_until_others_block();
              const Result before = world.call(own[1], sum_of(a[1]));
              const Result result = before | world.call(next[1], sum_of(a[1] + 1));
              arrived.set_value();
              return result;
            }
            return world.group([&] {
              world.call(own[0], sum_of(a[0]), first);
              world.call(next[0], sum_of(a[0] + 1), first);
              world.enter([&] {
                return world.shim.order_real(world.real_comm(0), second, connect, &real);
              });
            });
          }) == std::vector<Result>(2));
  }
  SECTION("no receive ahead of a call of dp's, which its sender may be waiting for") {
    CHECK(world.for_all(2, [&](int i) {
      world.call_real(i, "a", sum_of(a[i] + 1));
      own_sum(i);
      if (i == 0) world.call_real(0, "receive", receive_of(a[0] + 2, 7));
    }) == 0);
    CHECK(world.real_calls == "start a0 a1 end start receive0 end");
  }
  SECTION("an end, also after a function that it lacks") {
    const auto missing = [&] { return world.Host::call_real("ncclAlltoAll"); };
    CHECK(world.group([&] {
      world.enter([&] { return world.shim.order_real(world.real_comm(0), nullptr, missing); });
    }) == code::invalid_usage);
    CHECK(world.real_calls == "start end");
  }
  SECTION("none of a group that dp refuses") {
    CHECK(world.group([&] {
      real_sum("a", 1);
      world.call(own[0], send_of(a[0], 5));
    }) == code::invalid_argument);
    CHECK(world.real_calls.empty());
  }
  SECTION("all of a group that is only simulated") {
    world.real["ncclGroupSimulateEnd"] =
        reinterpret_cast<void*>(+[](void*) { return World::current->note("simulate"); });
    world.enter([&] { return world.shim.group_start(); });
    real_sum("a", 0);
    CHECK(world.enter([&] { return world.shim.group_simulate_end(nullptr); }) == 0);
    CHECK(world.real_calls == "start a3 a2 a1 a0 simulate");
  }
}

TEST_CASE("a real call goes out before dp waits for work that depends on it", "[nccl]") {
  World world;
  world.settings.caller_timeout = std::chrono::seconds(5);
  world.install_real();
  const std::vector<Comm> x = world.init_all(2);
  const std::vector<Comm> y = world.init_all(2);
  const auto a = world.numbers(2, 3);
  const Stream sending = world.machine.create_stream(0, false);
  const Stream waiting = world.machine.create_stream(0, false);
  sim::Hold reply = world.machine.hold(0, waiting);
  const DataCall send = send_of(a[0], 7);
  const bool filled_first = GENERATE(false, true);
  CHECK(world.for_all(2, [&](int i) {
    const Stream first = i == 0 ? sending : world.machine.create_stream(1, false);
    const Stream second = i == 0 ? waiting : world.machine.create_stream(1, false);
    if (filled_first) world.call(x[i], sum_of(a[i]), first);
    const auto answered = [&] {
      reply.release();
      return 0;
    };
    if (i == 0) {
      world.enter(
          [&] { return world.shim.order_real(world.real_comm(0), first, answered, &send); });
    }
    world.call(y[i], sum_of(a[i] + 1), second);
  }) == 0);
  CHECK(a[0][1] == 1002);
}

TEST_CASE("a call that was put off never reaches a communicator that is gone", "[nccl][threads]") {
  World world;
  world.install_real();
  const std::vector<Comm> own = world.init_all(2);
  const auto a = world.numbers(2, 1);
  sim::Hold stuck = world.machine.hold(0, nullptr);
  std::promise<void> recorded;
  const auto results = World::on_threads(2, [&](int thread) {
    if (thread == 1) {
      recorded.get_future().wait();
      const auto abort = [&] {
        world.note("abort");
        stuck.release();
        return 0;
      };
      return world.enter([&] { return world.shim.free_real(world.real_comm(0), abort); });
    }
    return world.group([&] {
      for (const int i : {0, 1}) world.call(own[i], sum_of(a[i]));
      for (const int i : {1, 0}) world.call_real(i, "sum", sum_of(a[i]));
      recorded.set_value();
    });
  });
  CHECK(results == std::vector<Result>{code::invalid_usage, 0});
  CHECK(mentions(world.last_error(), "aborted"));
  CHECK(world.real_calls == "abort");

  // Another communicator may get the address.
  CHECK(world.group([&] { world.call_real(0, "sum", sum_of(a[0])); }) == 0);
  CHECK(world.real_calls == "abort start sum0 end");
}

TEST_CASE("an abort waits for a call that is on its way to NCCL, unless that is stuck",
          "[nccl][threads]") {
  const bool stuck = GENERATE(false, true);
  World world;
  world.install_real();
  world.init_all(2);
  std::promise<void> on_its_way;
  std::promise<void> aborted;
  const auto sum = [&] {
    on_its_way.set_value();
    // This is the time in which an abort that did not wait would show.
    aborted.get_future().wait_for(std::chrono::milliseconds(stuck ? 60'000 : 100));
    return world.note("sum");
  };
  const auto abort = [&] {
    world.note("abort");
    aborted.set_value();
    return 0;
  };
  const Comm comm = world.real_comm(0);
  World::on_threads(2, [&](int thread) {
    if (thread == 0)
      return world.group(
          [&] { world.enter([&] { return world.shim.order_real(comm, nullptr, sum); }); });
    on_its_way.get_future().wait();
    return world.enter([&] { return world.shim.free_real(comm, abort); });
  });
  CHECK(world.real_calls == (stuck ? "start abort sum end" : "start sum end abort"));
}

TEST_CASE("dp's call waits until a non-blocking communicator has enqueued, or failed", "[nccl]") {
  static int polls = 0;
  static Result outcome = 0;
  polls = 0;
  outcome = GENERATE(0, +code::system_error);
  World world;
  world.install_real();
  world.real["ncclGroupEnd"] = reinterpret_cast<void*>(+[] { return +code::in_progress; });
  world.real["ncclCommGetAsyncError"] = reinterpret_cast<void*>(+[](Comm, Result* state) {
    *state = ++polls < 3 ? code::in_progress : outcome;
    return 0;
  });
  const std::vector<Comm> own = world.init_all(2);
  const auto a = world.numbers(2, 1);
  CHECK(world.for_all(2, [&](int i) {
    if (i == 0) world.call_real(0, "sum", sum_of(a[0]));
    world.call(own[i], sum_of(a[i]));
  }) == outcome);
  CHECK(polls == 3);
  CHECK(*a[0] == (outcome == 0 ? 1000 : 0));
  CHECK(world.shim.async_error(own[1]) == outcome);
}

}  // namespace dp::test
