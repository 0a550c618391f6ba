#pragma once

#include <chrono>
#include <string>

#include "dp/report.hpp"
#include "shim/host.hpp"

namespace dp::detail::shim {

/// A communicator's file in the folder of dp run. Elsewhere it does nothing. Each member is for one
/// thread at a time, and a file that cannot be written costs only the summary.
class JobRecord {
 public:
  explicit JobRecord(Host& host);

  /// Whether to write after a transfer. It is often enough for a process that is killed, or that
  /// skips its exit handlers.
  bool is_due();
  void write(const Report& report, int ranks, bool in_one_process) const;
  void write_unprotected(int ranks) const;

  /// Whether this process has made one, and is no forked child that merely has its parent's.
  static bool any_in_this_process();

 private:
  void replace_file(const std::string& line) const;

  std::string path_;
  std::chrono::steady_clock::time_point due_{};
};

}  // namespace dp::detail::shim
