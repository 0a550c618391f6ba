#include "shim/job_record.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <fstream>

#include "probe/communicator_record.hpp"

namespace dp::detail::shim {
namespace {

std::atomic<pid_t> recording_process{0};

}  // namespace

JobRecord::JobRecord(Host& host) : path_(host.job_folder()) {
  if (path_.empty()) return;
  // Processes in different PID namespaces, or long after each other, may have the same pid.
  const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
  static std::atomic<int> count{0};
  recording_process = ::getpid();
  path_.append("/").append(CommunicatorRecord::file_prefix);
  path_ += std::to_string(now) + "-" + std::to_string(::getpid()) + "-" + std::to_string(++count);
}

bool JobRecord::any_in_this_process() { return recording_process == ::getpid(); }

bool JobRecord::is_due() {
  if (path_.empty()) return false;
  const auto now = std::chrono::steady_clock::now();
  if (now < due_) return false;
  due_ = now + std::chrono::milliseconds(100);
  return true;
}

void JobRecord::write(const Report& report, int ranks, bool in_one_process) const {
  if (path_.empty()) return;
  CommunicatorRecord record{::getpid(),       ranks, true, report.ranks, report.operations,
                            report.last_route};
  for (std::size_t i = 0; i < all_transports.size(); ++i)
    record.bytes.at(i) = report.transports.at(i).bytes;
  record.fallbacks = report.fallbacks;
  record.in_one_process = in_one_process;
  replace_file(encode(std::move(record)));
}

void JobRecord::write_unprotected(int ranks) const {
  if (!path_.empty()) replace_file(encode(CommunicatorRecord{::getpid(), ranks}));
}

void JobRecord::replace_file(const std::string& line) const {
  // dp run reads no file with an extension, so it never sees half a line.
  const std::string draft = path_ + ".new";
  if (std::ofstream(draft) << line << std::endl) std::rename(draft.c_str(), path_.c_str());
}

}  // namespace dp::detail::shim
