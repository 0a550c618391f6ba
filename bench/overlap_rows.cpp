// What a large all-reduce costs the matrix products that run beside it.

#include "matrix_products.hpp"
#include "rows.hpp"

namespace dp::bench {
namespace {

Result beside_products(StreamRig& rig, Transport transport, const std::string& route) {
  const MatrixProducts products(rig.devices()[0], rig.compute_stream());
  const Collective work(rig.devices(), CollectiveKind::all_reduce, 256 * mib);
  std::vector<Contender> contenders{rig.with_dp("dp", work, transport),
                                    rig.with_nccl(work),
                                    {"alone", products.expectation(), [] {}}};
  std::map<std::string, std::vector<double>> samples;
  std::vector<double>* latest = nullptr;  // A sample is read when the next run starts.
  for (Contender& each : contenders) {
    // The products go first, so that their kernel is never loaded while a rank waits.
    each.enqueue = [&, collective = each.enqueue, own = &samples[each.name]] {
      if (latest != nullptr) latest->push_back(products.microseconds());
      latest = own;
      products.enqueue(8 * rig.ranks());
      collective();
    };
  }
  products.expectation().reset();
  Result result = rig.compare(contenders);
  for (const auto& [name, times] : samples) {
    result.counters.emplace_back(name + "_products", median(times));
  }
  const double alone = time_in(result, "alone_products");
  result.lines = {
      {"slowdown of matrix products beside a checked all_reduce of 256 MiB, and NCCL's", route,
       time_in(result, "dp_products") / alone, time_in(result, "nccl_products") / alone},
      {"us until both have finished, beside NCCL (the products alone)", route, result.microseconds,
       time_in(result, "nccl"), std::nullopt, figure(time_in(result, "alone"))}};
  return result;
}

}  // namespace

void add_overlap_rows(Table& table, StreamRig& rig) {
  table.add(rig.row_name("overlap/pieces"),
            [&] { return beside_products(rig, Transport::p2p, "pieces route"); });
  table.add(rig.row_name("overlap/nccl"),
            [&] { return beside_products(rig, Transport::nccl, "nccl route"); });
}

}  // namespace dp::bench
