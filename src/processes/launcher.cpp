#include "dp/detail/processes/launcher.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "dp/detail/values/hash.hpp"
#include "dp/error.hpp"
#include "processes/meeting_socket.hpp"
#include "values/files.hpp"
#include "values/text.hpp"

namespace dp::detail {
namespace {

/// The variables that a launcher sets.
struct Launcher {
  const char* marker;  ///< One that no launcher later in the list sets.
  const char* rank;
  const char* size;
  const char* local_size;  ///< This and the next may be null, or unset.
  const char* machines;
  std::array<const char*, 3> job;  ///< Together these tell one run of a job from any other.
  bool job_repeats;                ///< They do not, so the launcher's process counts too.
};

/// One that runs inside another comes first, as torchrun does under srun.
constexpr std::array<Launcher, 5> launchers{{
    {"TORCHELASTIC_RUN_ID",
     "RANK",
     "WORLD_SIZE",
     "LOCAL_WORLD_SIZE",
     nullptr,
     {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"},
     true},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     nullptr,
     {"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"},
     false},
    {"MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", nullptr, {}, true},
    {"RANK",
     "RANK",
     "WORLD_SIZE",
     "LOCAL_WORLD_SIZE",
     "SLURM_STEP_NUM_NODES",
     {"MASTER_PORT", "SLURM_JOB_ID"},
     true},
    {"SLURM_STEP_NUM_TASKS",
     "SLURM_PROCID",
     "SLURM_STEP_NUM_TASKS",
     nullptr,
     "SLURM_STEP_NUM_NODES",
     {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"},
     false},
}};

constexpr const char* one_machine =
    ". For ranks on several machines, use dp::from_mpi or Communicator::from_all_gather";

std::string_view variable(const char* name) {
  const char* value = name != nullptr ? std::getenv(name) : nullptr;
  return value != nullptr ? trimmed(value) : "";
}

int number_in(std::string_view call, const char* name, std::optional<int> if_unset = std::nullopt) {
  const std::string_view text = variable(name);
  int number = 0;
  if (text.empty() && if_unset) return *if_unset;
  if (read_number(text, number)) return number;
  throw InvalidArgument(call, name,
                        text.empty() ? "is not set" : "is '" + std::string(text) + "', no number");
}

bool started_with(const std::string& process, std::string_view name) {
  std::ifstream file(process + "/environ");
  for (std::string entry; std::getline(file, entry, '\0');) {
    if (starts_with(entry, std::string(name) + "=")) return true;
  }
  return false;
}

/// The pid and start time of the nearest ancestor that lacks the variable. It is the launcher,
/// whatever shells lie between.
std::string launcher_process(std::string_view marker) {
  for (std::string pid = std::to_string(::getppid());;) {
    const ProcessStat process = ProcessStat::of("/proc/" + pid);
    if (!started_with("/proc/" + pid, marker)) return pid + "@" + std::to_string(process.start);
    pid = std::to_string(process.parent);
  }
}

const Launcher* find_launcher() {
  const auto is_set = [](const Launcher& each) { return !variable(each.marker).empty(); };
  const auto* const found = std::find_if(launchers.begin(), launchers.end(), is_set);
  return found != launchers.end() ? found : nullptr;
}

}  // namespace

CommunicatorId id_named(const std::string& text) {
  std::array<std::uint64_t, 2> hashes{0, 1};
  for (const char letter : text) {
    for (std::uint64_t& hash : hashes) hash = hash64(hash, static_cast<unsigned char>(letter));
  }
  CommunicatorId id;
  std::memcpy(id.name.data(), hashes.data(), id.name.size());
  return id;
}

// Processes can meet on a socket only under one kernel, and in one network namespace. Those that
// NCCL is told are on different machines count as such here too.
std::string machine_name() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network {};
  ::stat("/proc/self/ns/net", &network);
  return boot + " " + std::to_string(network.st_ino) + " " + std::string(variable("NCCL_HOSTID"));
}

std::optional<bool> launched_on_several_machines() {
  const Launcher* const found = find_launcher();
  if (found == nullptr) return std::nullopt;
  if (const std::string_view local = variable(found->local_size); !local.empty())
    return local != variable(found->size);
  const std::string_view machines = variable(found->machines);
  return machines.empty() ? std::nullopt : std::optional(machines != "1");
}

std::optional<CommunicatorId> id_of_launched_job() {
  const Launcher* const found = find_launcher();
  int size = 0;
  if (found == nullptr || !read_number(variable(found->size), size) || size < 2)
    return std::nullopt;
  std::string job = found->job_repeats ? launcher_process(found->marker) : "";
  for (const char* name : found->job) job.append("\n").append(variable(name));
  return trimmed(job).empty() ? std::nullopt : std::optional(id_named(job));
}

Membership membership_from_environment(std::string_view call) {
  const Launcher* const found = find_launcher();
  if (found == nullptr) {
    throw InvalidArgument(call, "the environment",
                          "has no launcher's variables. Start the program with torchrun, mpirun or "
                          "srun, or set RANK, WORLD_SIZE and a MASTER_PORT that names the job");
  }
  const int rank = number_in(call, found->rank);
  const int size = number_in(call, found->size);
  if (const int local = number_in(call, found->local_size, size); local != size) {
    throw InvalidArgument(
        call, found->local_size,
        "is " + std::to_string(local) + " of " + counted(size, "rank") + one_machine);
  }
  if (const int machines = number_in(call, found->machines, 1); machines != 1) {
    throw InvalidArgument(call, found->machines, "is " + std::to_string(machines) + one_machine);
  }
  const std::optional<CommunicatorId> id = id_of_launched_job();
  if (size > 1 && !id) {
    throw InvalidArgument(call, found->job[0],
                          "is not set, so this job cannot be told from another");
  }
  return {id ? *id : CommunicatorId::make(), rank, size};
}

Placement placement_among(std::string_view call, const AllRanks& all) {
  /// Its layout never changes, so that any two versions can name each other.
  struct Part {
    CommunicatorId id;
    int rank = -1;
    std::uint32_t version = Greeting::this_version;
    FixedText<400> machine;
  };
  const std::vector<Part> parts = all.all_gather(Part{
      CommunicatorId::make(), all.rank(), Greeting::this_version, FixedText<400>(machine_name())});
  std::vector<std::string> names;
  for (int rank = 0; rank < all.size(); ++rank) {
    if (parts[rank].rank != rank) {
      throw InvalidArgument(
          call, "all_gather",
          "did not put the bytes of rank " + std::to_string(rank) + " in its place");
    }
    if (parts[rank].version != parts[0].version)
      throw version_mismatch(rank, parts[rank].version, parts[0].version);
    names.push_back(parts[rank].machine.str());
  }
  const Machines machines(names);
  if (machines.count() > Machines::most) {
    throw InvalidArgument(call, "the ranks",
                          "are on " + std::to_string(machines.count()) +
                              " machines, and the most is " + std::to_string(Machines::most));
  }
  for (int machine = 0; machine < machines.count(); ++machine) {
    if (machines.size_of(machine) <= static_cast<int>(protocol::most_ranks)) continue;
    throw InvalidArgument(call,
                          "the machine of rank " + std::to_string(machines.ranks_on(machine)[0]),
                          "has " + std::to_string(machines.size_of(machine)) +
                              " ranks, and the most is " + std::to_string(protocol::most_ranks));
  }
  const std::vector<int>& ranks = machines.ranks_on(machines.machine_of(all.rank()));
  return {machines,
          {parts[ranks.front()].id, machines.index_of(all.rank()), static_cast<int>(ranks.size()),
           machines.count() > 1 ? ranks : std::vector<int>{}}};
}

}  // namespace dp::detail
