#pragma once

#include <algorithm>
#include <cstring>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "dp/communicator_id.hpp"
#include "dp/detail/driver/driver.hpp"
#include "dp/detail/processes/status_page.hpp"
#include "dp/report.hpp"

namespace dp::detail {

inline constexpr const char* communicator_call = "dp::Communicator";

/// A process's place among those that are to meet.
struct Membership {
  CommunicatorId id;
  int rank = 0;
  int size = 1;
  /// If other machines have ranks too, the number that each of these has among all.
  std::vector<int> numbers = {};
  /// After a split or a shrink, what reports and Options::avoid_links have been calling its GPU.
  std::optional<Device> gpu_number = std::nullopt;
};

/// One process's word to all that a link, or NCCL, is out of use.
struct Notice {
  int a = -1;  ///< The ranks at the link's ends, or -1 for NCCL.
  int b = -1;
  LinkState state = LinkState::failed;
  std::optional<Fallback::Cause> cause;  ///< Empty if it counts as no fallback.
  int code = 0;
  FixedText<1000> reason;
};

/// The ranks of one machine, which as a rule have a process each. They meet once on a socket, and
/// from then on only through shared memory, so that none depends on another to pass anything on.
/// Any thread may call it, but only one at a time may wait in it.
class ProcessGroup {
 public:
  /// The most bytes that a rank can give to all_gather.
  static constexpr std::size_t most_gathered = 4096;

  /// Those who go on after a failure.
  struct Survivors {
    std::vector<int> ranks;
    CommunicatorId id;            ///< For their next meeting.
    std::uint64_t completed = 0;  ///< The least that any of them gave.
  };

  /// Waits for all the others, for up to Options::caller_timeout. Meanwhile it calls `check`, which
  /// may throw.
  ProcessGroup(
      const Membership& membership, const Options& options,
      const std::function<void()>& check = [] {});
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  ~ProcessGroup();

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool has_remote_ranks() const { return !numbers_.empty(); }
  /// The number by which the program knows that rank.
  int number_of(int rank) const { return has_remote_ranks() ? numbers_.at(rank) : rank; }
  std::optional<Device> gpu_number() const { return gpu_number_; }
  /// Whether that rank is in this very process, which a pid cannot tell between containers.
  bool is_in_this_process(int rank) const;
  /// "rank 2 (pid 4711)".
  std::string name_of(int rank) const;
  /// Makes a record of one rank into that of this process's place among all.
  void describe(StatusRecord& record) const;

  /// Waits for every rank's value. It throws if a rank fails or goes before it has given one, and
  /// so either on every rank or on none.
  template <class T>
  std::vector<T> all_gather(const T& mine) {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= most_gathered);
    const std::vector<const std::byte*> parts = gather(&mine, sizeof mine, [] {});
    std::vector<T> all(parts.size());
    for (std::size_t i = 0; i < all.size(); ++i) std::memcpy(&all[i], parts[i], sizeof(T));
    return all;
  }
  void barrier() { all_gather(char{}); }
  /// Whether every rank gives true.
  bool everywhere(bool own) {
    const std::vector<int> all = all_gather(own ? 1 : 0);
    return std::count(all.begin(), all.end(), 0) == 0;
  }
  /// A barrier that ranks may skip. It returns true on all of them if all call it with this number
  /// before one has run out of patience, and otherwise on none. Numbers start at 1, and rise. After
  /// true, a barrier must come before the next meeting.
  bool try_to_meet(std::uint32_t number, Duration patience);

  /// Zeroed memory that is the same in every process, though not at the same address. Each rank
  /// calls it once, with the same size. A forked child does not have it.
  std::shared_ptr<std::byte> map(std::uint64_t bytes);

  /// A rank posts at most one for each of its own links, and one for NCCL until all have read it.
  void post(const Notice& notice);
  /// One that this process has not had yet, its own included. For one thread at a time.
  std::optional<Notice> next_notice();

  /// Tells the others of its first error. After any Unrecoverable they take this rank for lost.
  void fail(const std::exception_ptr& error) noexcept;
  /// The first failure that any rank has told of, or else RankLost for one that has died, or null.
  std::exception_ptr failure() const;
  /// RankLost if that rank has died or left, and otherwise null.
  std::exception_ptr loss_of(int rank) const;
  /// Whether its process is alive and has not run for some seconds, as after SIGSTOP.
  bool is_stopped(int rank) const;

  /// Says that this rank touches no other's memory any more. Returns whether all the others have
  /// said so or died, for which it waits up to `patience`.
  bool leave(Duration patience);

  /// Waits until each rank has called it as often, or is gone, or until Options::caller_timeout.
  /// All who return have the same result. Throws Timeout if they have left this rank out.
  Survivors agree_on_survivors(std::uint64_t completed);

 private:
  struct State;

  void admit_others(const CommunicatorId& id, const std::function<void()>& check);
  void ask_to_join(const CommunicatorId& id, const std::function<void()>& check);
  std::vector<const std::byte*> gather(const void* mine, std::size_t bytes,
                                       const std::function<void()>& check);
  /// Polls until `missing` gives no rank, and returns its last answer if it times out.
  std::vector<int> await(const char* purpose, const std::function<std::vector<int>()>& missing);
  std::string names_of(const std::vector<int>& ranks) const;

  const Options options_;
  Driver& driver_;
  int rank_;
  int size_;
  std::vector<int> numbers_;
  std::optional<Device> gpu_number_;
  std::uint64_t job_;  // StatusRecord's.
  std::unique_ptr<State> state_;
};

}  // namespace dp::detail
