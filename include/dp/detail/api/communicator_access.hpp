#pragma once

#include "dp/communicator.hpp"
#include "dp/detail/group/stream_group.hpp"

namespace dp::detail {

/// What dp reads of a Communicator beyond its public members.
struct CommunicatorAccess {
  static StreamGroup& group(const Communicator& communicator) { return communicator.group(); }
};

}  // namespace dp::detail
