#include "command/running_jobs.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <map>

#include "values/files.hpp"
#include "values/text.hpp"

namespace dp::command {
namespace {

using detail::file_text;
using detail::names_in;
using detail::StatusRecord;
using Names = std::set<std::string>;
namespace fs = std::filesystem;

/// By inode. A forked child has its parent's files, but has not mapped them.
std::map<std::uint64_t, fs::path> status_files_of(const fs::path& process) {
  const std::string name = "/memfd:" + std::string(StatusRecord::file_name) + " (deleted)";
  std::map<std::uint64_t, fs::path> files;
  std::string maps;
  for (const std::string& number : names_in(process / "fd").value_or(Names())) {
    const fs::path file = process / "fd" / number;
    std::error_code error;
    struct stat status {};
    if (fs::read_symlink(file, error) != name || ::stat(file.c_str(), &status) != 0) continue;
    if (maps.empty()) maps = file_text(process / "maps");
    if (maps.find(" " + std::to_string(status.st_ino) + " ") != std::string::npos)
      files[status.st_ino] = file;
  }
  return files;
}

/// The process may be writing, so this prefers a reading that it has had twice.
std::string steady_text(const fs::path& file) {
  std::string text = file_text(file);
  for (int tries = 0; tries < 20 && std::exchange(text, file_text(file)) != text; ++tries) {
  }
  return text;
}

void add_page(RunningJobs& jobs, const ProcessPage& page) {
  for (std::vector<ProcessPage>& group : jobs.groups) {
    if (page.record.job != 0 && group.front().record.job == page.record.job)
      return group.push_back(page);
  }
  jobs.groups.push_back({page});
}

}  // namespace

RunningJobs find_running_jobs() {
  RunningJobs jobs;
  for (const std::string& name : names_in("/proc").value_or(Names())) {
    const fs::path process = "/proc/" + name;
    ProcessPage page;
    struct stat owner {};
    if (!detail::read_number(name, page.pid) || ::stat(process.c_str(), &owner) != 0 ||
        owner.st_uid != ::geteuid()) {
      continue;
    }
    for (const auto& [inode, file] : status_files_of(process)) {
      const std::string bytes = steady_text(file);
      std::uint32_t version = 0;
      bytes.copy(reinterpret_cast<char*>(&version), sizeof version);
      if (version == 0) continue;  // It is being opened or closed.
      if (version != StatusRecord::this_version || bytes.size() != sizeof page.record) {
        jobs.unreadable.push_back(page.pid);
        break;
      }
      std::memcpy(&page.record, bytes.data(), sizeof page.record);
      page.file = inode;
      const char state = detail::ProcessStat::of(process).state;
      page.stopped = state == 'T' || state == 't';
      page.program = file_text(process / "cmdline");
      std::replace(page.program.begin(), page.program.end(), '\0', ' ');
      page.program = std::string(detail::trimmed(page.program));
      if (page.record.size > 0) add_page(jobs, page);
    }
  }
  return jobs;
}

}  // namespace dp::command
