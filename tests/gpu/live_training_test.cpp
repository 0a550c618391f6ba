// These need the emulator, with a working NCCL and one island. A fault's verdict stands for the
// whole process, so each case needs a process of its own.

#include <cstdlib>
#include <string>

#include "gpu/live_support.hpp"
#include "suite/trainers.hpp"

namespace dp::test {
namespace {

/// DP_TEST_MODE, from 0 to 3, picks a combination of overlap and sharding.
void check_training_fault(const char* fault, bool repeatable) {
  const emulator::ScopedFaults faults = faults_or_skip();
  const char* const given = std::getenv("DP_TEST_MODE");
  const int mode = given != nullptr ? std::stoi(given) : 0;
  const ReplicaOptions how{4 << 10, mode % 2 == 0, mode >= 2};
  Rig rig(live_case());
  Options options = CommunicatorRig::options_for(rig);
  options.bucket_bytes = 4 << 10;
  options.repeatable = repeatable;
  const CommunicatorRig ranks(rig, options);
  Trainers healthy(ranks, how);
  Trainers faulty(ranks, how);
  healthy.train_until(50);
  REQUIRE(causes_in(ranks.handles()[0].report()) == "");
  faulty.train_until(50, [&] { faults.start(fault); });
  CHECK(causes_in(ranks.handles()[0].report()) != "");
  CHECK(largest_difference(faulty.check(), healthy.check()) <= (repeatable ? 0 : 1e-5));
}

}  // namespace

TEST_CASE("Training outlives an NCCL error in mid-backward", "[.][gpu][training-nccl-op]") {
  check_training_fault("nccl-op", false);
}
TEST_CASE("Training outlives an NCCL hang in mid-backward", "[.][gpu][training-nccl-hang]") {
  check_training_fault("nccl-hang", false);
}
TEST_CASE("Lost stores in mid-backward change no bit", "[.][gpu][training-stores-lost]") {
  check_training_fault("stores-lost", true);
}
TEST_CASE("Corrupt stores in mid-backward change no bit", "[.][gpu][training-stores-corrupt]") {
  check_training_fault("stores-corrupt", true);
}

}  // namespace dp::test
