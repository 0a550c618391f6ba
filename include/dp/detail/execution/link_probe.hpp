#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "dp/detail/execution/executor.hpp"
#include "dp/detail/values/hash.hpp"

namespace dp::detail {

/// Tests a link: it overwrites a target with fresh random bytes, by the executor
/// that real traffic uses, and reads them back through the host. A failure of the link is returned.
/// Any other is thrown.
class LinkProbe {
 public:
  struct Result {
    std::optional<Failure> failure;
    double bytes_per_second = 0;  ///< 0 where the probe is too small to time.
    double seconds = 0;
  };

  /// The large size of the probes at construction, which must be cheap.
  static std::uint64_t first_size(const Options& options) {
    return std::min(options.bucket_bytes, std::uint64_t{1} << 20);
  }

  LinkProbe(Executor& executor, const char* call, const char* name)
      : LinkProbe(executor, call, name, first_size(executor.options())) {}
  LinkProbe(Executor& executor, const char* call, const char* name, std::uint64_t large)
      : executor_(executor),
        unlinked_(no_links(executor.ranks().size())),
        buffers_(executor.ranks().size()),
        state_(std::random_device()()) {
    collective_.call = call;
    collective_.name = name;
    allocate(large);
  }

  /// Less than was asked for if memory is short.
  std::uint64_t large_size() const { return large_; }

  /// With `staged` the bytes go through the host instead of over the link.
  Result probe(int from, int to, bool staged) {
    Result result;
    for (const std::uint64_t bytes : sizes()) {
      result = send_and_compare(from, {to}, bytes, staged ? Transport::staged : Transport::p2p);
      if (result.failure) break;
    }
    return result;
  }

  /// Sends whatever the buffer holds, up to large_size(), and does not look at what arrives.
  Result time(int from, int to, std::uint64_t bytes, bool staged) {
    return send(from, {to}, bytes, staged ? Transport::staged : Transport::p2p);
  }

  /// From both ends of the rank list, so that every link of NCCL's ring carries both sizes.
  std::optional<Failure> probe_nccl() {
    for (const int root : {0, static_cast<int>(executor_.ranks().size()) - 1}) {
      std::vector<int> others = unlinked_.ring();
      others.erase(std::find(others.begin(), others.end(), root));
      for (const std::uint64_t bytes : sizes()) {
        if (auto failure = send_and_compare(root, others, bytes, Transport::nccl).failure) {
          return failure;
        }
      }
    }
    return std::nullopt;
  }

  /// For a failure of the host path itself, which every probe rests on.
  [[noreturn]] void throw_broken(const Failure& failure) const {
    throw TransferError(
        std::string(collective_.call) + ": " + failure.what +
            ". Not even copies through the host work; check the GPU and its driver.",
        failure.devices, failure.code);
  }

 private:
  /// A smaller copy's time says more about launch costs than about its link.
  static constexpr std::uint64_t least_timed = std::uint64_t{256} << 10;
  static constexpr std::uint64_t least_large = 4096;
  static constexpr std::uint64_t filler = 0xdbdbdbdbdbdbdbdbU;

  /// Corruption can depend on size and alignment, so the small one is odd.
  std::array<std::uint64_t, 2> sizes() const {
    return {std::min<std::uint64_t>(large_ / 4, 4096) + 3, large_};
  }

  void allocate(std::uint64_t bytes) {
    for (std::size_t rank = 0; rank < executor_.ranks().size();) {
      buffers_[rank] = Memory::try_allocate(executor_.driver(), executor_.ranks()[rank], bytes,
                                            collective_.call);
      if (buffers_[rank]) {
        ++rank;
        continue;
      }
      if (bytes <= least_large) {
        fail(executor_.driver(), Status::cuda(cuda_code::out_of_memory, "cudaMalloc"),
             collective_.call, executor_.ranks()[rank]);
      }
      for (Memory& buffer : buffers_) buffer = {};
      rank = 0;
      bytes /= 4;
    }
    large_ = bytes;
  }

  FlatLayout buffer_of(int rank, std::uint64_t bytes) const {
    return layout_of(rank, buffers_[rank].data(), bytes);
  }
  std::vector<FlatLayout> buffers_of(const std::vector<int>& ranks, std::uint64_t bytes) const {
    std::vector<FlatLayout> layouts;
    for (const int rank : ranks) layouts.push_back(buffer_of(rank, bytes));
    return layouts;
  }

