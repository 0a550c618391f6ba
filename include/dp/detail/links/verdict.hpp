#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "dp/detail/driver/process_state.hpp"
#include "dp/options.hpp"
#include "dp/report.hpp"

namespace dp::detail {

/// Why no group in the process may use a link.
struct LinkVerdict {
  LinkState state = LinkState::failed;  ///< Or corrupt, hung, suspended or unproved.
  int code = 0;
  std::string reason;
  Duration expires = Duration::max();  ///< On the driver's clock. Only that of an error does.

  /// A copy over it may hang, so only a child process may try it again.
  bool needs_child() const { return state != LinkState::failed && state != LinkState::corrupt; }
};

/// Why no group in the process may use NCCL.
struct NcclVerdict {
  Fallback::Cause cause = Fallback::Cause::nccl_error;
  int code = 0;
  std::string reason;
  bool needs_child = false;  ///< It ended a child process, and would end this one.
  Duration expires = Duration::max();

  /// Whether NCCL returned an error, as opposed to hanging or giving wrong bytes.
  bool is_for_error() const {
    return !needs_child && (cause == Fallback::Cause::nccl_error ||
                            (cause == Fallback::Cause::nccl_init && code != 0));
  }
};

/// What the process has found out about its links and NCCL.
struct Verdicts {
  std::map<GpuPair, LinkVerdict> links;
  std::optional<NcclVerdict> nccl;
  /// The links whose probes came to an end, here or in a child, so that no child need try them.
  std::set<GpuPair> tried_links;
  /// The GPUs on which NCCL has run without ending this process.
  std::set<Device> tried_nccl;

  const LinkVerdict* find(const GpuPair& link) const {
    const auto found = links.find(link);
    return found == links.end() ? nullptr : &found->second;
  }
};

}  // namespace dp::detail
