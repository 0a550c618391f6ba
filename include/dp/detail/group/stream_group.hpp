#pragma once

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "dp/detail/execution/stream_engine.hpp"

namespace dp::detail {

/// The ranks behind some Communicator handles: their engine, and the place where their threads
/// meet. Any thread may call it.
class StreamGroup {
 public:
  /// Where a rank wants to go in a split. A negative color is nowhere.
  struct Choice {
    int color;
    int key;
  };
  /// Where it has gone. The group is null for nowhere.
  struct Member {
    std::shared_ptr<StreamGroup> group;
    int rank = 0;
  };

  StreamGroup(DeviceList ranks, Options options, ChildProbe child_probe)
      : child_probe_(child_probe), engine_(std::move(ranks), std::move(options), child_probe) {}

  /// Makes this process's rank, and waits for the others. Without a device it takes the GPU with
  /// the rank's number on its machine, counted round. `check` is ProcessGroup's.
  static Member join(
      const Membership& membership, std::optional<Device> device, Options options,
      const std::function<void()>& check = [] {});
  /// The same for ranks on any machines. `gpu_number` is Membership's.
  static Member join(std::string_view call, const AllRanks& all, std::optional<Device> device,
                     const Options& options, std::optional<Device> gpu_number = std::nullopt);
  StreamGroup(std::unique_ptr<ProcessGroup> processes, Device device, Options options)
      : engine_(std::move(processes), device, std::move(options)) {}

  StreamEngine& engine() { return engine_; }

  /// In the order of their keys.
  static std::vector<int> ranks_of_color(const std::vector<Choice>& choices, int color);
  /// Calls `make(color, devices)` for each color, and gives each rank that group and its place in
  /// it. `devices` has every rank's device.
  template <class AnyMember, class Make>
  static std::vector<AnyMember> members_by_color(const std::vector<Choice>& choices,
                                                 const DeviceList& devices, const Make& make) {
    std::vector<AnyMember> members(choices.size());
    std::set<int> made;
    for (const Choice& choice : choices) {
      if (choice.color < 0 || !made.insert(choice.color).second) continue;
      const std::vector<int> ranks = ranks_of_color(choices, choice.color);
      DeviceList own;
      for (const int rank : ranks) own.push_back(devices[rank]);
      const auto group = make(choice.color, own);
      int place = 0;
      for (const int rank : ranks) members[rank] = {group, place++};
    }
    return members;
  }
  /// Takes every rank's choice, and makes a group for each color.
  std::vector<Member> split(const std::vector<Choice>& choices);
  /// The same for a thread per rank. It waits for the others, and the last to come does the work.
  Member split(int rank, Choice choice);

  /// Puts the `bytes` at `mine` of every rank into `all`, and waits for the others. There is at
  /// least one byte.
  void all_gather(const char* call, int rank, const void* mine, void* all, std::size_t bytes);

  /// Ends this group, and makes one of the processes that call it too.
  Member shrink(int rank, ProcessGroup::Survivors& survivors);

 private:
  struct Meeting {
    struct Post {
      std::string_view call;
      std::string bytes;
    };
    std::vector<std::optional<Post>> posts;  ///< By rank.
    bool complete = false;                   ///< All have come, so none may leave.
    bool done = false;
    std::string gathered;
    std::vector<Member> members;
    int odd_rank = 0;  ///< The first whose post is unlike rank 0's, or 0.
    std::string difference;
    std::exception_ptr error;

    /// Joins the posts' bytes. False if one is unlike rank 0's.
    bool gather();
  };

  /// Waits for every rank's thread. The last to come gathers their bytes and runs `work`.
  std::shared_ptr<Meeting> meet(const char* call, int rank, const void* mine, std::size_t bytes,
                                const std::function<void(Meeting&)>& work);
  Member split_processes(ProcessGroup& processes, Choice choice);
  Member split_machines(Choice choice);
  /// Joins `ranks` of this group's processes, in that order, unless one of them goes first.
  Member join_ranks(const std::vector<int>& ranks, const CommunicatorId& id);

  ChildProbe child_probe_ = nullptr;
  StreamEngine engine_;
  std::mutex mutex_;  // Among processes it is held for a whole split or shrink.
  std::condition_variable changed_;
  std::shared_ptr<Meeting> meeting_;
};

}  // namespace dp::detail
