#include "shim/agenda.hpp"

#include <algorithm>
#include <utility>

#include "shim/transfers.hpp"

namespace dp::detail::shim {
namespace {

// In a Tag, in place of a collective's number. Any send may be what any receive waits for.
constexpr int any_message = -1;
constexpr int no_transfer = -2;

/// Null, cudaStreamLegacy or cudaStreamPerThread, which CUDA orders against other streams too.
bool is_default(Stream stream) { return reinterpret_cast<std::uintptr_t>(stream) <= 2; }

bool same_device(const Use& a, const Use& b) {
  return a.queue && b.queue && a.queue->device == b.queue->device;
}

bool same_stream(const Use& a, const Use& b) {
  if (!same_device(a, b)) return false;
  const Stream first = a.queue.value().stream;
  const Stream second = b.queue.value().stream;
  return first == second || is_default(first) || is_default(second);
}

/// Whether the order of two runs could show in a result.
bool interfere(const Agenda::Run& a, const Agenda::Run& b) {
  if (a.calls.empty() || b.calls.empty()) return true;
  const auto [few, many] = std::minmax(
      {&a.calls, &b.calls}, [](const auto* x, const auto* y) { return x->size() < y->size(); });
  MemoryUse claims;
  for (const RankCall& call : *few) claims.add(call);
  return std::any_of(many->begin(), many->end(),
                     [&claims](const RankCall& call) { return claims.conflict(call); });
}

/// NCCL starts all of a communicator's sends and receives in a group together, and an exchange with
/// another call inside it would deadlock otherwise. So they keep their place among others' calls
/// only where that can show.
bool follows(const Agenda::Run& later, const Agenda::Run& earlier) {
  const bool same_comm = later.use.comm == earlier.use.comm;
  if (!same_comm && !same_stream(later.use, earlier.use)) return false;
  const bool strict = later.messages == earlier.messages && (same_comm || !later.messages);
  return strict || interfere(later, earlier);
}

/// Whether a real run would get onto its stream ahead of an earlier run of dp's, which would then
/// wait for it. Only the rest of an exchange that has begun may. While dp is `waiting` for other
/// threads any stream of the GPU counts: they may need that run to get to their part of the real
/// one.
bool jumps_ahead(const Agenda::Run& run, const Agenda::Runs& left, const Agenda::Runs& going,
                 bool waiting) {
  const auto passed = [&](const Agenda::Run* earlier) {
    return !earlier->real && (waiting ? same_device : same_stream)(run.use, earlier->use);
  };
  const auto begun = [&](const Agenda::Run* earlier) {
    return run.messages && earlier->messages && earlier->use.comm == run.use.comm;
  };
  return std::any_of(left.begin(), left.end(), passed) &&
         std::none_of(going.begin(), going.end(), begun);
}

}  // namespace

bool Agenda::has(Comm comm) const {
  return std::any_of(runs_.begin(), runs_.end(),
                     [comm](const Run& run) { return run.use.comm == comm; });
}

bool Agenda::extend(Comm comm, Stream stream, const DataCall& transfer) {
  const auto own = std::find_if(runs_.rbegin(), runs_.rend(),
                                [&](const Run& run) { return run.use.comm == comm; });
  if (own == runs_.rend() || own->use.queue.value().stream != stream) return false;
  if (is_point_to_point(transfer.kind) != own->messages) return false;
  const bool overtakes = std::any_of(runs_.rbegin(), own, [&](const Run& later) {
    return later.use.clique != own->use.clique && same_stream(later.use, own->use);
  });
  if (!overtakes) append_calls(transfer, own->rank, own->ranks, own->calls);
  return !overtakes;
}

void Agenda::add(Comm comm, const Member& member, Stream stream, const DataCall& transfer) {
  const Use use{comm, static_cast<BlockingClique*>(member.clique.get()),
                Queue{member.device(), stream}};
  Run run{
      use,     member.rank, member.clique->size(), is_point_to_point(transfer.kind), {}, nullptr,
      nullptr, {}};
  // Rank after rank makes the same calls, as a rule.
  if (!runs_.empty()) run.calls.reserve(runs_.back().calls.size());
  append_calls(transfer, run.rank, run.ranks, run.calls);
  if (!run.calls.empty()) runs_.push_back(std::move(run));
}

void Agenda::add(RealCall call) {
  const std::optional<DataCall>& transfer = call.transfer;
  const bool messages = transfer && is_point_to_point(transfer->kind);
  Tag tag{messages ? any_message : no_transfer, {}, 0, 0};
  if (transfer && !messages) {
    tag = {real_collectives_[call.comm]++, transfer->kind, transfer->count, transfer->type};
  }
  const Use use{call.comm, nullptr, call.queue};
  runs_.push_back({use, 0, 0, messages, std::move(call.buffers), std::move(call.make),
                   std::move(call.lifetime), tag});
}

std::vector<Agenda::Run> Agenda::take_own(const Runs& under_way) {
  return take(find_free(false, under_way, {}));
}

std::vector<Agenda::Run> Agenda::take_all_real(const Runs& under_way) {
  const std::vector<bool> free = find_free(true, under_way, {});
  const auto first_left =
      runs_.begin() + (std::find(free.begin(), free.end(), false) - free.begin());
  const bool all =
      std::none_of(first_left, runs_.end(), [](const Run& run) { return run.real != nullptr; });
  return all ? take(free) : std::vector<Run>();
}

/// The real NCCL may wait in ncclGroupEnd for all the ranks of a call. So where one of them is not
/// free yet the others wait with it, as long as anything else can go.
std::vector<Agenda::Run> Agenda::take_real(const Runs& under_way) {
  std::set<Tag> withheld;
  std::vector<bool> free = find_free(true, under_way, withheld);
  for (;;) {
    const std::size_t before = withheld.size();
    for (std::size_t i = 0; i < runs_.size(); ++i) {
      if (runs_[i].real && !free[i]) withheld.insert(runs_[i].tag);
    }
    if (withheld.size() == before) break;
    std::vector<bool> fewer = find_free(true, under_way, withheld);
    if (std::count(fewer.begin(), fewer.end(), true) == 0) break;
    free = std::move(fewer);
  }
  return !under_way.empty() && splits_collective(free) ? std::vector<Run>() : take(free);
}

/// Whether a free collective has a partner on another GPU that waits only for dp's calls under way.
bool Agenda::splits_collective(const std::vector<bool>& free) const {
  const std::vector<bool> soon = find_free(true, {}, {});
  std::map<Tag, Device> late;
  for (std::size_t i = 0; i < runs_.size(); ++i) {
    const Run& run = runs_[i];
    if (soon[i] && !free[i] && !run.messages && run.use.queue) {
      late.emplace(run.tag, run.use.queue->device);
    }
  }
  for (std::size_t i = 0; i < runs_.size(); ++i) {
    const std::optional<Queue>& queue = runs_[i].use.queue;
    const auto partner = late.find(runs_[i].tag);
    if (free[i] && queue && partner != late.end() && partner->second != queue->device) return true;
  }
  return false;
}

std::vector<bool> Agenda::find_free(bool real, const Runs& under_way,
                                    const std::set<Tag>& withheld) const {
  // By owner, since none needs a look at its own.
  std::map<const BlockingClique*, Runs> going;
  for (const Run* run : under_way) going[run->use.clique].push_back(run);
  Runs left;
  std::vector<bool> free;
  for (const Run& run : runs_) {
    const auto blocked_by = [&](const Runs& runs) {
      return std::any_of(runs.rbegin(), runs.rend(),
                         [&](const Run* earlier) { return follows(run, *earlier); });
    };
    const auto blocks = [&](const auto& owner) {
      return owner.first != run.use.clique && blocked_by(owner.second);
    };
    free.push_back((run.use.clique == nullptr) == real && withheld.count(run.tag) == 0 &&
                   !blocked_by(left) &&
                   !(real && jumps_ahead(run, left, going[nullptr], !under_way.empty())) &&
                   std::none_of(going.begin(), going.end(), blocks));
    (free.back() ? going[run.use.clique] : left).push_back(&run);
  }
  return free;
}

std::vector<Agenda::Run> Agenda::take(const std::vector<bool>& chosen) {
  std::vector<Run> taken;
  std::vector<Run> left;
  for (std::size_t i = 0; i < runs_.size(); ++i) {
    (chosen[i] ? taken : left).push_back(std::move(runs_[i]));
  }
  runs_ = std::move(left);
  return taken;
}

}  // namespace dp::detail::shim
