#include "shim/join_job.hpp"

#include <cstring>

#include "dp/detail/driver/devices.hpp"
#include "dp/detail/driver/sharing.hpp"
#include "dp/detail/execution/nccl_session.hpp"
#include "dp/detail/processes/launcher.hpp"
#include "shim/stream_clique.hpp"
#include "shim/unique_id.hpp"

namespace dp::detail::shim {
namespace {

/// Reaches ranks on any machine through NCCL's sockets, which work wherever its id does.
class NcclAllGather {
 public:
  NcclAllGather(const Options& options, const Applicant& applicant)
      : options_(options),
        driver_(*options.backend.driver()),
        applicant_(applicant),
        session_(driver_, options.nccl_timeout) {}

  bool has_started() const { return started_; }

  /// Starts NCCL's init the first time, and says whether every rank has joined it. Throws if it has
  /// failed.
  bool is_ready() {
    if (!std::exchange(started_, true)) start();
    const Status status = session_.poll();
    if (!status.pending()) require(status);
    return status.ok();
  }

  /// The same, but it waits for up to `limit`.
  bool becomes_ready(Duration limit) {
    const auto poll = [this] {
      applicant_.check();
      return Status::cuda(is_ready() ? 0 : cuda_code::not_ready, "");
    };
    return poll_for(driver_, limit, poll).ok();
  }

  void operator()(const void* mine, void* all, std::size_t bytes) {
    if (!stream_) {
      stream_ = make_stream(driver_, applicant_.device, communicator_call);
      buffer_ =
          Memory::try_allocate(driver_, Device::host(),
                               applicant_.ranks * ProcessGroup::most_gathered, communicator_call);
    }
    if (!buffer_) throw NcclError(nccl_code::system_error, "host memory could not be pinned");
    std::byte* const own = buffer_.data() + applicant_.rank * bytes;
    std::memcpy(own, mine, bytes);
    const NcclOperation operation{
        0,
        stream_.get(),
        {CollectiveKind::all_gather, 0, bytes, DType::uint8, Reduction::sum},
        own,
        buffer_.data()};
    require(session_.communicators().launch({&operation, 1}), true);
    require(poll_for(driver_, options_.caller_timeout, [&] {
      applicant_.check();
      const Status status = session_.poll();
      return status.ok() ? driver_.query_stream({applicant_.device, stream_.get()}) : status;
    }));
    std::memcpy(all, buffer_.data(), applicant_.ranks * bytes);
  }

  /// An abort would drop what NCCL has yet to send to slower ranks.
  void close() { session_.communicators().begin_close(); }

 private:
  void start() {
    if (const std::string problem = driver_.load_nccl(options_.nccl_path).problem; !problem.empty())
      refuse(problem);
    open_devices(driver_, communicator_call, {&applicant_.device, 1});
    NcclMembership membership{{}, applicant_.rank, applicant_.ranks, true};
    applicant_.id.copy(membership.id.data(), membership.id.size());
    require(session_.begin([&](std::unique_ptr<Communicators>& made) {
      return sharing_of(driver_).connect_rank(applicant_.device, membership, made);
    }),
            true);
  }

  void require(Status status, bool may_be_pending = false) {
    if (status.ok() || (may_be_pending && status.pending())) return;
    refuse(status.pending() ? "a rank did not answer in time" : session_.explain(status));
  }
  [[noreturn]] static void refuse(const std::string& problem) {
    throw NcclError(nccl_code::system_error,
                    "only NCCL can reach ranks on other machines, and " + problem);
  }

