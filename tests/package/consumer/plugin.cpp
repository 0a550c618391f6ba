#include "plugin.hpp"

#include <algorithm>
#include <dp/dlpack.hpp>
#include <dp/dp.hpp>
#include <numeric>
#include <vector>

bool broadcast_arrives(const dp::sim::Machine& machine) {
  std::vector<float> values(1000);
  std::iota(values.begin(), values.end(), 1.0F);
  const dp::TensorView source(gsl::span<float>(values), dp::Device::host());

  dp::TensorList targets;
  for (const dp::Device device : machine.devices()) {
    targets.emplace_back(machine.allocate(device, source.bytes()), device, source.dtype(),
                         source.shape());
  }

  dp::Options options;
  options.backend = machine.backend();
  dp::Replicator replicator(machine.devices(), options);
  replicator.broadcast(source, targets);

  return std::all_of(targets.begin(), targets.end(), [&](const dp::TensorView& target) {
    return std::equal(values.begin(), values.end(), target.data<float>());
  });
}
