#include "dp/detail/group/stream_group.hpp"

#include <algorithm>
#include <chrono>

namespace dp::detail {

std::vector<int> StreamGroup::ranks_of_color(const std::vector<Choice>& choices, int color) {
  std::vector<int> ranks;
  for (int rank = 0; rank < static_cast<int>(choices.size()); ++rank) {
    if (choices[rank].color == color) ranks.push_back(rank);
  }
  std::stable_sort(ranks.begin(), ranks.end(),
                   [&](int a, int b) { return choices[a].key < choices[b].key; });
  return ranks;
}

std::vector<StreamGroup::Member> StreamGroup::split(const std::vector<Choice>& choices) {
  engine_.check();
  std::vector<Member> members(choices.size());
  for (std::size_t first = 0; first < choices.size(); ++first) {
    if (choices[first].color < 0 || members[first].group) continue;
    const std::vector<int> ranks = ranks_of_color(choices, choices[first].color);
    DeviceList devices;
    for (const int rank : ranks) devices.push_back(engine_.engine().ranks()[rank]);
    const auto group =
        make_leaked_in_child<StreamGroup>(devices, engine_.engine().options(), child_probe_);
    for (std::size_t i = 0; i < ranks.size(); ++i) members[ranks[i]] = {group, static_cast<int>(i)};
  }
  return members;
}

StreamGroup::Member StreamGroup::split(int rank, Choice choice) {
  constexpr const char* call = "dp::Communicator::split";
  engine_.check();
  if (engine_.network() != nullptr) return split_machines(choice);
  if (ProcessGroup* processes = engine_.processes()) return split_processes(*processes, choice);
  const DeviceList& devices = engine_.engine().ranks();
  const Duration limit = engine_.engine().options().caller_timeout;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  std::unique_lock lock(mutex_);
  if (!meeting_) (meeting_ = std::make_shared<Meeting>())->choices.resize(devices.size());
  const std::shared_ptr<Meeting> meeting = meeting_;
  auto& choices = meeting->choices;
  if (choices[rank])
    throw InvalidArgument(call, "this rank", "is in a split already, on another thread");
  choices[rank] = choice;
  const auto leave = gsl::finally([&] { choices[rank].reset(); });
  const auto first_absent = [&] {
    return std::find(choices.begin(), choices.end(), std::nullopt) - choices.begin();
  };

  if (first_absent() == static_cast<std::ptrdiff_t>(devices.size())) {
    meeting->complete = true;
    meeting_.reset();
    lock.unlock();
    try {
      std::vector<Choice> all;
      for (const std::optional<Choice>& each : choices) all.push_back(each.value());
      meeting->members = split(all);
    } catch (...) {
      meeting->error = std::current_exception();
    }
    lock.lock();
    meeting->done = true;
    changed_.notify_all();
  }
  // Nothing wakes this wait when a rank aborts, so it looks now and then.
  while (!changed_.wait_for(lock, std::chrono::milliseconds(10), [&] { return meeting->done; })) {
    if (meeting->complete) continue;
    engine_.check();
    if (std::chrono::steady_clock::now() < deadline) continue;
    const std::ptrdiff_t absent = first_absent();
    throw Timeout(
        std::string(call) + ": rank " + std::to_string(absent) + " (" + to_string(devices[absent]) +
            ") did not call it in " + duration_text(limit) +
            ". One thread that drives all ranks passes all their handles to the static split().",
        {devices[absent]});
  }
  if (meeting->error) std::rethrow_exception(meeting->error);
  return std::move(meeting->members[rank]);
}

}  // namespace dp::detail
