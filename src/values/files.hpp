#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <set>
#include <sstream>
#include <string>

// Readers for the system's files, which may come and go meanwhile.

namespace dp::detail {

/// Empty if it cannot be read.
inline std::string file_text(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

/// Nothing if the folder cannot be read.
inline std::optional<std::set<std::string>> names_in(const std::filesystem::path& folder) {
  std::error_code error;
  std::set<std::string> names;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.insert(entry->path().filename());
  }
  return error ? std::nullopt : std::optional(names);
}

/// What /proc/PID/stat says. A process that has gone reads as a zombie.
struct ProcessStat {
  std::string name;
  char state = 'Z';
  std::int64_t parent = 0;
  std::int64_t start = 0;  ///< In clock ticks since the boot.

  static ProcessStat of(const std::filesystem::path& process) {
    const std::string line = file_text(process / "stat");
    // The name may hold anything, so the fields are counted from its end.
    const std::size_t begin = line.find('(') + 1;
    const std::size_t end = line.rfind(')');
    ProcessStat stat{line.substr(begin, end - begin)};
    std::istringstream fields(line.substr(end + 1));
    fields >> stat.state >> stat.parent;
    std::string skipped;
    for (int field = 5; field < 22; ++field) fields >> skipped;
    fields >> stat.start;
    return stat;
  }
};

}  // namespace dp::detail