  Result send(int from, const std::vector<int>& targets, std::uint64_t bytes, Transport transport) {
    if (transport == Transport::p2p) {
      load_peer_copy(from, targets.front(), bytes);
    } else {
      load(buffer_of(from, bytes), buffers_of(targets, bytes),
           transport == Transport::nccl ? Algorithm::nccl : Algorithm::copy);
    }
    Result result;
    const Duration start = executor_.driver().now();
    result.failure = execute();
    result.seconds = std::chrono::duration<double>(executor_.driver().now() - start).count();
    if (!result.failure && bytes >= least_timed && result.seconds > 0)
      result.bytes_per_second = static_cast<double>(bytes) / result.seconds;
    return result;
  }

  Result send_and_compare(int from, const std::vector<int>& targets, std::uint64_t bytes,
                          Transport transport) {
    sent_.resize(divide_up(large_, sizeof(std::uint64_t)));
    received_.resize(sent_.size());
    const auto on_host = [&](std::vector<std::uint64_t>& words) {
      return layout_of(host_rank, words.data(), bytes);
    };
    std::generate_n(sent_.begin(), divide_up(bytes, sizeof(std::uint64_t)),
                    [this] { return hash64(state_, ++count_); });
    through_host(on_host(sent_), {buffer_of(from, bytes)});
    std::fill_n(received_.begin(), divide_up(bytes, sizeof(std::uint64_t)), filler);
    through_host(on_host(received_), buffers_of(targets, bytes));

    Result result = send(from, targets, bytes, transport);
    if (result.failure) return result;

    for (const int rank : targets) {
      through_host(buffer_of(rank, bytes), {on_host(received_)});
      if (std::memcmp(sent_.data(), received_.data(), bytes) == 0) continue;
      result.failure = {transport == Transport::nccl ? Failure::Kind::nccl_mismatch
                                                     : Failure::Kind::link_mismatch,
                        {executor_.ranks()[from], executor_.ranks()[rank]},
                        0,
                        std::to_string(bytes) + " test bytes from " +
                            to_string(executor_.ranks()[from]) + " to " +
                            to_string(executor_.ranks()[rank]) + " arrived changed, with no error"};
      break;
    }
    return result;
  }

  static FlatLayout layout_of(int rank, const void* data, std::uint64_t bytes) {
    const Region region{reinterpret_cast<std::uintptr_t>(data), false, nullptr, 0};
    return {rank, {}, false, {{0, bytes, region, rank != host_rank}}};
  }

  void load(const FlatLayout& source, const std::vector<FlatLayout>& targets, Algorithm algorithm) {
    collective_.transfers = {{{{0, source.segments.front().bytes}}, {source}, targets}};
    executor_.compile(executable_, collective_, algorithm, unlinked_);
  }

  /// One copy, whatever its size. An algorithm would cut a large one into chunks.
  void load_peer_copy(int from, int to, std::uint64_t bytes) {
    const auto place = [this](int rank) {
      return Place{rank, reinterpret_cast<std::uintptr_t>(buffers_[rank].data()), false};
    };
    Plan plan;
    plan.streams = {{PlanStream::Kind::link, from, to}};
    plan.scratch.resize(buffers_.size());
    Step& step = plan.steps.emplace_back();
    step.bytes = bytes;
    step.action = CopyStep{place(from), place(to)};
    executable_.load(std::move(plan), executor_.workspace(), collective_.call);
  }

  /// A step that failed within a GPU or on the way to the host gets one more try.
  std::optional<Failure> execute() {
    for (bool again = false;; again = true) {
      Outcome outcome;
      executor_.execute(executable_, collective_.call, outcome);
      std::optional<Failure> failure = std::move(outcome.failure);
      if (failure && !failure->recoverable())
        give_up(executor_.options(), collective_.call, *failure);
      if (!failure || failure->kind != Failure::Kind::local) return failure;
      if (again) throw_broken(*failure);
    }
  }

  void through_host(const FlatLayout& source, const std::vector<FlatLayout>& targets) {
    load(source, targets, Algorithm::copy);
    if (const std::optional<Failure> failure = execute()) throw_broken(*failure);
  }

  Executor& executor_;
  Router unlinked_;
  std::vector<Memory> buffers_;
  std::uint64_t large_ = 0;
  std::vector<std::uint64_t> sent_;
  std::vector<std::uint64_t> received_;
  std::uint64_t state_;
  std::uint64_t count_ = 0;
  Collective collective_;
  Executable executable_;
};

}  // namespace dp::detail
