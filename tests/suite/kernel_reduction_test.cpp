// Blocking reductions with buffers of the default size, which gives a Communicator's kernels room.

#include <catch2/matchers/catch_matchers_string.hpp>

#include "dp/detail/execution/allowed_transports.hpp"
#include "suite/common.hpp"

namespace dp::test {
namespace {

using Catch::Matchers::EndsWith;

void for_each_with_kernels(const std::function<void(Rig&, Replicator&)>& body) {
  bool ran = false;
  for_each_rig(
      [&](Rig& rig) {
        Options options = rig.options();
        options.bucket_bytes = Options().bucket_bytes;
        options.staging_bytes = Options().staging_bytes;
        const bool nccl_first = options.transports[0] == Transport::nccl;
        if (options.transports.back() != Transport::staged ||
            (nccl_first && detail::has_chosen_order(options))) {
          return;
        }
        std::shared_ptr<void> own;
        std::shared_ptr<void>& kept = rig.machine() ? own : rig.kept("Replicator with kernels");
        if (!kept) kept = std::make_shared<Replicator>(rig.devices(), options);
        body(rig, *std::static_pointer_cast<Replicator>(kept));
        ran = true;
      },
      Coverage::few);
  if (!ran) SKIP("The transports allowed rule the kernels out.");
}

void check_by_kernels(Rig& rig, Replicator& replicator, Spec spec) {
  spec.rounding = true;
  INFO(to_string(spec));
  const CheckedOperation checked(rig, spec);
  const Report before = replicator.report();
  checked.run(replicator);
  // Whatever the route, they reduce in rank order and round once.
  CHECK(checked.errors(false) == "");
  const Report after = replicator.report();
  CHECK_THAT(after.last_route, EndsWith("kernels"));
  CHECK(new_fallbacks(before, after) == 0);
  CHECK(after.verified_operations == before.verified_operations + 1);
  CHECK(after[Transport::nccl].bytes == before[Transport::nccl].bytes);
  const std::uint64_t carried = after[Transport::p2p].bytes - before[Transport::p2p].bytes +
                                after[Transport::staged].bytes - before[Transport::staged].bytes;
  CHECK(outside("bytes between ranks", carried, checked.traffic().between_ranks) == "");
}

}  // namespace

TEST_CASE("kernels take a small reduction of every kind and dtype", "[suite][kernels]") {
  for_each_with_kernels([](Rig& rig, Replicator& replicator) {
    int variant = 0;
    for (const DType dtype : reducible_dtypes) {
      for (const Reduction reduction : all_reductions) {
        ++variant;
        const Op op = reducing_ops.at(variant % 3);
        check_by_kernels(rig, replicator,
                         {op, {{dtype, {83}}}, variant, 0, {}, reduction, variant % 2 == 0});
      }
    }
  });
}

TEST_CASE("kernels take lists, strides and pieces, in place or not", "[suite][kernels]") {
  for_each_with_kernels([](Rig& rig, Replicator& replicator) {
    for (const Op op : reducing_ops) {
      for (const bool in_place : {false, true}) {
        Spec spec{op, mixed_gradients(), 1, 0, {}, Reduction::mean, in_place};
        spec.from.skew = 1;
        check_by_kernels(rig, replicator, spec);
        spec.tensors = {{DType::float32, {60, 151}}};
        spec.from = {in_place ? Layout::row_major : Layout::transposed};
        check_by_kernels(rig, replicator, spec);
      }
    }
  });
}

}  // namespace dp::test
