#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "nccl_group.hpp"

namespace dp::detail::simulation {

class SimCommunicators final : public Communicators {
 public:
  explicit SimCommunicators(std::shared_ptr<World> world)
      : owner_(std::move(world)), world_(*owner_) {}

  /// Begins the init, on GPUs that exist. Needs the lock.
  Status start(gsl::span<const Device> ranks);

  Status poll() override;
  Status launch(gsl::span<const NcclOperation> operations) override;
  std::string last_message() override;
  Status launch_rank(const NcclOperation& operation) override;
  Status poll_rank(int rank) override;
  bool revoke() noexcept override;
  bool revoke_failed() noexcept override;
  void begin_abort() noexcept override;
  Status poll_abort() noexcept override;

 private:
  /// A group that NCCL's background thread has yet to enqueue.
  struct Launch {
    std::shared_ptr<NcclGroup> group;
    std::vector<std::pair<SimStream*, int>> streams;  ///< Each stream once, with its rank.
    std::thread::id thread;
    bool hangs = false;
  };

  /// A collective that the ranks launch one by one.
  struct Joint {
    Launch whole;                      ///< It has a group once the last part is being enqueued.
    std::vector<NcclOperation> calls;  ///< By rank.
    JobPtr job;
    std::size_t enqueued = 0;
    int failing_rank = -1;
  };

  struct Rank {
    /// What any rank has launched and this one has yet to enqueue, oldest first.
    std::deque<std::shared_ptr<Joint>> joints;
    std::optional<Launch> launch;  ///< Its part of the first of those.
    std::uint64_t pending_polls = 0;
  };

  static constexpr const char* poll_call = "ncclCommGetAsyncError";

  Status fail(int code, const char* call, std::string message);
  Status misuse(int code, const char* call, const std::string& problem);
  Status collect_streams(gsl::span<const NcclOperation> operations, Launch& launch);
  /// Takes the host's time for a group of so many calls.
  void spend_on_group(std::size_t calls);
  Status check_health(GpuSet gpus);
  /// Whether a fault makes a launch fail, which fail_launch() then does.
  bool launch_fails(std::uint64_t bytes);
  Status fail_launch();
  Status apply_faults(Launch& launch, std::uint64_t bytes);
  void count(const NcclGroup& group);
  /// Keeps the streams and the calling thread from other use, until take_launch().
  Status begin_launch(Launch launch, std::optional<Launch>& slot, std::uint64_t& pending_polls);
  /// Ends a launch in progress, of which there must be one.
  Launch take_launch(std::optional<Launch>& slot);
  /// Counts a poll, and says whether it is one of those that report no result.
  bool still_pending(std::uint64_t& pending_polls);
  Status async_error();
  bool direct(int from_rank, int to_rank) const;
  /// As NCCL does, it goes by the links' kinds and measures nothing.
  std::vector<int> choose_ring() const;
  bool open_links(const NcclGroup& group);
  void route(Exchange& exchange, Job& job);
  void corrupt(NcclGroup& group);
  JobPtr new_job(std::size_t streams);
  /// Gives the job its work. At least one of its streams must not have it yet.
  void load(Job& job, const Launch& launch);
  void push(const JobPtr& job, const Launch& launch);
  void enqueue(const Launch& launch);
  void cancel_jobs();

  Status open_joint(const NcclCall& call);
  /// Polls a rank that has a launch in progress.
  Status advance(Rank& rank);
  Status enqueue_part(Rank& rank);

  std::shared_ptr<World> owner_;
  World& world_;
  std::vector<int> gpus_;  // By rank.
  std::vector<int> ring_;
  GpuSet gpu_set_ = 0;

  std::uint64_t pending_polls_ = 0;
  bool init_hangs_ = false;
  bool initialised_ = false;
  std::optional<Launch> launch_;
  std::vector<Rank> ranks_;
  bool rank_launched_ = false;  // Since the latest poll that succeeded.
  bool fails_after_enqueue_ = false;
  Status state_ = Status::nccl(0, poll_call);
  std::string message_;
  std::vector<std::weak_ptr<Job>> jobs_;
  bool revoked_ = false;
  bool abort_failed_ = false;  // The latest attempt had no effect.
  std::optional<Mark> aborted_;
};

}  // namespace dp::detail::simulation
