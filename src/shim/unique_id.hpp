#pragma once

#include <string>

#include "dp/communicator_id.hpp"
#include "shim/abi.hpp"

// An id is held as a string: the bytes of an init's unique ids, and after those the splits and
// shrinks that have led to a communicator.

namespace dp::detail::shim {

/// A random id that the real NCCL does not take.
UniqueId make_own_id();
bool is_own_id(const std::string& id);
std::string bytes_of(const UniqueId* ids, int count = 1);

/// Under which the processes of this machine that have the id can meet.
CommunicatorId meeting_id(const std::string& id);

}  // namespace dp::detail::shim
