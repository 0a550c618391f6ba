#include "dp/detail/group/stream_group.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>

namespace dp::detail {
namespace {
constexpr const char* split_call = "dp::Communicator::split";
}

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
  return members_by_color<Member>(
      choices, engine_.engine().ranks(), [&](int, const DeviceList& devices) {
        return make_leaked_in_child<StreamGroup>(devices, engine_.engine().options(), child_probe_);
      });
}

StreamGroup::Member StreamGroup::split(int rank, Choice choice) {
  engine_.check();
  if (engine_.network() != nullptr) return split_machines(choice);
  if (ProcessGroup* processes = engine_.processes()) return split_processes(*processes, choice);
  const auto work = [this](Meeting& meeting) {
    std::vector<Choice> choices(meeting.posts.size());
    std::memcpy(choices.data(), meeting.gathered.data(), meeting.gathered.size());
    meeting.members = split(choices);
  };
  return std::move(meet(split_call, rank, &choice, sizeof choice, work)->members[rank]);
}

void StreamGroup::all_gather(const char* call, int rank, const void* mine, void* all,
                             std::size_t bytes) {
  engine_.check();
  if (engine_.processes() != nullptr) return engine_.all_gather(mine, all, bytes);
  const std::shared_ptr<Meeting> meeting = meet(call, rank, mine, bytes, [](Meeting&) {});
  std::memcpy(all, meeting->gathered.data(), meeting->gathered.size());
}

bool StreamGroup::Meeting::gather() {
  const auto text = [](const Post& post) {
    return std::string(post.call) + " with " + std::to_string(post.bytes.size()) + " bytes";
  };
  const Post& first = posts.front().value();
  for (int rank = 0; rank < static_cast<int>(posts.size()); ++rank) {
    const Post& post = posts[rank].value();
    gathered += post.bytes;
    if (post.call == first.call && post.bytes.size() == first.bytes.size()) continue;
    odd_rank = rank;
    difference = "called " + text(post) + ", and rank 0 " + text(first);
    return false;
  }
  return true;
}

std::shared_ptr<StreamGroup::Meeting> StreamGroup::meet(const char* call, int rank,
                                                        const void* mine, std::size_t bytes,
                                                        const std::function<void(Meeting&)>& work) {
  const DeviceList& devices = engine_.engine().ranks();
  const Duration limit = engine_.engine().options().caller_timeout;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  std::unique_lock lock(mutex_);
  if (!meeting_) (meeting_ = std::make_shared<Meeting>())->posts.resize(devices.size());
  std::shared_ptr<Meeting> meeting = meeting_;
  auto& posts = meeting->posts;
  if (posts[rank]) {
    throw InvalidArgument(
        call, "this rank",
        "is in " + std::string(posts[rank].value().call) + " already, on another thread");
  }
  posts[rank] = {call, std::string(static_cast<const char*>(mine), bytes)};
  const auto leave = gsl::finally([&post = posts[rank]] { post.reset(); });
  const auto first_absent = [&] {
    return std::find(posts.begin(), posts.end(), std::nullopt) - posts.begin();
  };

  if (first_absent() == static_cast<std::ptrdiff_t>(devices.size())) {
    meeting->complete = true;
    meeting_.reset();
    lock.unlock();
    try {
      if (meeting->gather()) work(*meeting);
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
    throw Timeout(std::string(call) + ": rank " + std::to_string(absent) + " (" +
                      to_string(devices[absent]) + ") did not call it in " + duration_text(limit) +
                      (std::string_view(call) == split_call
                           ? ". One thread that drives all ranks passes all their handles to the "
                             "static split()."
                           : ". It waits for all ranks, so each needs a thread of its own."),
                  {devices[absent]});
  }
  if (meeting->odd_rank != 0) throw Mismatch(call, meeting->odd_rank, meeting->difference);
  if (meeting->error) std::rethrow_exception(meeting->error);
  return meeting;
}

}  // namespace dp::detail
