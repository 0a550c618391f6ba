#include <algorithm>

#include "dp/detail/values/ring.hpp"
#include "sim_communicators.hpp"

namespace dp::detail::simulation {

Status SimCommunicators::collect_streams(gsl::span<const NcclOperation> operations,
                                         Launch& launch) {
  const auto ranks = static_cast<int>(gpus_.size());
  for (const NcclOperation& each : operations) {
    const CollectiveKind kind = each.call.kind;
    const int peer = has_root(kind) || is_point_to_point(kind) ? each.call.peer : 0;
    if (std::min(each.rank, peer) < 0 || std::max(each.rank, peer) >= ranks ||
        !is_reducible(each.call.dtype)) {
      return misuse(nccl_code::invalid_argument, nccl_group_call, "no such rank, peer or dtype");
    }
    const sim::Description& machine = world_.description;
    const int capability = machine.topology.gpus[gpus_[each.rank]].compute_capability;
    if (is_float8(each.call.dtype) && !nccl_reduces_float8(machine.nccl.version, capability)) {
      return misuse(nccl_code::invalid_argument, nccl_group_call, "no 8-bit floats on this GPU");
    }
    SimStream* stream = world_.handles.find_stream(gpus_[each.rank], each.stream);
    if (stream == nullptr || stream->gpu != gpus_[each.rank] || stream->capturing) {
      return misuse(nccl_code::cuda_error, nccl_group_call,
                    "a stream is unknown, capturing or another device's");
    }
    const auto seen = std::find_if(launch.streams.begin(), launch.streams.end(),
                                   [stream](const auto& known) { return known.first == stream; });
    if (seen == launch.streams.end()) {
      launch.streams.emplace_back(stream, each.rank);
    } else if (seen->second != each.rank && !launch.hangs) {
      world_.violate(nccl_group_call, "two ranks share a stream, which deadlocks");
      launch.hangs = true;
    }
  }
  return Status::nccl(0, nccl_group_call);
}

Status SimCommunicators::launch(gsl::span<const NcclOperation> operations) {
  const char* call = nccl_group_call;
  const Lock lock(world_.mutex);
  spend_on_group(operations.size());
  if (world_.chosen_to_fail(call)) return Status::nccl(nccl_code::cuda_error, call);
  if (aborted_) return misuse(nccl_code::invalid_argument, call, "used after its abort");
  const auto behind = [](const Rank& rank) { return !rank.joints.empty(); };
  if (!initialised_ || launch_ || std::any_of(ranks_.begin(), ranks_.end(), behind)) {
    return misuse(nccl_code::invalid_argument, call, "used while in progress");
  }
  if (!state_.ok()) return misuse(state_.code, call, "used after it failed");
  if (const Status status = check_health(gpu_set_); !status.ok()) return status;

  Launch next;
  if (const Status status = collect_streams(operations, next); !status.ok()) return status;
  if (next.streams.empty()) return Status::nccl(0, call);
  next.group = std::make_shared<NcclGroup>(gpus_, ring_, operations);
  next.group->moves_bytes = world_.moves_bytes();
  if (!next.group->mismatch.empty()) {
    world_.violate(call, next.group->mismatch);
    next.hangs = true;
  }

  std::uint64_t largest = 1;
  for (const Exchange& each : next.group->exchanges) largest = std::max(largest, each.bytes());
  if (launch_fails(largest)) return fail_launch();
  if (const Status status = apply_faults(next, largest); !status.ok()) return status;
  count(*next.group);
  return begin_launch(std::move(next), launch_, pending_polls_);
}

void SimCommunicators::spend_on_group(std::size_t calls) {
  const sim::Speeds& speeds = world_.description.speeds;
  const auto launches = static_cast<int>(std::min(calls, gpus_.size()));
  world_.scheduler.spend(speeds.nccl_group + static_cast<int>(calls) * speeds.host_call +
                         launches * speeds.host_launch);
}

Status SimCommunicators::check_health(GpuSet gpus) {
  const Status health = world_.health(nccl_group_call, gpus);
  if (health.ok()) return health;
  return fail(nccl_code::cuda_error, nccl_group_call,
              "Cuda failure " + std::to_string(health.code));
}

bool SimCommunicators::launch_fails(std::uint64_t bytes) {
  return world_.faults.trigger_on_group(FaultKind::nccl_op, gpu_set_, bytes) ||
         world_.faults.trigger_on_group(FaultKind::nccl_mismatch, gpu_set_, bytes);
}

Status SimCommunicators::fail_launch() {
  return fail(nccl_code::cuda_error, nccl_group_call,
              "Cuda failure 'invalid device function' (simulated)");
}

Status SimCommunicators::apply_faults(Launch& launch, std::uint64_t bytes) {
  Faults& faults = world_.faults;
  if (faults.trigger_on_group(FaultKind::nccl_sticky, gpu_set_, bytes)) {
    world_.poison(every_gpu, cuda_code::illegal_address);
    return fail(nccl_code::cuda_error, nccl_group_call,
                "Cuda failure 'illegal memory access' (simulated)");
  }
  if (faults.trigger_on_group(FaultKind::nccl_hang, gpu_set_, bytes)) launch.hangs = true;
  if (faults.trigger_on_group(FaultKind::nccl_async, gpu_set_, bytes)) {
    launch.hangs = fails_after_enqueue_ = true;
  }
  return {};
}

void SimCommunicators::count(const NcclGroup& group) {
  ++world_.statistics.nccl_groups;
  for (const Exchange& each : group.exchanges) {
    if (each.call.kind == CollectiveKind::all_gather) ++world_.statistics.nccl_all_gathers;
    if (each.call.kind == CollectiveKind::reduce_scatter) ++world_.statistics.nccl_reduce_scatters;
  }
}

Status SimCommunicators::begin_launch(Launch launch, std::optional<Launch>& slot,
                                      std::uint64_t& pending_polls) {
  for (const auto& [stream, rank] : launch.streams) ++stream->nccl_launches;
  launch.thread = std::this_thread::get_id();
  world_.nccl_launchers.push_back(launch.thread);
  slot = std::move(launch);
  // On the clock the launch has had its time, and a pause would add an arbitrary one.
  pending_polls = world_.description.schedule == sim::Schedule::timed ? 0 : world_.random.below(3);
  return Status::nccl(nccl_code::in_progress, nccl_group_call);
}

SimCommunicators::Launch SimCommunicators::take_launch(std::optional<Launch>& slot) {
  Launch launch = std::move(slot.value());
  slot.reset();
  for (const auto& [stream, rank] : launch.streams) --stream->nccl_launches;
  std::vector<std::thread::id>& threads = world_.nccl_launchers;
  threads.erase(std::find(threads.begin(), threads.end(), launch.thread));
  return launch;
}

bool SimCommunicators::direct(int from_rank, int to_rank) const {
  return !world_.description.nccl.p2p_disabled &&
         world_.peers.capable(gpus_[from_rank], gpus_[to_rank]);
}

std::vector<int> SimCommunicators::choose_ring() const {
  const auto ranks = static_cast<int>(gpus_.size());
  Rates rates = no_links(gpus_.size());
  for (int a = 0; a < ranks; ++a) {
    for (int b = 0; b < ranks; ++b) {
      if (direct(a, b))
        rates[a][b] = nominal_rate(world_.description.topology.links[gpus_[a]][gpus_[b]]);
    }
  }
  return find_ring(rates);
}

bool SimCommunicators::open_links(const NcclGroup& group) {
  const auto reach = [this](int from, int to) {
    const int code = world_.peers.enable(gpus_[from], gpus_[to], PeerRequester::nccl);
    if (code == 0 || code == cuda_code::peer_already_enabled) return true;
    (void)fail(
        code == cuda_code::too_many_peers ? nccl_code::internal_error : nccl_code::cuda_error,
        nccl_group_call,
        "failed to peer with device " + std::to_string(gpus_[to]) + ": " + std::to_string(code));
    return false;
  };
  const auto join = [&](int a, int b) { return !direct(a, b) || (reach(a, b) && reach(b, a)); };
  for (const Exchange& exchange : group.exchanges) {
    for (const Exchange::Edge& edge : exchange.edges) {
      if (!join(edge.from, edge.to)) return false;
    }
  }
  return true;
}

void SimCommunicators::route(Exchange& exchange, Job& job) {
  std::vector<bool> on_link(gpus_.size());
  for (const Exchange::Edge& edge : exchange.edges) {
    if (edge.bytes == 0) continue;
    const int from = gpus_[edge.from];
    const int to = gpus_[edge.to];
    if (!direct(edge.from, edge.to)) {
      job.add_flow(world_.kernel_path({from, to, true}, edge.bytes), edge.bytes);
      continue;
    }
    on_link[edge.from] = on_link[edge.to] = true;
    const auto corruption = world_.add_peer_flow(job, from, to, edge.bytes);
    if (!corruption) continue;
    // In an all-reduce, a link carries both partial sums and finished results.
    if (exchange.call.kind == CollectiveKind::all_reduce && world_.random.below(2) == 0) {
      exchange.inputs[edge.from].corruption = corruption;
      continue;
    }
    for (const std::size_t output : edge.outputs) exchange.outputs[output].corruption = corruption;
  }
  // Within one process NCCL may let a neighbour reach straight into a rank's buffer.
  const auto check = [&](int rank, const void* data) {
    const Block* block = on_link[rank] ? world_.heap.find(data) : nullptr;
    if (block && (block->kind == Memory::pool || block->kind == Memory::vmm)) {
      world_.violate(nccl_group_call, "peer access does not cover pool or VMM memory");
    }
  };
  for (const Exchange::Input& input : exchange.inputs) check(input.rank, input.data);
  for (const Exchange::Output& output : exchange.outputs) check(output.rank, output.data);
}

void SimCommunicators::corrupt(NcclGroup& group) {
  for (Exchange& exchange : group.exchanges) {
    if (exchange.outputs.empty()) continue;
    if (const Fault* wrong_sum = is_reduction(exchange.call.kind)
                                     ? world_.faults.trigger_on_group(FaultKind::nccl_wrong_sum,
                                                                      gpu_set_, exchange.bytes())
                                     : nullptr) {
      const auto named = std::find(gpus_.begin(), gpus_.end(), wrong_sum->a.value_or(gpus_.back()));
      exchange.inputs[named - gpus_.begin()].corruption = wrong_sum->corruption;
    }
    const Fault* fault =
        world_.faults.trigger_on_group(FaultKind::nccl_corrupt, gpu_set_, exchange.bytes());
    if (fault == nullptr) continue;
    for (Exchange::Output& output : exchange.outputs) {
      const bool affected =
          fault->a ? fault->a == gpus_[output.rank] : &output == &exchange.outputs.back();
      if (affected) output.corruption = fault->corruption;
    }
  }
}

JobPtr SimCommunicators::new_job(std::size_t streams) {
  auto job = std::make_shared<Job>();
  job->blockers = static_cast<int>(streams);
  const auto finished = [](const std::weak_ptr<Job>& each) { return each.expired(); };
  jobs_.erase(std::remove_if(jobs_.begin(), jobs_.end(), finished), jobs_.end());
  jobs_.push_back(job);
  return job;
}

void SimCommunicators::load(Job& job, const Launch& launch) {
  if (launch.hangs) ++job.blockers;
  int steps = 0;
  for (Exchange& exchange : launch.group->exchanges) {
    route(exchange, job);
    steps = std::max(steps, exchange.steps());
  }
  corrupt(*launch.group);
  job.latency += world_.description.speeds.launch_latency + steps * kernel_step;
  job.effect = [&world = world_, group = launch.group] { group->run(world); };
}

void SimCommunicators::push(const JobPtr& job, const Launch& launch) {
  for (const auto& [stream, rank] : launch.streams) {
    world_.handles.push(*stream, {job, {}, only(stream->gpu), rank});
  }
}

void SimCommunicators::enqueue(const Launch& launch) {
  const JobPtr job = new_job(launch.streams.size());
  load(*job, launch);
  job->on_cancel = [&world = world_, group = launch.group](int rank) {
    group->abandon(world, rank);
  };
  push(job, launch);
}

}  // namespace dp::detail::simulation
