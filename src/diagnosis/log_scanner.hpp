#pragma once

#include <cstdint>
#include <iosfwd>
#include <set>
#include <string>
#include <vector>

#include "diagnosis/known_errors.hpp"

namespace dp::detail::diagnosis {

/// A known error that a log holds.
struct Occurrence {
  const KnownError* error = nullptr;
  std::uint64_t line = 0;   ///< The first that has it.
  std::size_t column = 0;   ///< Where its message ends there.
  std::string quote;        ///< That line, or its part around the message.
  std::uint64_t count = 0;  ///< Of the lines that have it.
  std::set<int> xids;
};

struct ScannedLog {
  std::uint64_t lines = 0;
  std::vector<Occurrence> occurrences;  ///< In the table's order.
};

/// Reads a log once, and keeps only the first line of each error. Throws as read_log_lines() does.
ScannedLog scan_log(std::istream& in);

}  // namespace dp::detail::diagnosis
