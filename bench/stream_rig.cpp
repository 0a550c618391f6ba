#include "stream_rig.hpp"

#include <cstdlib>

#include "graphs.hpp"

namespace dp::bench {
namespace {

/// Each further try could cost a whole timeout.
void count_build(int& builds, std::string_view what) {
  if (++builds > 2) throw std::runtime_error(std::string(what) + " has failed twice");
}

bool is_healthy(const std::vector<Communicator>& ranks) try {
  if (ranks.empty()) return false;
  ranks[0].check();
  return ranks[0].report().fallback_count == 0;
} catch (const Error&) {
  return false;
}

}  // namespace

std::string StreamRig::row_name(const std::string& rest) const {
  return "stream/" + std::to_string(ranks()) + "/" + rest;
}

const Streams& StreamRig::streams() {
  if (!streams_.empty()) return streams_;
  // They are made together and before any other, so that no two share a hardware queue.
  for (const Device device : devices_)
    streams_.push_back(owned_streams_.emplace_back(device).get());
  owned_streams_.emplace_back(devices_[0]);
  return streams_;
}

Stream StreamRig::compute_stream() {
  streams();
  return owned_streams_.back().get();
}

void StreamRig::require_nccl() const {
  if (devices_[0] != devices_[1]) return;
  int multiprocessors = 0;
  must(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0),
       "cudaDeviceGetAttribute");
  const char* blocks = std::getenv("NCCL_MAX_CTAS");
  if (std::getenv("NCCL_MULTI_RANK_GPU_ENABLE") == nullptr || blocks == nullptr ||
      std::strtol(blocks, nullptr, 10) > multiprocessors / ranks()) {
    throw Skip("ranks that share a GPU need dp_launch, NCCL 2.30, and NCCL_MAX_CTAS of at most " +
               std::to_string(multiprocessors / ranks()));
  }
}

const std::vector<Communicator>& StreamRig::communicators(std::optional<Transport> transport,
                                                          bool checked) {
  Shared& shared = communicators_[{transport, checked}];
  if (!shared.refusal.empty()) throw Skip(shared.refusal);
  if (is_healthy(shared.ranks)) return shared.ranks;
  const Transport first = transport.value_or(Transport::nccl);
  if (first == Transport::nccl) require_nccl();
  shared.ranks.clear();
  count_build(shared.builds, "the Communicator over " + std::string(to_string(first)));
  Options options;
  if (transport) options.transports = {first};
  if (transport == Transport::nccl) options.transports.push_back(Transport::p2p);
  options.verify_every = checked ? 1 : 0;
  options.caller_timeout = std::chrono::seconds(3);
  options.transfer_timeout = std::chrono::seconds(2);
  options.nccl_timeout = std::chrono::seconds(15);
  shared.ranks = Communicator::all(devices_, options);
  if (const TransportReport state = shared.ranks[0].report()[first]; !state.available) {
    shared.refusal = "no " + std::string(to_string(first)) + ": " + state.reason;
    shared.ranks.clear();
    throw Skip(shared.refusal);
  }
  return shared.ranks;
}

Contender StreamRig::with_dp(std::string name, const Collective& work,
                             std::optional<Transport> transport, bool checked) {
  streams();
  Contender contender{std::move(name), work.expectation, {}, communicators(transport, checked)};
  std::vector<PreparedCall> calls;
  for (const Communicator& rank : contender.ranks) calls.push_back(work.prepare(rank));
  contender.enqueue = [this, calls] {
    for (std::size_t rank = 0; rank < calls.size(); ++rank) calls[rank].enqueue(streams_[rank]);
  };
  contender.transport = transport;
  return contender;
}

Contender StreamRig::with_nccl(const Collective& work) {
  const std::vector<detail::NcclOperation> group = work.nccl_group(streams());
  if (!nccl_) {
    require_nccl();
    count_build(nccl_builds_, "bare NCCL");
    nccl_.emplace(devices_, true);
  }
  return {"nccl", work.expectation, [this, group] { nccl_.value().enqueue(group); }, {}, true};
}

/// Spins for every contender alike, since a sleep would count towards its time.
void StreamRig::finish(const Contender& contender) const {
  const auto start = std::chrono::steady_clock::now();
  for (const OwnedStream& stream : owned_streams_) {
    while (stream.is_busy()) {
      const auto waited = std::chrono::steady_clock::now() - start;
      // A Communicator that has failed holds its streams.
      if (waited > std::chrono::seconds(1) && !contender.ranks.empty()) contender.ranks[0].check();
      if (waited > std::chrono::seconds(10)) throw std::runtime_error(contender.name + " hung");
    }
  }
}

Result StreamRig::compare(const std::vector<Contender>& contenders, Batch batch, After after) {
  std::vector<Report> before;
  for (const Contender& each : contenders) {
    before.push_back(each.ranks.empty() ? Report{} : each.ranks[0].report());
    before.back().fallback_count = 0;  // One at construction counts too.
  }
  const Contender* running = nullptr;
  const auto run = [&](const Contender& contender, const std::function<void()>& enqueue,
                       int times) {
    running = &contender;
    for (int time = 0; time < times; ++time) enqueue();
    finish(contender);
    running = nullptr;
  };

  Result result;
  try {
    std::vector<Side> sides;
    for (const Contender& each : contenders) {
      std::function<void()> enqueue = each.enqueue;
      if (batch.replays > 0) {
        run(each, enqueue, 1);  // NCCL connects on first use.
        const Graphs graphs(devices_, streams_, [&] {
          for (int call = 0; call < batch.calls; ++call) each.enqueue();
        });
        enqueue = [graphs] { graphs.launch(); };
      }
      const int times = batch.replays > 0 ? batch.replays : batch.calls;
      sides.push_back({each.name, each.expectation,
                       [&run, &each, enqueue, times] { run(each, enqueue, times); }});
    }
    result = bench::compare(sides, after);
  } catch (...) {
    // The graphs have gone by now, as NCCL's abort requires. No tensor can be freed before this.
    if (running == nullptr) throw;
    for (const Communicator& rank : running->ranks) rank.abort();
    if (running->uses_bare_nccl) nccl_.reset();
    throw;
  }

  const double calls = batch.calls * std::max(batch.replays, 1);
  for (std::size_t i = 0; i < contenders.size(); ++i) {
    result.counters[i].second /= calls;
    if (contenders[i].ranks.empty()) continue;
    const Report report = contenders[i].ranks[0].report();
    if (contenders[i].transport || report.fallback_count != 0)
      check_carrier(before[i], report, contenders[i].transport);
  }
  result.microseconds /= calls;
  return result;
}

}  // namespace dp::bench
