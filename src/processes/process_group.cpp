#include "dp/detail/processes/process_group.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "dp/detail/driver/check.hpp"
#include "dp/detail/driver/sharing.hpp"
#include "dp/detail/values/log_line.hpp"
#include "processes/meeting_socket.hpp"
#include "processes/posted_error.hpp"
#include "processes/presence.hpp"
#include "processes/shared_file.hpp"

namespace dp::detail {

/// What one rank tells the others. Each counter is raised after what it announces is written.
struct Posts {
  std::uint64_t process;  ///< Its process_number(), written before its first gather.
  std::atomic<std::uint64_t> gathers;
  /// By the parity of the gather. No rank can be two ahead of one that is still reading.
  std::array<std::array<std::byte, ProcessGroup::most_gathered>, 2> gathered;
  std::atomic<std::uint32_t> notice_count;
  std::array<Notice, protocol::most_ranks + 1> notices;
  std::atomic<bool> failed;
  PostedError error;
  std::atomic<std::uint32_t> shrinks;
  std::uint64_t completed;
  CommunicatorId next_id;
};

/// The start of the shared file. It begins as zeros, and only the pages in use take memory.
struct Board {
  std::array<Presence, protocol::most_ranks> presences;
  std::array<Posts, protocol::most_ranks> posts;
  /// Rank 0 draws it before it admits anyone, since several groups may have had the same id.
  std::uint64_t job;
  std::atomic<int> first_failed;  ///< That rank plus 1, or 0.
  /// The latest try_to_meet: from the top its number, whether it was given up, and who has come.
  std::atomic<std::uint64_t> meeting;
  /// For each call of agree_on_survivors. The first rank to know the answer decides for all.
  std::array<std::atomic<protocol::RankSet>, std::size_t{2} * protocol::most_ranks> survivors;
};

namespace {

/// What map() gives starts here, which suits any page size.
constexpr std::uint64_t board_bytes = std::uint64_t{2} << 20;
static_assert(sizeof(Board) <= board_bytes);

/// How long rank 0 goes on admitting ranks after a failure, so that they can read about it.
constexpr std::chrono::seconds admission_after_failure(5);

/// Why a rank cannot be in one group with rank 0, or nothing.
std::optional<Mismatch> conflict(const Greeting& first, const Greeting& other) {
  if (other.version != first.version)
    return version_mismatch(other.rank, other.version, first.version);
  if (other.size == first.size) return std::nullopt;
  return Mismatch(communicator_call, other.rank,
                  "is one of " + std::to_string(other.size) + " ranks, and rank 0 one of " +
                      std::to_string(first.size) + ".");
}

Mismatch duplicate(int rank) { return {communicator_call, rank, "was taken by two processes."}; }

/// Never 0.
std::uint64_t job_of(const CommunicatorId& id) {
  std::uint64_t job = 0;
  for (const std::uint8_t byte : id.name) job = hash64(job, byte);
  return job | 1;
}

/// Random, and different in a forked child.
std::uint64_t process_number() {
  static const std::uint64_t drawn = job_of(CommunicatorId::make());
  return hash64(drawn, ::getpid());
}

Greeting greeting_of(const CommunicatorId& id, int rank, int size) {
  Greeting greeting;
  greeting.secret = id.secret;
  greeting.rank = rank;
  greeting.size = size;
  return greeting;
}

}  // namespace

struct ProcessGroup::State {
  void open(FileDescriptor shared, int rank, int size) {
    file = std::move(shared);
    mapping = map_shared_file(file, 0, board_bytes);
    board = reinterpret_cast<Board*>(mapping.get());
    board->posts.at(rank).process = process_number();
    presence.emplace(gsl::span(board->presences).first(size), rank);
  }
  bool is_gone(int rank) const {
    return board->presences.at(rank).state() >= Presence::State::left;
  }

