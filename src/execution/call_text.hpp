#pragma once

#include <string>

#include "dp/detail/protocol/launch.hpp"

// The words that a Communicator's errors share.

namespace dp::detail {

inline constexpr const char* final_remedy =
    " The Communicator has failed. Its streams are held until each rank calls synchronize() or "
    "abort(), and the outputs of calls that had not finished are undefined.";

/// "all_reduce (sum) of 1024 float32", for an encoded protocol::Signature.
inline std::string call_text(std::uint64_t encoded) {
  const auto call = protocol::Signature::decoded(encoded);
  std::string text(call.kind == CollectiveKind::send ? "a message" : name_of(call.kind));
  if (call.kind == CollectiveKind::barrier) return text;
  if (is_reduction(call.kind)) text += " (" + std::string(to_string(call.reduction)) + ")";
  text += " of " + std::to_string(call.elements) + " " + std::string(to_string(call.dtype));
  return has_root(call.kind) ? text + " with root " + std::to_string(call.root) : text;
}

/// What a rank did, whose call is not that of `witness`.
inline std::string mismatch_text(std::uint64_t call, const std::string& witness,
                                 std::uint64_t witness_call) {
  return "queued " + call_text(call) +
         (call == witness_call ? " with other sizes, dtypes or memory orders in its list than " +
                                     witness + ", or in training for another replica or step"
                               : ", and " + witness + " " + call_text(witness_call)) +
         ".";
}

}  // namespace dp::detail
