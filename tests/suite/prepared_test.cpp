#include "suite/common.hpp"

namespace dp::test {
namespace {

void check_prepared(Rig& rig, const Exercise& exercise) {
  INFO(to_string(exercise.spec()));
  Replicator& replicator = rig.replicator();
  Meter meter(rig);
  const Operation operation = exercise.prepare(replicator);
  CHECK(exercise.changes() == "");
  meter.expect_nothing();

  const Report prepared = replicator.report();
  const auto allocations = [&] {
    return rig.machine() ? rig.machine()->statistics().allocation_calls : 0;
  };
  const std::uint64_t before = allocations();
  for (int run = 0; run < 2; ++run) {
    if (run > 0) exercise.refill();
    operation.run();
    CHECK(exercise.errors() == "");
  }
  exercise.expect(meter, 2);
  CHECK(allocations() == before);
  CHECK(replicator.report().scratch_bytes == prepared.scratch_bytes);
  CHECK(replicator.report().staging_bytes == prepared.staging_bytes);
}

}  // namespace

TEST_CASE("a prepared operation sees new values and allocates nothing", "[suite]") {
  for_each_rig([](Rig& rig) {
    for (const Exercise& exercise : every_exercise(rig)) check_prepared(rig, exercise);
  });
}

TEST_CASE("so does one with lists, strides and the host", "[suite]") {
  for_each_rig(
      [](Rig& rig) {
        Spec like{Op::broadcast, mixed_gradients(), 1};
        like.from.layout = Layout::padded;
        for (const int root : {1, Spec::host}) {
          like.root = root;
          for (const Exercise& exercise : every_exercise(rig, like)) check_prepared(rig, exercise);
        }
      },
      Breadth::few);
}

TEST_CASE("prepared operations stay right while others use the Replicator", "[suite]") {
  for_each_rig(
      [](Rig& rig) {
        Spec small{Op::broadcast, {{DType::int32, {19, 3}}, {DType::int8, {21, 5}}}};
        small.to.layout = Layout::stepped;
        const std::vector<Exercise> exercises = every_exercise(rig, small);
        std::vector<Operation> operations;
        for (const Exercise& exercise : exercises)
          operations.push_back(exercise.prepare(rig.replicator()));
        // This needs more scratch than any of those, and tables of its own.
        check(rig, {Op::all_reduce, mixed_gradients()});
        Meter meter(rig);
        for (std::size_t i = exercises.size(); i-- > 0;) {
          INFO(to_string(exercises[i].spec()));
          CHECK(operations[i].plan() != "");
          operations[i].run();
          CHECK(exercises[i].errors() == "");
          exercises[i].expect(meter);
        }
      },
      Breadth::few);
}

}  // namespace dp::test
