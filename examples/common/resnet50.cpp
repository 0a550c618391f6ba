#include "common/resnet50.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

namespace dp::examples {

void fill_with_noise(void* data, std::uint64_t bytes, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  for (std::uint64_t at = 0; at < bytes; at += 8) {
    const std::uint64_t word = random();
    std::memcpy(static_cast<std::byte*>(data) + at, &word, std::min<std::uint64_t>(8, bytes - at));
  }
}

Weights random_resnet50() {
  Weights weights;
  const auto add = [&](const std::string& name, const Shape& shape, DType dtype = DType::float32) {
    weights.tensors.push_back({name, {static_cast<void*>(nullptr), Device::host(), dtype, shape}});
    weights.bytes += weights.tensors.back().view.bytes();
  };
  const auto add_layer = [&](const std::string& convolution, const std::string& norm,
                             std::int64_t in, std::int64_t out, std::int64_t kernel) {
    add(convolution + ".weight", {out, in, kernel, kernel});
    for (const char* part : {".weight", ".bias", ".running_mean", ".running_var"}) {
      add(norm + part, {out});
    }
    add(norm + ".num_batches_tracked", {}, DType::int64);
  };

  add_layer("conv1", "bn1", 3, 64, 7);
  constexpr std::array<int, 4> blocks{3, 4, 6, 3};
  std::int64_t channels = 64;
  for (std::size_t stage = 0; stage < blocks.size(); ++stage) {
    const std::int64_t width = std::int64_t{64} << stage;
    for (int block = 0; block < blocks[stage]; ++block) {
      const std::string at =
          "layer" + std::to_string(stage + 1) + "." + std::to_string(block) + ".";
      add_layer(at + "conv1", at + "bn1", channels, width, 1);
      add_layer(at + "conv2", at + "bn2", width, width, 3);
      add_layer(at + "conv3", at + "bn3", width, 4 * width, 1);
      if (block == 0) add_layer(at + "downsample.0", at + "downsample.1", channels, 4 * width, 1);
      channels = 4 * width;
    }
  }
  add("fc.weight", {1000, channels});
  add("fc.bias", {1000});

  weights.data.reset(new std::byte[weights.bytes]);
  fill_with_noise(weights.data.get(), weights.bytes, 50);
  std::byte* next = weights.data.get();
  for (Weights::Entry& entry : weights.tensors) {
    entry.view = {static_cast<void*>(next), Device::host(), entry.view.dtype(), entry.view.shape()};
    next += entry.view.bytes();
  }
  return weights;
}

}  // namespace dp::examples
