#pragma once

#include "common/safetensors.hpp"

namespace dp::examples {

/// The 320 parameters and buffers of ResNet-50, with their usual names, full of random bytes.
Weights random_resnet50();

/// The same bytes for the same seed.
void fill_with_noise(void* data, std::uint64_t bytes, std::uint64_t seed);

}  // namespace dp::examples
