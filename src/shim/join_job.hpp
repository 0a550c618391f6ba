#pragma once

#include "shim/bootstrap.hpp"

namespace dp::detail::shim {

/// Makes one rank of a stream clique whose other ranks may be anywhere: on threads of this process,
/// in other processes, or on other machines. Only the last needs the real NCCL, and an id of its
/// own.
Member join_job(Host& host, Bootstrap& bootstrap, const Applicant& applicant);

/// The same for ranks that are known to be on this machine. `gpu_number` is Membership's.
Member join_machine(Host& host, Bootstrap& bootstrap, const Applicant& applicant,
                    std::optional<Device> gpu_number = std::nullopt);

/// Wraps one rank of a job's group. Between machines it waits for the others.
Member member_of(Host& host, const std::string& id, StreamGroup::Member joined);

}  // namespace dp::detail::shim
