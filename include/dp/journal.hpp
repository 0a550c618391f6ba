#pragma once

#include <chrono>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "dp/device.hpp"

namespace dp {

/// One operation in the file that Options::journal names.
struct JournalRecord {
  using Time = std::chrono::time_point<std::chrono::system_clock, std::chrono::microseconds>;

  enum class Outcome : std::uint8_t {
    /// No end is recorded. Ends are not flushed, so after a power cut it may have just finished.
    in_flight,
    succeeded,
    failed,
  };

  std::uint64_t id = 0;  ///< Rises over the life of the file, across processes.
  Time began;
  std::int64_t pid = 0;
  std::string operation;
  std::vector<Device> devices;
  std::uint64_t bytes = 0;
  std::string route;  ///< Ends in "..." if it did not fit.
  Outcome outcome = Outcome::in_flight;
  std::optional<Time> ended;
};

struct Journal {
  std::vector<JournalRecord> records;    ///< Oldest first.
  std::vector<JournalRecord> in_flight;  ///< Those of `records` that have no end.
  std::size_t damaged = 0;               ///< Lines left out because they were torn or altered.
};

/// Throws InvalidArgument if the file cannot be read, is no journal, or is of a newer version.
Journal read_journal(const std::string& path);

/// One line for people to read, without a line end.
std::ostream& operator<<(std::ostream& out, const JournalRecord& record);

}  // namespace dp
