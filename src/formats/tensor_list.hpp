#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "dp/tensor_view.hpp"

namespace dp::formats {

/// A tensor's form, without its data.
struct ListedTensor {
  std::string name;
  DType dtype = DType::uint8;
  Shape shape;
  std::uint64_t bytes = 0;
};

inline constexpr std::uint64_t most_tensor_list_file_bytes = 16 << 20;
/// Of all the listed tensors together.
inline constexpr std::uint64_t most_listed_bytes = std::uint64_t{1} << 44;

/// Reads a table with a header and one tensor per line:
///
///     name          dtype    shape     bytes
///     conv1.weight  float32  64x3x7x7  37632
///     bn1.count     int64    scalar    8
///
/// Columns come in any order, apart by tabs, commas, semicolons, bars or spaces. Only dtype and
/// shape are needed; bytes must agree with them. Throws std::runtime_error, with the path, the line
/// and the cause. The list is never empty.
std::vector<ListedTensor> read_tensor_list(const std::string& path);

std::uint64_t total_bytes(const std::vector<ListedTensor>& tensors);

}  // namespace dp::formats
