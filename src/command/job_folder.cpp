#include "command/job_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <fstream>
#include <set>
#include <sstream>

#include "dp/detail/processes/launcher.hpp"
#include "values/files.hpp"
#include "values/text.hpp"

namespace dp::command {
namespace {

using detail::CommunicatorRecord;
using detail::file_text;
using detail::FileDescriptor;
namespace fs = std::filesystem;

[[noreturn]] void throw_about(const fs::path& path, int error = errno) {
  throw std::system_error(error, std::generic_category(), path.string());
}

bool is_removed(const FileDescriptor& folder) {
  struct stat status {};
  return ::fstat(folder.get(), &status) != 0 || status.st_nlink == 0;
}

/// Another user can guess the name, so only a private folder of this user's will do.
FileDescriptor open_private_folder(const fs::path& path) {
  for (;;) {
    if (::mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) throw_about(path);
    FileDescriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    if (!folder && errno == ENOENT) continue;
    struct stat status {};
    if (!folder || ::fstat(folder.get(), &status) != 0) throw_about(path);
    if (status.st_uid != ::geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)) != 0)
      throw_about(path, EACCES);
    return folder;
  }
}

}  // namespace

JobFolder::JobFolder() {
  std::ostringstream name;
  name << "dp-run-" << ::geteuid() << '-' << std::hex;
  for (const int byte : detail::id_of_launched_job().value_or(CommunicatorId::make()).name)
    name << byte;
  path_ = fs::absolute(fs::temp_directory_path()) / name.str();
  // The last of an earlier run may remove the folder while this one waits for its lock.
  do {
    folder_ = open_private_folder(path_);
    // Whatever is there while nobody holds it was left by a run that was killed.
    if (::flock(folder_.get(), LOCK_EX | LOCK_NB) == 0 && !is_removed(folder_)) {
      for (const fs::path& file : fs::directory_iterator(path_)) fs::remove(file);
    }
    if (::flock(folder_.get(), LOCK_SH) != 0) throw_about(path_);
  } while (is_removed(folder_));
}

std::string JobFolder::once(const std::string& key,
                            const std::function<std::string()>& make) const {
  const fs::path file = path_ / ("once-" + std::to_string(std::hash<std::string>()(key)));
  const FileDescriptor lock(
      ::open(file.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!lock || ::flock(lock.get(), LOCK_EX) != 0) throw_about(file);
  std::string text = file_text(file);
  if (!text.empty()) return text;
  text = make();
  // Half a text would mislead the others, whereas without one they make their own.
  if (!(std::ofstream(file) << text << std::flush)) fs::resize_file(file, 0);
  return text;
}

std::optional<std::vector<CommunicatorRecord>> JobFolder::leave() {
  // Two that leave at once must not each see the other's lock.
  ::flock(folder_.get(), LOCK_UN);
  if (::flock(folder_.get(), LOCK_EX | LOCK_NB) != 0 || is_removed(folder_)) return std::nullopt;
  std::vector<CommunicatorRecord> records;
  for (const fs::path& file : std::set<fs::path>(fs::directory_iterator(path_), {})) {
    if (file.has_extension() ||
        file.filename().string().rfind(CommunicatorRecord::file_prefix) != 0)
      continue;
    if (auto record = detail::decode_communicator(file_text(file))) records.push_back(*record);
  }
  std::error_code ignored;  // A process that the program left behind may still be writing.
  fs::remove_all(path_, ignored);
  return records;
}

}  // namespace dp::command
