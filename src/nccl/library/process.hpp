#pragma once

#include "nccl/stand_in.hpp"

namespace dp::detail::nccl {

/// The one behind the exported functions. It is never destroyed.
StandIn& stand_in() noexcept;

}  // namespace dp::detail::nccl
