// The suite keeps to the fixed order of routes. These cases have the options that users have.

#include "gpu/live_support.hpp"
#include "support/communicator_rig.hpp"

namespace dp::test {

TEST_CASE("A Replicator's measured routes give right bytes", "[gpu][measurement]") {
  Rig rig(live_case());
  Replicator replicator(rig.devices());
  INFO(replicator.report());
  CHECK_FALSE(replicator.report().measurements.empty());
  for (const Op op : all_ops) {
    for (const std::int64_t rows : {1, 4096}) {
      const CheckedOperation exercise(rig, {op, {{DType::float32, {rows * rig.size(), 256}}}});
      CHECK(carried_by(replicator, exercise) != "");
    }
  }
}

TEST_CASE("A Communicator's measured routes give right bytes", "[gpu][measurement]") {
  Rig rig(live_case());
  const CommunicatorRig ranks(rig, Options());
  INFO(ranks.handles()[0].report());
  CHECK_FALSE(ranks.handles()[0].report().measurements.empty());
  for (const std::int64_t count : {1 << 8, 1 << 18, 1 << 23}) {
    const std::vector<Buffer> values = rig.buffers(DType::float32, {count});
    for (int rank = 0; rank < rig.size(); ++rank)
      values[rank].write(encode(DType::float32, std::vector<double>(count, rank)));
    ranks.run([&](const Communicator& each, Stream stream) {
      each.all_reduce(values[each.rank()], stream);
    });
    const double sum = rig.size() * (rig.size() - 1) / 2.0;
    const Bytes sums = encode(DType::float32, std::vector<double>(count, sum));
    for (const Buffer& value : values) CHECK(value.differs_from(sums) == "");
  }
}

}  // namespace dp::test
