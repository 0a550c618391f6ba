#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "dp/tensor_view.hpp"

namespace dp::examples {

/// Named tensors in one block of host memory.
struct Weights {
  struct Entry {
    std::string name;
    TensorView view;
  };

  std::vector<Entry> tensors;  ///< In memory order.
  std::shared_ptr<std::byte[]> data;
  std::uint64_t bytes = 0;
};

inline constexpr std::uint64_t most_safetensors_header_bytes = 16 << 20;

/// Reads a whole .safetensors file. Throws std::runtime_error, with the path and the cause, before
/// it reads any data if the header does not account for exactly the bytes that follow it.
Weights read_safetensors(const std::string& path);

}  // namespace dp::examples
