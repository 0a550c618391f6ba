#include "common/safetensors.hpp"

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string_view>
#include <system_error>
#include <tuple>

namespace dp::examples {
namespace {

struct StoredTensor {
  std::string name;
  DType dtype = DType::uint8;
  Shape shape;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

/// Quoted, and safe to print whatever the file holds.
std::string stored_name(const std::string& name) {
  return nlohmann::json(name.substr(0, 200))
      .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

/// What the file is instead, judged by its first bytes.
std::string mistaken_format(std::string_view start) {
  const auto begins = [&](std::string_view prefix) { return start.rfind(prefix, 0) == 0; };
  if (start.find("https://git-lfs") != std::string_view::npos) {
    return "is a Git LFS pointer, not the weights: run git lfs pull";
  }
  if (begins("PK\x03\x04") || begins("\x80")) {
    return "is a PyTorch pickle or a zip archive: take the model's .safetensors file";
  }
  if (begins("GGUF")) return "is a GGUF file: take the model's .safetensors file";
  if (begins("<")) return "is a web page: download the file itself (/resolve/, not /blob/)";
  if (begins("{")) return "is JSON, such as the index of a sharded model: give one of the shards";
  return "is not a safetensors file";
}

std::vector<std::int64_t> stored_numbers(const nlohmann::json& entry, const std::string& name,
                                         const std::string& key) {
  const auto list = entry.find(key);
  const auto fits = [](const nlohmann::json& item) {
    return item.is_number_unsigned() &&
           item.get<std::uint64_t>() <= std::uint64_t{std::numeric_limits<std::int64_t>::max()};
  };
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), fits)) {
    throw std::runtime_error("gives " + name + " no \"" + key + "\" of whole numbers from 0");
  }
  return list->get<std::vector<std::int64_t>>();
}

StoredTensor stored_tensor(const std::string& key, const nlohmann::json& entry) {
  static const std::map<std::string, DType> dtypes{
      {"BOOL", DType::boolean},
      {"I8", DType::int8},
      {"U8", DType::uint8},
      {"I16", DType::int16},
      {"U16", DType::uint16},
      {"I32", DType::int32},
      {"U32", DType::uint32},
      {"I64", DType::int64},
      {"U64", DType::uint64},
      {"F8_E4M3", DType::float8_e4m3},
      {"F8_E5M2", DType::float8_e5m2},
      {"F16", DType::float16},
      {"BF16", DType::bfloat16},
      {"F32", DType::float32},
      {"F64", DType::float64},
      {"C64", DType::complex64},
  };
  const std::string name = "tensor " + stored_name(key);
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) {
    throw std::runtime_error("gives " + name + " no \"dtype\"");
  }
  const auto known = dtypes.find(dtype->get<std::string>());
  if (known == dtypes.end()) {
    throw std::runtime_error("gives " + name + " the dtype " +
                             stored_name(dtype->get<std::string>()) + ", which dp does not know");
  }
  const std::vector<std::int64_t> offsets = stored_numbers(entry, name, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    throw std::runtime_error("gives " + name + " offsets that are not a start and an end");
  }
  StoredTensor tensor{key, known->second, stored_numbers(entry, name, "shape"),
                      static_cast<std::uint64_t>(offsets[0]),
                      static_cast<std::uint64_t>(offsets[1])};
  std::uint64_t bytes = size_of(tensor.dtype);
  bool overflow = false;
  for (const std::int64_t extent : tensor.shape) {
    overflow = __builtin_mul_overflow(bytes, extent, &bytes) || overflow;
  }
  if (overflow || bytes != tensor.end - tensor.begin) {
    throw std::runtime_error("gives " + name + " " + std::to_string(tensor.end - tensor.begin) +
                             " bytes, which does not fit its shape and dtype");
  }
  return tensor;
}

/// In memory order, having checked that they fill `data_bytes` without gap or overlap.
std::vector<StoredTensor> stored_tensors(const std::string& text, std::uint64_t data_bytes) {
  const nlohmann::json header = nlohmann::json::parse(text, nullptr, false);
  if (!header.is_object()) throw std::runtime_error("has a header that is not a JSON object");
  std::vector<StoredTensor> tensors;
  for (const auto& item : header.items()) {
    if (item.key() != "__metadata__") tensors.push_back(stored_tensor(item.key(), item.value()));
  }
  std::stable_sort(tensors.begin(), tensors.end(), [](const auto& a, const auto& b) {
    return std::tie(a.begin, a.end) < std::tie(b.begin, b.end);
  });
  std::uint64_t end = 0;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.begin != end) {
      throw std::runtime_error((tensor.begin < end ? "has an overlap" : "has a gap") +
                               (" before tensor " + stored_name(tensor.name)));
    }
    end = tensor.end;
  }
  if (end != data_bytes) {
    throw std::runtime_error((end > data_bytes ? "is cut short" : "has bytes of no tensor") +
                             (": its header describes " + std::to_string(end)) +
                             " bytes of data, and " + std::to_string(data_bytes) + " follow it");
  }
  return tensors;
}

Weights read_stored_weights(const std::string& path) {
  std::error_code error;
  const std::uint64_t file_bytes = std::filesystem::file_size(path, error);
  if (error) throw std::runtime_error("cannot be read as a file: " + error.message());
  std::ifstream in(path, std::ios::binary);
  const auto read = [&](void* to, std::uint64_t bytes) {
    if (in.read(static_cast<char*>(to), static_cast<std::streamsize>(bytes))) return;
    throw std::runtime_error("cannot be read: " + std::generic_category().message(errno));
  };

  constexpr std::uint64_t length_bytes = 8;
  if (file_bytes <= length_bytes) throw std::runtime_error("is too short to be a safetensors file");
  std::string start(std::min<std::uint64_t>(file_bytes, 64), '\0');
  read(start.data(), start.size());
  std::uint64_t header_bytes = 0;
  for (std::size_t i = length_bytes; i-- > 0;) {
    header_bytes = header_bytes << 8 | static_cast<unsigned char>(start[i]);
  }
  // A real length may begin like any other format, so that guess comes only after this test.
  if (start[length_bytes] != '{' || header_bytes >> 48 != 0) {
    throw std::runtime_error(mistaken_format(start));
  }
  if (header_bytes > most_safetensors_header_bytes) {
    throw std::runtime_error("claims a header of " + std::to_string(header_bytes) +
                             " bytes, and the limit is " +
                             std::to_string(most_safetensors_header_bytes));
  }
  if (header_bytes > file_bytes - length_bytes) {
    throw std::runtime_error("is cut short within its header");
  }
  std::string header(header_bytes, '\0');
  in.seekg(length_bytes);
  read(header.data(), header.size());

  Weights weights;
  weights.bytes = file_bytes - length_bytes - header_bytes;
  const std::vector<StoredTensor> stored = stored_tensors(header, weights.bytes);
  weights.data.reset(new (std::nothrow) std::byte[weights.bytes]);
  if (!weights.data) throw std::runtime_error("does not fit in this machine's memory");
  read(weights.data.get(), weights.bytes);
  for (const StoredTensor& tensor : stored) {
    void* data = weights.data.get() + tensor.begin;
    weights.tensors.push_back({tensor.name, {data, Device::host(), tensor.dtype, tensor.shape}});
  }
  return weights;
}

}  // namespace

Weights read_safetensors(const std::string& path) {
  try {
    return read_stored_weights(path);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(path + " " + error.what());
  }
}

}  // namespace dp::examples
