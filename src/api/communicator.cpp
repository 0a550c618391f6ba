#include "dp/communicator.hpp"

#include "dp/detail/api/stream_calls.hpp"
#include "dp/detail/group/stream_group.hpp"
#include "dp/detail/processes/launcher.hpp"
#include "dp/detail/values/arithmetic.hpp"
#include "dp/detail/values/host_memory.hpp"
#include "probe/probe_in_child.hpp"

namespace dp {
namespace detail {

struct PreparedState {
  std::vector<std::shared_ptr<void>> storage;  // It goes last, once the group has drained.
  std::shared_ptr<StreamGroup> group;
  int rank = 0;
  const char* call = "";
  LaunchPlan plan;

  void keep(const TensorView& view) {
    if (auto owner = ViewAccess::storage(view)) storage.push_back(std::move(owner));
  }
};

namespace {

const char* communicator_call_for(CollectiveKind kind) {
  constexpr std::array names{"dp::Communicator::broadcast",     "dp::Communicator::scatter",
                             "dp::Communicator::gather",        "dp::Communicator::all_gather",
                             "dp::Communicator::reduce",        "dp::Communicator::all_reduce",
                             "dp::Communicator::reduce_scatter"};
  return kind == CollectiveKind::barrier ? "dp::Communicator::barrier"
                                         : names.at(static_cast<std::size_t>(kind));
}

template <class Body>
decltype(auto) as_communicator_call(Body body) {
  return translate_bad_alloc(communicator_call, body);
}

void check_membership(const char* call, int rank, int size, int machines = 1) {
  const int most = machines * static_cast<int>(protocol::most_ranks);
  if (size < 1 || size > most) {
    throw InvalidArgument(call, "size",
                          "is " + std::to_string(size) + ", and a Communicator has from 1 to " +
                              std::to_string(most) + " ranks" +
                              (machines == 1 ? " on one machine" : ""));
  }
  check_rank(call, "rank", rank, size);
}

}  // namespace
}  // namespace detail

using detail::as_communicator_call;

void PreparedCall::enqueue(Stream stream) const {
  if (moved_) detail::throw_moved_from("dp::PreparedCall");
  if (!state_) return;
  as_communicator_call(
      [&] { state_->group->engine().enqueue(state_->rank, state_->plan, stream, state_->call); });
}

std::vector<Communicator> Communicator::all(DeviceList devices, Options options) {
  return as_communicator_call([&] {
    const auto count = static_cast<int>(devices.size());
    const auto group = detail::make_leaked_in_child<detail::StreamGroup>(
        std::move(devices), std::move(options), detail::probe_in_child);
    std::vector<Communicator> handles;
    for (int rank = 0; rank < count; ++rank) handles.push_back({group, rank});
    return handles;
  });
}

Communicator Communicator::from_id(const CommunicatorId& id, int rank, int size,
                                   std::optional<Device> device, Options options) {
  return as_communicator_call([&] {
    detail::check_membership("dp::Communicator::from_id", rank, size);
    return Communicator(
        detail::StreamGroup::join({id, rank, size}, device, std::move(options)).group, rank);
  });
}

Communicator Communicator::from_environment(std::optional<Device> device, Options options) {
  constexpr const char* call = "dp::Communicator::from_environment";
  return as_communicator_call([&] {
    const detail::Membership own = detail::membership_from_environment(call);
    detail::check_membership(call, own.rank, own.size);
    return from_id(own.id, own.rank, own.size, device, std::move(options));
  });
}

Communicator Communicator::from_all_gather(const AllGather& all_gather, int rank, int size,
                                           std::optional<Device> device, const Options& options) {
  constexpr const char* call = "dp::Communicator::from_all_gather";
  return as_communicator_call([&] {
    detail::check_membership(call, rank, size, detail::Machines::most);
    if (!all_gather) throw InvalidArgument(call, "all_gather", "is empty");
    return Communicator(
        detail::StreamGroup::join(call, {all_gather, rank, size}, device, options).group, rank);
  });
}

detail::StreamGroup& Communicator::group() const {
  return detail::unless_moved(group_, detail::communicator_call);
}

int Communicator::size() const { return static_cast<int>(group().engine().devices().size()); }
Device Communicator::device() const { return group().engine().devices()[rank_]; }

void Communicator::enqueue(const detail::Call& call, int root, Stream stream) const {
  as_communicator_call([&] {
    detail::StreamEngine& engine = group().engine();
    const char* name = detail::communicator_call_for(call.kind);
    engine.enqueue(rank_, detail::StreamCallChecker(engine, rank_, name).collective(call, root),
                   stream, name);
  });
}

PreparedCall Communicator::prepare(const detail::Call& call, int root) const {
  return as_communicator_call([&] {
    const char* name = detail::communicator_call_for(call.kind);
    detail::PreparedState state{
        {},
        group_,
        rank_,
        name,
        detail::StreamCallChecker(group().engine(), rank_, name).collective(call, root)};
    for (const detail::Tensors& side : {call.inputs, call.outputs}) {
      side.for_each([&](const TensorView& view) { state.keep(view); });
    }
    PreparedCall prepared;
    prepared.state_ = std::make_shared<detail::PreparedState>(std::move(state));
    return prepared;
  });
}

PreparedCall Communicator::prepare_messages(Kind kind, const std::vector<Message>& sends,
                                            const std::vector<Message>& receives, const char* call,
                                            const char* sends_name,
                                            const char* receives_name) const {
  return as_communicator_call([&] {
    detail::PreparedState state{{},
                                group_,
                                rank_,
                                call,
                                detail::StreamCallChecker(group().engine(), rank_, call)
                                    .exchange(kind, sends, receives, sends_name, receives_name)};
    for (const std::vector<Message>* side : {&sends, &receives}) {
      for (const Message& message : *side) state.keep(message.tensor);
    }
    PreparedCall prepared;
    prepared.state_ = std::make_shared<detail::PreparedState>(std::move(state));
    return prepared;
  });
}

PreparedCall Communicator::prepare_all_to_all(const TensorList& inputs,
                                              const TensorList& outputs) const {
  constexpr const char* call = "dp::Communicator::all_to_all";
  return as_communicator_call([&] {
    const detail::CallContext context(group().engine().engine(), group().engine().devices());
    const detail::ArgumentChecker checker(context, call);
    const auto messages = [&](const TensorList& tensors, const char* argument) {
      checker.check_count(tensors.size(), checker.name(argument));
      std::vector<Message> list;
      for (const TensorView& tensor : tensors)
        list.push_back({tensor, static_cast<int>(list.size())});
      return list;
    };
    const std::vector<Message> sends = messages(inputs, "inputs");
    return prepare_messages(Kind::all_to_all, sends, messages(outputs, "outputs"), call, "inputs",
                            "outputs");
  });
}

void Communicator::gather_bytes(const char* call, const void* mine, void* all,
                                std::size_t bytes) const {
  as_communicator_call([&] { group().all_gather(call, rank_, mine, all, bytes); });
}

double Communicator::host_all_reduce(double value, Reduction reduction) const {
  constexpr const char* call = "dp::Communicator::host_all_reduce";
  if (reduction > Reduction::max) throw InvalidArgument(call, "reduction", "is no dp::Reduction");
  return as_communicator_call([&] {
    struct Posted {
      double value;
      std::uint64_t reduction;
    };
    const Posted own{value, static_cast<std::uint64_t>(reduction)};
    std::vector<Posted> all(size());
    gather_bytes(call, &own, all.data(), sizeof own);
    double result = all[0].value;
    for (int rank = 1; rank < size(); ++rank) {
      if (all[rank].reduction != all[0].reduction)
        throw Mismatch(call, rank, "gave another reduction than rank 0");
      const double next = all[rank].value;
      if (reduction == Reduction::min) {
        result = detail::min_of(result, next);
      } else if (reduction == Reduction::max) {
        result = detail::max_of(result, next);
      } else {
        result = reduction == Reduction::product ? result * next : result + next;
      }
    }
    return reduction == Reduction::mean ? result / size() : result;
  });
}

void Communicator::check() const {
  as_communicator_call([&] { group().engine().check(); });
}

void Communicator::synchronize() const {
  as_communicator_call([&] { group().engine().synchronize(rank_, std::nullopt); });
}

void Communicator::synchronize(Stream stream) const {
  as_communicator_call([&] { group().engine().synchronize(rank_, stream); });
}

void Communicator::abort(std::string_view reason) const noexcept {
  if (group_) group_->engine().abort(rank_, reason);
}

std::optional<Communicator> Communicator::split(int color, int key) const {
  return as_communicator_call([&] {
    auto [made, rank] = group().split(rank_, {color, key});
    return made ? std::optional(Communicator(std::move(made), rank)) : std::nullopt;
  });
}

std::vector<std::optional<Communicator>> Communicator::split(const std::vector<Communicator>& ranks,
                                                             const std::vector<int>& colors,
                                                             const std::vector<int>& keys) {
  constexpr const char* call = "dp::Communicator::split";
  return as_communicator_call([&] {
    if (ranks.empty()) throw InvalidArgument(call, "ranks", "is empty");
    detail::StreamGroup& parent = ranks[0].group();
    if (parent.engine().processes() != nullptr)
      throw InvalidArgument(call, "ranks", "have a process each, and each calls split(color, key)");
    const detail::CallContext context(parent.engine().engine());
    const detail::ArgumentChecker checker(context, call);
    checker.check_count(ranks.size(), checker.name("ranks"));
    checker.check_count(colors.size(), checker.name("colors"));
    if (!keys.empty()) checker.check_count(keys.size(), checker.name("keys"));
    std::vector<detail::StreamGroup::Choice> choices;
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      if (&ranks[i].group() != &parent || ranks[i].rank_ != static_cast<int>(i)) {
        checker.name("ranks")[i].refuse("is not rank " + std::to_string(i) +
                                        " of the same Communicator");
      }
      choices.push_back({colors[i], keys.empty() ? 0 : keys[i]});
    }
    std::vector<std::optional<Communicator>> handles;
    for (auto& [made, rank] : parent.split(choices)) {
      handles.push_back(made ? std::optional(Communicator(std::move(made), rank)) : std::nullopt);
    }
    return handles;
  });
}

Communicator::Shrunk Communicator::shrink() const {
  return as_communicator_call([&] {
    detail::ProcessGroup::Survivors survivors;
    auto [made, rank] = group().shrink(rank_, survivors);
    return Shrunk{{std::move(made), rank}, std::move(survivors.ranks), survivors.completed};
  });
}

Report Communicator::report() const {
  return as_communicator_call([&] { return group().engine().report(rank_); });
}

}  // namespace dp
