#pragma once

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>

namespace gpt {

/// A UTF-8 file's bytes, without a byte order mark and with "\n" for each line's end.
inline std::string read_text(const std::string& path) {
  if (std::filesystem::is_directory(path)) throw std::runtime_error(path + " is a folder");
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(path + ": " + std::strerror(errno));
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  if (bytes.find('\0') != std::string::npos)
    throw std::runtime_error(path + " has zero bytes, as UTF-16 does. Save it as UTF-8");
  std::string text;
  for (std::size_t i = bytes.rfind("\xef\xbb\xbf", 0) == 0 ? 3 : 0; i < bytes.size(); ++i) {
    if (bytes[i] != '\r' || bytes[i + 1] != '\n') text += bytes[i] == '\r' ? '\n' : bytes[i];
  }
  return text;
}

}  // namespace gpt
