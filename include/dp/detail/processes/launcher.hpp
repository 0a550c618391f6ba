#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "dp/detail/processes/all_ranks.hpp"
#include "dp/detail/values/machines.hpp"

// The ways for a process to learn its Membership.

namespace dp::detail {

/// From the variables that torchrun, mpirun or srun set. The id has no secret. Throws
/// InvalidArgument unless all ranks are on one machine.
Membership membership_from_environment(std::string_view call);

/// Names that job, on however many machines. Empty unless this is one of several ranks of one.
std::optional<CommunicatorId> id_of_launched_job();

/// Whether the launcher, if there is one, says that it has started ranks on other machines too.
std::optional<bool> launched_on_several_machines();

/// The same in processes that can meet on a socket, and different in all others.
std::string machine_name();

/// An id without a secret, which only that text gives.
CommunicatorId id_named(const std::string& text);

struct Placement {
  Machines machines;
  Membership membership;  ///< Among the processes of this one's machine.
};

/// Passes an id round for each machine. If it throws, it does so on all ranks.
Placement placement_among(std::string_view call, const AllRanks& all);

}  // namespace dp::detail
