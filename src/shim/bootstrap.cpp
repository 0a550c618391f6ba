#include "shim/bootstrap.hpp"

#include <algorithm>
#include <chrono>

#include "probe/probe_in_child.hpp"
#include "shim/blocking_clique.hpp"
#include "shim/stream_clique.hpp"

namespace dp::detail::shim {

Member Bootstrap::join(const Applicant& applicant) {
  const Duration limit = host_.options().caller_timeout;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  const std::string rank = "rank " + std::to_string(applicant.rank);
  std::unique_lock lock(mutex_);
  std::shared_ptr<Meeting>& entry = waiting_[applicant.id];
  if (!entry) (entry = std::make_shared<Meeting>())->applicants.resize(applicant.ranks);
  const std::shared_ptr<Meeting> meeting = entry;
  auto& all = meeting->applicants;
  const auto first_absent = [&] { return std::find(all.begin(), all.end(), std::nullopt); };
  const auto is_settled = [&] { return meeting->error || !meeting->members.empty(); };
  try {
    if (static_cast<int>(all.size()) != applicant.ranks) {
      throw NcclError(nccl_code::invalid_usage,
                      rank + " counts " + std::to_string(applicant.ranks) + " ranks, and another " +
                          std::to_string(all.size()));
    }
    if (all[applicant.rank]) throw NcclError(nccl_code::invalid_usage, rank + " joined twice");
    all[applicant.rank] = applicant;
    if (first_absent() == all.end()) {
      meeting->full = true;
      waiting_.erase(applicant.id);
      lock.unlock();
      std::vector<Member> members = make_cliques(*meeting);
      lock.lock();
      meeting->members = std::move(members);
    }
    while (!settled_.wait_for(lock, std::chrono::milliseconds(10), is_settled)) {
      // Making a clique has deadlines of its own.
      if (meeting->full) continue;
      applicant.check();
      if (std::chrono::steady_clock::now() < deadline) continue;
      throw NcclError(nccl_code::system_error,
                      "rank " + std::to_string(first_absent() - all.begin()) + " did not join in " +
                          duration_text(limit) +
                          " (DP_CALLER_TIMEOUT). dp expects it in this process");
    }
  } catch (...) {
    if (!lock) lock.lock();
    if (!meeting->full) waiting_.erase(applicant.id);
    meeting->error = std::current_exception();
  }
  settled_.notify_all();
  if (meeting->error) std::rethrow_exception(meeting->error);
  return meeting->members[applicant.rank];
}

std::vector<Member> Bootstrap::make_cliques(const Meeting& meeting) {
  std::vector<StreamGroup::Choice> choices;
  DeviceList all;
  for (const auto& applicant : meeting.applicants) {
    choices.push_back(applicant.value().choice);
    all.push_back(applicant.value().device);
  }
  return StreamGroup::members_by_color<Member>(
      choices, all, [&](int color, const DeviceList& devices) {
        return make_clique(id_of_color(meeting.applicants[0].value().id, color), devices);
      });
}

std::shared_ptr<Clique> Bootstrap::make_clique(const std::string& id, const DeviceList& devices) {
  // Blocking calls need neither pinned memory nor all GPUs at once, and take more ranks.
  const auto do_without = [&](const Error& error) {
    host_.log(std::string("a communicator's calls will block. ") + error.what());
  };
  if (host_.stream_mode()) {
    const Options options = host_.options();
    try {
      return make_leaked_in_child<StreamClique>(
          host_, id, make_leaked_in_child<StreamGroup>(devices, options, probe_in_child), 0);
    } catch (const InvalidArgument& error) {
      do_without(error);
    } catch (const OutOfMemory& error) {
      do_without(error);
    }
  }
  return std::make_shared<BlockingClique>(host_, id, devices);
}

}  // namespace dp::detail::shim