  const Options& options_;
  Driver& driver_;
  const Applicant& applicant_;
  bool started_ = false;
  OwnedStream stream_;
  Memory buffer_;
  NcclSession session_;  // It goes first, and ends any kernel that uses those two.
};

std::unique_ptr<ProcessGroup> meet_on_machine(const Options& options, const Applicant& applicant,
                                              std::optional<Device> gpu_number,
                                              const std::function<void()>& check) {
  if (applicant.ranks > static_cast<int>(protocol::most_ranks)) {
    throw NcclError(nccl_code::invalid_usage,
                    "dp takes at most " + std::to_string(protocol::most_ranks) +
                        " ranks on a machine, and only the real NCCL's ids reach others");
  }
  return std::make_unique<ProcessGroup>(
      Membership{meeting_id(applicant.id), applicant.rank, applicant.ranks, {}, gpu_number},
      options, check);
}

Member start_on_machine(Host& host, Bootstrap& bootstrap, const Applicant& applicant,
                        std::unique_ptr<ProcessGroup> processes) {
  int here = 0;
  for (int rank = 0; rank < applicant.ranks; ++rank) here += processes->is_in_this_process(rank);
  if (here == applicant.ranks) return bootstrap.join(applicant);
  return member_of(
      host, applicant.id,
      {make_leaked_in_child<StreamGroup>(std::move(processes), applicant.device, host.options()),
       applicant.rank});
}

}  // namespace

Member member_of(Host& host, const std::string& id, StreamGroup::Member joined) {
  if (!joined.group) return {};
  const auto clique =
      make_leaked_in_child<StreamClique>(host, id, std::move(joined.group), joined.rank);
  if (clique->engine().network() == nullptr) return {clique, joined.rank};
  // A graph or a shrink will need it, and cannot wait for all ranks then. It would use the network
  // that dp has just found broken, if there is one.
  const std::vector<Fallback> fallbacks = clique->report().fallbacks;
  if (std::any_of(fallbacks.begin(), fallbacks.end(),
                  [](const Fallback& each) { return each.cause == Fallback::Cause::nccl_init; })) {
    return {clique, joined.rank};
  }
  try {
    clique->real_comm(joined.rank);
  } catch (const NcclError& error) {
    host.log(std::string("graphs between machines will fail: ") + error.what());
  }
  return {clique, joined.rank};
}

Member join_machine(Host& host, Bootstrap& bootstrap, const Applicant& applicant,
                    std::optional<Device> gpu_number) {
  return start_on_machine(host, bootstrap, applicant,
                          meet_on_machine(host.options(), applicant, gpu_number, applicant.check));
}

/// No rank knows where the others are. So each tries to meet them on this machine, and if that
/// takes a while also through NCCL. All have then been trying the first way for that while, so the
/// second can succeed only where the first cannot.
Member join_job(Host& host, Bootstrap& bootstrap, const Applicant& applicant) {
  if (is_own_id(applicant.id)) return join_machine(host, bootstrap, applicant);
  const Options options = host.options();
  Driver& driver = *options.backend.driver();
  const std::shared_ptr<void> real_time = sharing_of(driver).expect_other_processes();
  const std::optional<bool> several = launched_on_several_machines();
  const Duration since = driver.now();
  const std::chrono::seconds head_start(several == false ? 30 : 1);

  std::optional<NcclAllGather> nccl(std::in_place, options, applicant);
  const auto check = [&] {
    applicant.check();
    if (!nccl || driver.now() - since < head_start) return;
    try {
      if (!nccl->is_ready()) return;
    } catch (const NcclError& error) {
      nccl.reset();
      if (several == true) throw;
      return host.log(std::string("waiting for all ranks on this machine: ") + error.what());
    }
    throw NcclError(nccl_code::internal_error, "some ranks are on other machines");
  };
  std::unique_ptr<ProcessGroup> processes;
  try {
    if (applicant.ranks <= static_cast<int>(protocol::most_ranks))
      processes = meet_on_machine(options, applicant, std::nullopt, check);
  } catch (const std::exception&) {
    // Another rank of this machine may have been the first to see that NCCL is ready.
    if (!nccl || !nccl->has_started() || !nccl->becomes_ready(options.nccl_timeout)) throw;
  }
  if (processes) {
    nccl.reset();
    return start_on_machine(host, bootstrap, applicant, std::move(processes));
  }
  if (!nccl.value().becomes_ready(options.caller_timeout))
    throw NcclError(nccl_code::system_error, "some rank did not join in time (DP_CALLER_TIMEOUT)");
  const AllRanks all(std::ref(*nccl), applicant.rank, applicant.ranks);
  StreamGroup::Member joined = StreamGroup::join(communicator_call, all, applicant.device, options);
  nccl->close();
  nccl.reset();
  return member_of(host, applicant.id, std::move(joined));
}

}  // namespace dp::detail::shim
