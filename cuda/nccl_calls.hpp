#pragma once

#include "dp/detail/driver/communicators.hpp"
#include "nccl_loader.hpp"

namespace dp::detail::gpu {

/// Makes the NCCL call that one rank's operation stands for. Its device must be current.
Status issue(const Nccl& api, const NcclOperation& op, ncclComm_t handle);

}  // namespace dp::detail::gpu
