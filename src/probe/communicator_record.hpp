#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dp/report.hpp"

namespace dp::detail {

/// What a process under dp run tells it about one communicator.
struct CommunicatorRecord {
  /// The start of its file's name, in the job's folder.
  static constexpr std::string_view file_prefix = "communicator-";

  int pid = 0;
  int ranks = 0;
  /// If not, this is one of those ranks, with calls that went to NCCL, and the rest is empty.
  bool is_protected = false;
  std::vector<Device> devices = {};
  std::uint64_t operations = 0;
  std::string last_route = {};
  std::array<std::uint64_t, all_transports.size()> bytes = {};
  std::vector<Fallback> fallbacks = {};
  /// If not, `pid` is that of this machine's first rank, and `devices` has this machine's alone.
  bool in_one_process = true;
};

/// As for the probe's records.
std::string encode(CommunicatorRecord record);
std::optional<CommunicatorRecord> decode_communicator(std::string_view line);

}  // namespace dp::detail
