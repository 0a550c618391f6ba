#include <catch2/catch_test_macros.hpp>
#include <optional>

#include "dp/replicator.hpp"
#include "dp/sim.hpp"

namespace dp::test {

TEST_CASE("a teardown behind the caller's stuck work waits once, not once per free", "[faults]") {
  const sim::Machine machine("k80-x4");
  Options options;
  options.backend = machine.backend();
  options.transports = {Transport::staged};
  std::optional<Replicator> replicator(std::in_place, machine.devices(), options);
  std::vector<Tensor> copies =
      replicator->broadcast(Tensor::empty(0, DType::uint8, {4096}, options.backend));
  for (const Device device : machine.devices()) {
    machine.enqueue(
        device, nullptr, [] {}, std::chrono::hours(1));
  }
  const Duration start = machine.now();
  replicator.reset();
  copies.clear();
  CHECK(machine.now() - start < std::chrono::seconds(2));
}

}  // namespace dp::test
