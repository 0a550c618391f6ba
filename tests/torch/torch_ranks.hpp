#pragma once

#include <functional>
#include <future>
#include <vector>

#include "torch_rig.hpp"

namespace dp::test {

/// Gives each of the rig's GPUs a rank and a thread. Catch2's macros do not work there.
inline void on_ranks(const TorchRig& rig,
                     const std::function<void(const Communicator&, c10::Device)>& body) {
  const auto run = [&](const Communicator& comm) {
    try {
      at::set_num_threads(1);
      body(comm, rig.gpu(comm.rank()));
    } catch (const std::exception& error) {
      comm.abort(error.what());
      throw;
    }
  };
  std::vector<std::future<void>> threads;
  for (const Communicator& comm : Communicator::all(TorchDevices(rig.gpus()), rig.options))
    threads.push_back(std::async(std::launch::async, run, comm));
  for (std::future<void>& thread : threads) thread.get();
}

/// The names of the parameters whose values differ. With sharding, gradients may.
inline std::string value_differences(const torch::nn::Module& a, const torch::nn::Module& b,
                                     double tolerance) {
  std::string names;
  const auto others = b.named_parameters();
  for (const auto& each : a.named_parameters()) {
    if (!alike(each.value(), others[each.key()], tolerance)) names += each.key() + " ";
  }
  return names;
}

}  // namespace dp::test
