// The members of StreamGroup for ranks that each have a process.

#include <algorithm>

#include "dp/detail/driver/devices.hpp"
#include "dp/detail/group/stream_group.hpp"
#include "dp/detail/processes/launcher.hpp"

namespace dp::detail {
namespace {

int position_in(const std::vector<int>& ranks, int rank) {
  return static_cast<int>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
}

}  // namespace

StreamGroup::Member StreamGroup::join(const Membership& membership, std::optional<Device> device,
                                      Options options, const std::function<void()>& check) {
  Driver& driver = *options.backend.driver();
  driver.process().throw_if_inherited(communicator_call);
  check_options(communicator_call, options);
  // They meet before any GPU is touched, so that a rank whose GPU is unusable can tell the others.
  auto processes = std::make_unique<ProcessGroup>(membership, options, check);
  try {
    if (!device) device = membership.rank % count_gpus(driver, communicator_call);
  } catch (...) {
    processes->fail(std::current_exception());
    throw;
  }
  return {make_leaked_in_child<StreamGroup>(std::move(processes), *device, std::move(options)),
          membership.rank};
}

StreamGroup::Member StreamGroup::join(std::string_view call, const AllRanks& all,
                                      std::optional<Device> device, const Options& options,
                                      std::optional<Device> gpu_number) {
  Placement placement = placement_among(call, all);
  placement.membership.gpu_number = gpu_number;
  // A rank that refused its options would leave the others of its machine waiting to meet it.
  all.together([&] { check_options(communicator_call, options); });
  if (placement.machines.count() == 1) return join(placement.membership, device, options);
  std::shared_ptr<StreamGroup> group;
  all.together([&] { group = join(placement.membership, device, options).group; });
  group->engine_.connect(all, placement.machines);
  return {group, all.rank()};
}

StreamGroup::Member StreamGroup::join_ranks(const std::vector<int>& ranks,
                                            const CommunicatorId& id) {
  const ProcessGroup& processes = *engine_.processes();
  return join({id,
               position_in(ranks, processes.rank()),
               static_cast<int>(ranks.size()),
               {},
               engine_.gpu_number()},
              engine_.devices().front(), engine_.engine().options(), [&] {
                for (const int rank : ranks) {
                  if (const std::exception_ptr loss = processes.loss_of(rank))
                    std::rethrow_exception(loss);
                }
              });
}

StreamGroup::Member StreamGroup::split_processes(ProcessGroup& processes, Choice choice) {
  const std::lock_guard lock(mutex_);
  std::vector<Choice> choices;
  std::vector<CommunicatorId> ids;
  try {
    choices = processes.all_gather(choice);
    ids = processes.all_gather(CommunicatorId::make());
  } catch (...) {
    engine_.fail(std::current_exception());
    throw;
  }
  if (choice.color < 0) return {};
  const std::vector<int> ranks = ranks_of_color(choices, choice.color);
  return join_ranks(ranks, ids[ranks.front()]);
}

/// The program's all-gather is gone, so each new group gathers through this one. They need
/// different numbers of rounds, and every rank takes part until all groups are made.
StreamGroup::Member StreamGroup::split_machines(Choice choice) {
  struct Part {
    bool joining;
    std::array<std::byte, ProcessGroup::most_gathered> bytes;
  };
  const std::lock_guard lock(mutex_);
  std::vector<Choice> choices(engine_.devices().size());
  engine_.all_gather(&choice, choices.data(), sizeof choice);
  const std::vector<int> ranks = ranks_of_color(choices, choice.color);

  std::vector<Part> parts(choices.size());
  const auto run_round = [&](const Part& own) {
    engine_.all_gather(&own, parts.data(), sizeof own);
  };
  const auto gather_in_group = [&](const void* mine, void* all, std::size_t bytes) {
    Part own{true, {}};
    std::memcpy(own.bytes.data(), mine, bytes);
    run_round(own);
    for (std::size_t i = 0; i < ranks.size(); ++i)
      std::memcpy(static_cast<std::byte*>(all) + i * bytes, parts[ranks[i]].bytes.data(), bytes);
  };
  Member member;
  std::exception_ptr error;
  try {
    const AllRanks all(gather_in_group, position_in(ranks, engine_.network()->rank),
                       static_cast<int>(ranks.size()));
    if (choice.color >= 0) {
      member = join("dp::Communicator::split", all, engine_.devices().front(),
                    engine_.engine().options(), engine_.gpu_number());
    }
  } catch (...) {
    error = std::current_exception();
  }
  do {
    run_round({});
  } while (std::any_of(parts.begin(), parts.end(), [](const Part& part) { return part.joining; }));
  if (error) std::rethrow_exception(error);
  return member;
}

StreamGroup::Member StreamGroup::shrink(int rank, ProcessGroup::Survivors& survivors) {
  if (engine_.processes() == nullptr) {
    throw InvalidArgument("dp::Communicator::shrink", "this Communicator",
                          "has all its ranks in one process, so none can have been lost. Make a "
                          "new one with Communicator::all");
  }
  if (engine_.network() != nullptr) {
    throw InvalidArgument("dp::Communicator::shrink", "this Communicator",
                          "is on several machines, whose ranks cannot agree on who is left. Call "
                          "abort(), and make a new one with Communicator::from_all_gather");
  }
  const std::uint64_t completed = engine_.stop(rank);
  const std::lock_guard lock(mutex_);
  for (;;) {
    survivors = engine_.processes()->agree_on_survivors(completed);
    try {
      return join_ranks(survivors.ranks, survivors.id);
    } catch (const RankLost&) {  // NOLINT(bugprone-empty-catch): all the others try again too.
    }
  }
}

}  // namespace dp::detail