  std::shared_ptr<void> real_time;
  FileDescriptor file;
  std::shared_ptr<std::byte> mapping;
  Board* board = nullptr;
  std::optional<PresenceThread> presence;
  std::mutex posting;
  std::array<std::uint32_t, protocol::most_ranks> notices_read{};
};

ProcessGroup::ProcessGroup(const Membership& membership, const Options& options,
                           const std::function<void()>& check)
    : options_(options),
      driver_(*options.backend.driver()),
      rank_(membership.rank),
      size_(membership.size),
      numbers_(membership.numbers),
      gpu_number_(membership.gpu_number),
      job_(job_of(membership.id)),
      state_(std::make_unique<State>()) {
  if (auto* sharing = dynamic_cast<Sharing*>(&driver_))
    state_->real_time = sharing->expect_other_processes();
  try {
    rank_ == 0 ? admit_others(membership.id, check) : ask_to_join(membership.id, check);
    const auto check_all = [&] {
      if (const std::exception_ptr error = failure()) std::rethrow_exception(error);
      check();
    };
    // Rank 0 may have found a conflict with a process that is none of these.
    check_all();
    gather(this, 0, check_all);
  } catch (...) {
    if (state_->presence) fail(std::current_exception());
    throw;
  }
}

ProcessGroup::~ProcessGroup() = default;

void ProcessGroup::admit_others(const CommunicatorId& id, const std::function<void()>& check) {
  state_->open(make_shared_file(), rank_, size_);
  job_ = state_->board->job = job_of(CommunicatorId::make());
  const Greeting own = greeting_of(id, rank_, size_);
  Listener listener(id, own);
  protocol::RankSet seen = protocol::only(0);
  const auto admit = [&](const Greeting& other) {
    std::optional<Mismatch> refusal = conflict(own, other);
    if (!refusal && protocol::has(seen, other.rank)) refusal = duplicate(other.rank);
    if (other.rank < size_) seen |= protocol::only(other.rank);
    if (refusal) fail(std::make_exception_ptr(*refusal));
    return !refusal;
  };
  std::optional<Duration> failed_at;
  const std::vector<int> absent = await("to join", [&] {
    check();
    listener.poll(state_->file, admit);
    if (!failed_at && failure()) failed_at = driver_.now();
    std::vector<int> missing;
    if (failed_at && driver_.now() - *failed_at >= admission_after_failure) return missing;
    for (int rank = 0; rank < size_; ++rank) {
      if (!protocol::has(seen, rank)) missing.push_back(rank);
    }
    return missing;
  });
  if (absent.empty() || failed_at) return;
  throw Timeout(std::string(communicator_call) + ": " + names_of(absent) + " did not join in " +
                duration_text(options_.caller_timeout) +
                ". All ranks must run as one user on one machine. If they are only slow, raise "
                "DP_CALLER_TIMEOUT.");
}

void ProcessGroup::ask_to_join(const CommunicatorId& id, const std::function<void()>& check) {
  const Greeting own = greeting_of(id, rank_, size_);
  Connector connector(id, own);
  std::optional<Greeting> first;
  FileDescriptor file;
  await("to join", [&] {
    check();
    first = connector.poll(file);
    return first ? std::vector<int>{} : std::vector{0};
  });
  if (!first) {
    throw Timeout(std::string(communicator_call) + ": " + name_of(0) + " did not answer " +
                  name_of(rank_) + " in " + duration_text(options_.caller_timeout) +
                  (connector.was_dropped()
                       ? ", and closed its connection. Pass every rank the whole of the same id."
                       : ". All ranks must run as one user on one machine. If it is only slow, "
                         "raise DP_CALLER_TIMEOUT."));
  }
  if (!file) throw conflict(*first, own).value_or(duplicate(rank_));
  state_->open(std::move(file), rank_, size_);
  job_ = state_->board->job;
}

bool ProcessGroup::is_in_this_process(int rank) const {
  return state_->board->posts.at(rank).process == process_number();
}

std::string ProcessGroup::name_of(int rank) const {
  const int pid = state_->board != nullptr ? state_->board->presences.at(rank).pid() : 0;
  return "rank " + std::to_string(number_of(rank)) +
         (pid != 0 ? " (pid " + std::to_string(pid) + ")" : "");
}

void ProcessGroup::describe(StatusRecord& record) const {
  record.job = job_;
  record.size = size_;
  std::swap(record.rows.front(), record.rows.at(rank_));
  for (int rank = 0; rank < size_; ++rank) record.rows.at(rank).number = number_of(rank);
}

std::string ProcessGroup::names_of(const std::vector<int>& ranks) const {
  std::vector<std::string> names(ranks.size());
  std::transform(ranks.begin(), ranks.end(), names.begin(),
                 [&](int rank) { return name_of(rank); });
  return some_of(std::move(names));
}

std::vector<int> ProcessGroup::await(const char* purpose,
                                     const std::function<std::vector<int>()>& missing) {
  std::vector<int> ranks;
  // There may be no Engine yet, so the wait has a page of its own.
  StatusPage page;
  StatusRecord::Wait shown{0, StatusRecord::Clock::now(), FixedText<200>(purpose)};
  const auto show = [&] {
    if (ranks.empty() || StatusRecord::Clock::now() - shown.since < shortest_shown_wait) return;
    if (std::exchange(shown.ranks, 0) == 0) {
      page.open("Communicator", driver_.environment().simulated, std::array{Device::host()});
      page.update([this](StatusRecord& record) { describe(record); });
    }
    for (const int rank : ranks) shown.ranks |= protocol::only(rank);
    page.update([&](StatusRecord& record) { record.rows.at(rank_).wait = shown; });
  };
  const auto wait = [&](Duration limit) {
    return poll_for(driver_, limit,
                    [&] {
                      ranks = missing();
                      show();
                      return Status::cuda(ranks.empty() ? 0 : cuda_code::not_ready, "");
                    })
        .ok();
  };
  const Duration patience = patience_before_logging(options_);
  if (wait(patience)) return ranks;
  log_line(options_.log, "Communicator: ",
           name_of(rank_) + " has waited " + duration_text(patience) + " for " + names_of(ranks) +
               " " + purpose);
  wait(options_.caller_timeout - patience);
  return ranks;
}

std::vector<const std::byte*> ProcessGroup::gather(const void* mine, std::size_t bytes,
                                                   const std::function<void()>& check) {
  auto& posts = state_->board->posts;
  const std::uint64_t number = posts.at(rank_).gathers + 1;
  std::memcpy(posts.at(rank_).gathered.at(number % 2).data(), mine, bytes);
  posts.at(rank_).gathers = number;
  const char* const purpose = "to start or split the Communicator";
  const std::vector<int> absent = await(purpose, [&] {
    std::vector<int> missing;
    for (int rank = 0; rank < size_; ++rank) {
      // This is read first, since a rank may give its value and then go.
      const bool never = posts.at(rank).failed || state_->is_gone(rank);
      if (posts.at(rank).gathers >= number) continue;
      if (never) std::rethrow_exception(failure() ? failure() : loss_of(rank));
      missing.push_back(rank);
    }
    if (missing.empty()) return missing;
    check();
    // Another thread may have aborted this rank.
    if (posts.at(rank_).failed) std::rethrow_exception(failure());
    return missing;
  });
  if (!absent.empty()) {
    throw Timeout(std::string(communicator_call) + ": " + name_of(rank_) + " waited " +
                  duration_text(options_.caller_timeout) + " for " + names_of(absent) + " " +
                  purpose + ". If that is only slow, raise DP_CALLER_TIMEOUT.");
  }
  std::vector<const std::byte*> parts(size_);
  for (int rank = 0; rank < size_; ++rank)
    parts[rank] = posts.at(rank).gathered.at(number % 2).data();
  return parts;
}

bool ProcessGroup::try_to_meet(std::uint32_t number, Duration patience) {
  constexpr std::uint64_t given_up = std::uint64_t{1} << protocol::most_ranks;
  std::atomic<std::uint64_t>& meeting = state_->board->meeting;
  const std::uint64_t empty = number * (2 * given_up);
  const std::uint64_t full = empty | protocol::first_ranks(size_);
  std::uint64_t seen = meeting;
  do {
    if (seen > full) return false;
  } while (!meeting.compare_exchange_weak(seen, std::max(seen, empty) | protocol::only(rank_)));
  const Duration since = driver_.now();
  for (seen = meeting; seen < full; seen = meeting) {
    if (driver_.now() - since < patience) {
      driver_.pause(since, since + patience);
    } else {
      meeting.compare_exchange_strong(seen, seen | given_up);
    }
  }
  return seen == full;
}

std::shared_ptr<std::byte> ProcessGroup::map(std::uint64_t bytes) {
  // The file is closed now, or else a forked child would keep it.
  return map_shared_file(std::exchange(state_->file, FileDescriptor()), board_bytes, bytes);
}

void ProcessGroup::post(const Notice& notice) {
  const std::lock_guard lock(state_->posting);
  Posts& own = state_->board->posts.at(rank_);
  own.notices.at(own.notice_count % own.notices.size()) = notice;
  ++own.notice_count;
}

std::optional<Notice> ProcessGroup::next_notice() {
  for (int rank = 0; rank < size_; ++rank) {
    const Posts& posts = state_->board->posts.at(rank);
    std::uint32_t& read = state_->notices_read.at(rank);
    if (read < posts.notice_count) return posts.notices.at(read++ % posts.notices.size());
  }
  return std::nullopt;
}

void ProcessGroup::fail(const std::exception_ptr& error) noexcept {
  const std::lock_guard lock(state_->posting);
  Board& board = *state_->board;
  Posts& own = board.posts[rank_];
  PostedError posted;
  try {
    posted = {error, name_of(rank_), number_of(rank_), board.presences[rank_].pid()};
  } catch (...) {  // NOLINT(bugprone-empty-catch): the others fail all the same, without the text.
  }
  if (!own.failed) own.error = posted;
  int none = 0;
  board.first_failed.compare_exchange_strong(none, rank_ + 1);
  own.failed = true;
  if (posted.is_loss_of(number_of(rank_))) board.presences[rank_].leave();
}

std::exception_ptr ProcessGroup::failure() const {
  Board& board = *state_->board;
  if (const int first = board.first_failed) return board.posts.at(first - 1).error.error();
  for (int rank = 0; rank < size_; ++rank) {
    if (board.presences.at(rank).state() == Presence::State::dead) return loss_of(rank);
  }
  return nullptr;
}

std::exception_ptr ProcessGroup::loss_of(int rank) const {
  Presence& presence = state_->board->presences.at(rank);
  if (!state_->is_gone(rank)) return nullptr;
  return std::make_exception_ptr(RankLost(
      std::string(communicator_call) + ": " + name_of(rank) +
          (presence.state() == Presence::State::dead
               ? " has died."
               : " has exited or destroyed its handle, while other ranks wait for it.") +
          " The outputs of calls that had not finished are undefined." +
          (has_remote_ranks()
               ? ""
               : " If the Communicator had started, the other ranks can go on with shrink()."),
      number_of(rank), presence.pid()));
}

bool ProcessGroup::is_stopped(int rank) const {
  return state_->presence && protocol::has(state_->presence->stopped(), rank);
}

bool ProcessGroup::leave(Duration patience) {
  state_->board->presences.at(rank_).leave();
  return poll_for(driver_, patience,
                  [&] {
                    int gone = 0;
                    for (int rank = 0; rank < size_; ++rank) gone += state_->is_gone(rank) ? 1 : 0;
                    return Status::cuda(gone == size_ ? 0 : cuda_code::not_ready, "");
                  })
      .ok();
}

ProcessGroup::Survivors ProcessGroup::agree_on_survivors(std::uint64_t completed) {
  constexpr const char* call = "dp::Communicator::shrink";
  Board& board = *state_->board;
  Posts& own = board.posts.at(rank_);
  const std::uint32_t round = own.shrinks;
  if (round == board.survivors.size())
    throw InvalidArgument(call, "this Communicator", "has been shrunk too often");
  if (round == 0) {
    own.completed = completed;
    own.next_id = CommunicatorId::make();
  }
  ++own.shrinks;

  std::atomic<protocol::RankSet>& decided = board.survivors.at(round);
  const protocol::RankSet before =
      round == 0 ? protocol::first_ranks(size_) : board.survivors.at(round - 1).load();
  protocol::RankSet come = 0;
  await("to call shrink()", [&] {
    std::vector<int> missing;
    come = 0;
    for (int rank = 0; rank < size_ && decided == 0; ++rank) {
      if (!protocol::has(before, rank) || state_->is_gone(rank)) continue;
      if (board.posts.at(rank).shrinks > round) {
        come |= protocol::only(rank);
      } else {
        missing.push_back(rank);
      }
    }
    return missing;
  });
  protocol::RankSet undecided = 0;
  decided.compare_exchange_strong(undecided, come);
  if (!protocol::has(decided, rank_)) {
    throw Timeout(std::string(call) + ": the other ranks have gone on without " + name_of(rank_) +
                  ", for which they waited longer than DP_CALLER_TIMEOUT.");
  }

  Survivors survivors{{}, {}, own.completed};
  for (int rank = 0; rank < size_; ++rank) {
    if (!protocol::has(decided, rank)) continue;
    survivors.ranks.push_back(rank);
    survivors.completed = std::min(survivors.completed, board.posts.at(rank).completed);
  }
  // A rank that is still in the round before must not meet those in this one.
  survivors.id = board.posts.at(survivors.ranks.front()).next_id;
  survivors.id.name[0] ^= static_cast<std::uint8_t>(round);
  return survivors;
}

}  // namespace dp::detail
