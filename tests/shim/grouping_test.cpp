#include <catch2/generators/catch_generators.hpp>

#include "shim/world.hpp"

namespace dp::test {

TEST_CASE("the shim's calls give NCCL's results on each transport", "[nccl][threads]") {
  const Transport transport = GENERATE(Transport::nccl, Transport::p2p, Transport::staged);
  const int n = GENERATE(1, 2, 3);
  const bool threads = GENERATE(false, true);
  const bool streams = GENERATE(false, true);
  CAPTURE(to_string(transport), n, threads, streams);
  World world;
  if (streams) world.use_stream_mode();
  world.settings.transports = {transport};
  const std::vector<Comm> comms = world.init_all(n);
  constexpr int count = 700;
  const int root = n - 1;
  const int all_ranks = 1000 * n * (n - 1) / 2;
  const auto in = world.numbers(n, std::size_t{count} * n);
  const auto out = world.numbers(n, std::size_t{count} * n);
  const auto run = [&](Op kind, int reduction, int peer) {
    const auto one = [&](int rank) {
      std::fill_n(out[rank], n * count, -1);
      // Null wherever NCCL does not look.
      const bool gives = rank == root || (kind != Op::broadcast && kind != Op::scatter);
      const bool gets = rank == root || (kind != Op::reduce && kind != Op::gather);
      return world.call(comms[rank], {kind, gives ? in[rank] : nullptr, gets ? out[rank] : nullptr,
                                      count, nccl_int32, reduction, peer});
    };
    if (threads) REQUIRE(World::on_threads(n, one) == std::vector<Result>(n));
    if (!threads) REQUIRE(world.for_all(n, one) == 0);
    if (streams) REQUIRE(world.machine.drain());
  };
  const auto piece = [&](int rank, int index) {
    return numbers_at(out[rank] + std::size_t{count} * index, count);
  };

  run(Op::broadcast, 0, root);
  for (int i = 0; i < n; ++i) CHECK(piece(i, 0) == series(count, 1000 * root));
  run(Op::reduce, 0, root);
  CHECK(piece(root, 0) == series(count, all_ranks, n));
  run(Op::all_reduce, nccl_max, 0);
  for (int i = 0; i < n; ++i) CHECK(piece(i, 0) == series(count, 1000 * root));
  run(Op::reduce_scatter, 0, 0);
  for (int i = 0; i < n; ++i) CHECK(piece(i, 0) == series(count, all_ranks + n * i * count, n));
  run(Op::all_gather, 0, 0);
  for (int i = 0; i < n * n; ++i) CHECK(piece(i / n, i % n) == series(count, 1000 * (i % n)));
  run(Op::gather, 0, root);
  for (int i = 0; i < n; ++i) CHECK(piece(root, i) == series(count, 1000 * i));
  run(Op::scatter, 0, root);
  for (int i = 0; i < n; ++i) CHECK(piece(i, 0) == series(count, 1000 * root + i * count));
  run(Op::all_to_all, 0, 0);
  for (int i = 0; i < n * n; ++i) {
    CHECK(piece(i / n, i % n) == series(count, 1000 * (i % n) + i / n * count));
  }

  const Report report = world.report(comms[0]);
  CHECK(report.fallback_count == 0);
  for (const Transport each : all_transports) {
    // A stream's calls keep the host as a last resort, for what NCCL does not take.
    if (streams && transport == Transport::nccl && each == Transport::staged) continue;
    CHECK((report[each].bytes > 0) == (n > 1 && each == transport));
  }
}

TEST_CASE("a group of per-tensor calls is one operation for each kind", "[nccl]") {
  World world;
  const std::vector<Comm> comms = world.init_all();
  const auto weights = world.numbers(4, 200);
  const auto gradients = world.numbers(4, 200);
  const auto calls = [&](int rank, int tensor) {
    std::int32_t* weight = weights[rank] + 10L * tensor;
    std::int32_t* gradient = gradients[rank] + 10L * tensor;
    world.call(comms[rank], {Op::broadcast, weight, weight, 10, nccl_int32, 0, 1});
    world.call(comms[rank], {Op::all_reduce, gradient, gradient, 10, nccl_int32});
    world.call(comms[rank], {Op::all_reduce, nullptr, nullptr, 0, nccl_int32});
  };
  const auto inner_groups = [&] {
    for (int tensor = 0; tensor < 20; ++tensor) {
      CHECK(world.for_all(4, [&](int rank) { calls(rank, tensor); }) == 0);
    }
    CHECK(world.report(comms[0]).operations == 0);
  };
  REQUIRE(world.group(inner_groups) == 0);
  CHECK(world.report(comms[0]).operations == 2);
  for (int rank = 0; rank < 4; ++rank) {
    CHECK(numbers_at(weights[rank], 200) == series(200, 1000));
    CHECK(numbers_at(gradients[rank], 200) == series(200, 6000, 4));
  }
}

TEST_CASE("calls whose buffers overlap keep their order", "[nccl]") {
  World world("k80-x4", GENERATE(1, 2));
  const std::vector<Comm> comms = world.init_all();
  const auto a = world.numbers(4, 40);
  const auto b = world.numbers(4, 40);
  const auto send = [&](int rank, const std::int32_t* from, int peer) {
    world.call(comms[rank], {Op::send, from, nullptr, 40, nccl_int32, 0, peer});
  };
  const auto receive = [&](int rank, std::int32_t* to, int peer) {
    world.call(comms[rank], {Op::receive, nullptr, to, 40, nccl_int32, 0, peer});
  };

  SECTION("collectives that feed each other") {
    REQUIRE(world.for_all(4, [&](int i) {
      world.call(comms[i], {Op::reduce, a[i], a[i], 40, nccl_int32, 0, 2});
      world.call(comms[i], {Op::broadcast, a[i], b[i], 40, nccl_int32, 0, 2});
      world.call(comms[i], {Op::all_reduce, b[i] + 30, a[i], 10, nccl_int32});
    }) == 0);
    CHECK(world.report(comms[0]).operations == 3);
    for (int i = 0; i < 4; ++i) {
      CHECK(numbers_at(b[i], 40) == series(40, 6000, 4));
      CHECK(numbers_at(a[i], 10) == series(10, 4 * (6000 + 4 * 30), 16));
    }
  }
  SECTION("a message that is passed along") {
    REQUIRE(world.for_all(4, [&](int i) {
      if (i < 3) receive(i, a[i], i + 1);
      if (i > 0) send(i, a[i], i - 1);
    }) == 0);
    for (int i = 0; i < 4; ++i) CHECK(numbers_at(a[i], 40) == series(40, 3000));
  }
  SECTION("a ring in place, whichever call comes first") {
    REQUIRE(world.for_all(4, [&](int i) {
      send(i, a[i], (i + 1) % 4);
      receive(i, a[i], (i + 3) % 4);
      receive(i, b[i], (i + 3) % 4);
      send(i, b[i], (i + 1) % 4);
    }) == 0);
    for (int i = 0; i < 4; ++i) {
      CHECK(numbers_at(a[i], 40) == series(40, (i + 3) % 4 * 1000));
      CHECK(numbers_at(b[i], 40) == series(40, (i + 3) % 4 * 1000));
    }
  }
  SECTION("what follows a swap gets what that delivered") {
    REQUIRE(world.group([&] {
      for (const int swaps : {0, 1, 2}) {
        for (const int i : {0, 1}) {
          receive(i, a[i], 1 - i);
          send(i, a[i], 1 - i);
        }
        send(0, a[0], 2 + swaps % 2);
        receive(2 + swaps % 2, swaps == 2 ? b[2] : a[2 + swaps], 0);
      }
    }) == 0);
    CHECK(Numbers{*a[0], *a[1], *a[2], *a[3], *b[2]} == Numbers{1000, 0, 1000, 0, 1000});
  }
  SECTION("a reduce-scatter from another's input, which is in place") {
    REQUIRE(world.for_all(4, [&](int i) {
      world.call(comms[i], {Op::reduce_scatter, a[i], a[i] + 10L * i, 10, nccl_int32, nccl_max});
      world.call(comms[i],
                 {Op::reduce_scatter, a[i] + 10L * (3 - i), b[i], 2, nccl_int32, nccl_max});
    }) == 0);
    CHECK(numbers_at(a[1] + 10, 10) == series(10, 3010));
    CHECK(numbers_at(b[1], 2) == series(2, 3002));
  }
  SECTION("an all-to-all in place") {
    REQUIRE(world.for_all(4, [&](int i) {
      world.call(comms[i], {Op::all_to_all, a[i], a[i], 10, nccl_int32});
    }) == 0);
    for (int i = 0; i < 16; ++i) {
      CHECK(numbers_at(a[i / 4] + i % 4 * 10L, 10) == series(10, i % 4 * 1000 + i / 4 * 10));
    }
  }
  SECTION("a rank that sends to itself, with no other rank in the group") {
    REQUIRE(world.group([&] {
      world.call(comms[1], {Op::send, a[1], nullptr, 39, nccl_int32, 0, 1});
      world.call(comms[1], {Op::receive, nullptr, a[1] + 1, 39, nccl_int32, 0, 1});
    }) == 0);
    CHECK(numbers_at(a[1] + 1, 39) == series(39, 1000));
  }
}

TEST_CASE("ranks may group their calls differently", "[nccl][threads]") {
  World world;
  const std::vector<Comm> comms = world.init_all(3);
  const auto a = world.numbers(3, 30);
  const auto results = World::on_threads(3, [&](int rank) {
    const auto calls = [&] {
      Result result = 0;
      for (std::int32_t* part = a[rank]; part < a[rank] + 30; part += 10) {
        result |= world.call(comms[rank], {Op::all_reduce, part, part, 10, nccl_int32});
      }
      return result;
    };
    return rank == 1 ? calls() : world.group(calls);
  });
  CHECK(results == std::vector<Result>(3));
  for (int i = 0; i < 3; ++i) CHECK(numbers_at(a[i], 30) == series(30, 3000, 3));
}

TEST_CASE("a receive does not overtake a send of its buffer that has to wait", "[nccl][threads]") {
  World world;
  const std::vector<Comm> comms = world.init_all(3);
  const auto a = world.numbers(3, 8);
  const auto results = World::on_threads(3, [&](int rank) {
    if (rank == 1) return world.call(comms[1], {Op::send, a[1], nullptr, 8, nccl_int32, 0, 0});
    if (rank == 2) {
      wait_until_others_block();
      return world.call(comms[2], {Op::receive, nullptr, a[2], 8, nccl_int32, 0, 0});
    }
    return world.group([&] {
      world.call(comms[0], {Op::send, a[0], nullptr, 8, nccl_int32, 0, 2});
      world.call(comms[0], {Op::receive, nullptr, a[0], 8, nccl_int32, 0, 1});
    });
  });
  CHECK(results == std::vector<Result>(3));
  CHECK(numbers_at(a[2], 8) == series(8, 0));
  CHECK(numbers_at(a[0], 8) == series(8, 1000));
}

TEST_CASE("a broadcast in place may overtake its root's send of that buffer", "[nccl][threads]") {
  World world;
  world.settings.caller_timeout = std::chrono::seconds(5);
  const std::vector<Comm> comms = world.init_all(2);
  const auto a = world.numbers(2, 2);
  const auto broadcast = [&](int i) {
    return world.call(comms[i], {Op::broadcast, a[i], a[i], 1, nccl_int32});
  };
  const auto results = World::on_threads(2, [&](int rank) {
    if (rank == 1) {
      const Result first = broadcast(1);
      return first | world.call(comms[1], {Op::receive, nullptr, a[1] + 1, 1, nccl_int32});
    }
    return world.group([&] {
      world.call(comms[0], {Op::send, a[0], nullptr, 1, nccl_int32, 0, 1});
      broadcast(0);
    });
  });
  CHECK(results == std::vector<Result>(2));
  CHECK(numbers_at(a[1], 2) == Numbers{0, 0});
}

TEST_CASE("buffers may lie wherever their GPU reaches", "[nccl]") {
  World world;
  world.settings.transports = {GENERATE(Transport::nccl, Transport::p2p, Transport::staged)};
  const std::vector<Comm> comms = world.init_all(2);
  using sim::Memory;
  for (const Memory kind : {Memory::pool, Memory::vmm, Memory::managed, Memory::pinned}) {
    const auto a = world.numbers(2, 3000, kind);
    REQUIRE(world.for_all(2, [&](int i) {
      world.call(comms[i], {Op::all_reduce, a[i], a[i], 3000, nccl_int32});
      world.call(comms[i], {Op::broadcast, a[i] + 1500, a[i], 1500, nccl_int32});
    }) == 0);
    CHECK(numbers_at(a[1], 1500) == series(1500, 4000, 2));
  }
  const auto a = world.numbers(2, 8, Memory::pageable);
  CHECK(world.for_all(2, [&](int i) {
    world.call(comms[i], {Op::all_reduce, a[i], a[i], 8, nccl_int32});
  }) == code::invalid_argument);
  CHECK(mentions(world.last_error(), "is not in memory that GPU 0 can reach"));
}

TEST_CASE("a buffer in another GPU's memory is refused unless it is mapped", "[nccl]") {
  World world;
  // Peer access does not cover a pool, and staging alone enables none.
  const bool pooled = GENERATE(false, true);
  world.settings.transports = {pooled ? Transport::p2p : Transport::staged};
  const std::vector<Comm> comms = world.init_all(2);
  REQUIRE(world.machine.peer_enabled(0, 1) == pooled);
  const auto a = world.numbers(2, 16, pooled ? sim::Memory::pool : sim::Memory::device);
  CHECK(world.for_all(2, [&](int i) {
    world.call(comms[i], {Op::all_reduce, a[1] + 8L * i, a[1] + 8L * i, 8, nccl_int32});
  }) == code::invalid_argument);
  CHECK(mentions(world.last_error(), "is not in memory that GPU 0 can reach"));
}

TEST_CASE("a group that comes again is not planned again, and memory stays bounded", "[nccl]") {
  World world;
  const std::vector<Comm> comms = world.init_all(2);
  constexpr int large = 1024;
  auto big = world.numbers(2, large);
  const auto small = world.numbers(2, 400);
  const auto loop = [&](int offset) {
    std::fill_n(big[1], large, -1);
    std::fill_n(small[1], 400, -1);
    REQUIRE(world.for_all(2, [&](int i) {
      world.call(comms[i], {Op::broadcast, big[i], big[i], large, nccl_int32});
      for (std::int32_t* part = small[i] + offset; part < small[i] + offset + 200; part += 2) {
        world.call(comms[i], {Op::broadcast, part, part, 1, nccl_int32});
      }
    }) == 0);
    CHECK(numbers_at(big[1], large) == series(large, 0));
    CHECK(numbers_at(small[1] + offset + 196, 4) == Numbers{offset + 196, -1, offset + 198, -1});
  };
  loop(0);
  loop(0);
  const std::uint64_t uploaded = world.machine.statistics().from_host_bytes;
  loop(0);
  CHECK(world.machine.statistics().from_host_bytes == uploaded);

  SECTION("an address that is no longer what it was") {
    world.machine.free(big[1]);
    CHECK(world.for_all(2, [&](int i) {
      world.call(comms[i], {Op::broadcast, big[i], big[i], large, nccl_int32});
      for (std::int32_t* part = small[i]; part < small[i] + 200; part += 2) {
        world.call(comms[i], {Op::broadcast, part, part, 1, nccl_int32});
      }
    }) == code::invalid_argument);
  }
  SECTION("a fallback") {
    world.machine.inject("nccl-op");
    loop(0);
    CHECK(world.report(comms[0]).fallback_count == 1);
  }
  SECTION("ever new addresses") {
    std::vector<std::uint64_t> held;
    for (int offset = 1; offset <= 80; ++offset) {
      loop(offset);
      loop(offset);
      held.push_back(world.machine.statistics().device_bytes.live);
    }
    CHECK(held[79] == held[39]);
  }
}

}  // namespace dp::test
