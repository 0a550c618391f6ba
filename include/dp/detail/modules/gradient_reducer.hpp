#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <numeric>
#include <string>
#include <tuple>
#include <vector>

#include "dp/detail/modules/replica_stream.hpp"
#include "dp/detail/modules/replica_tensors.hpp"

namespace dp::detail {

/// Owns the gradients' buckets, and reduces each once it is ready. All ranks queue the buckets in
/// one order, whatever order they become ready in, so ranks that differ in that still match.
class GradientReducer {
 public:
  /// The stream and the layout outlive it. It allocates, and queues nothing.
  GradientReducer(const ReplicaStream& stream, const BucketLayout& layout,
                  const ReplicaOptions& options)
      : stream_(stream),
        layout_(layout),
        options_(options),
        gradients_(stream.allocate(stream.device(), layout.bytes)),
        order_(layout.buckets.size()) {
    if (layout.bytes != 0) {
      add_local(zeroing_, protocol::LocalStep::zero,
                {{nullptr, gradients_.data(), DType::uint8, layout.bytes}});
    }
    plan();
  }

  /// Allocates and plans for the Communicator as it now is, and forgets an unfinished reduction.
  void plan() {
    // A loss may have left the survivors with different ones of these.
    std::iota(order_.rbegin(), order_.rend(), std::size_t{0});
    std::stable_sort(order_.begin(), order_.end(), [&](std::size_t a, std::size_t b) {
      return layout_.buckets[a].last > layout_.buckets[b].last;
    });
    learning_ = true;
    updates_ = 0;

    const int ranks = stream_.ranks();
    std::uint64_t share_bytes = 0;
    std::uint64_t narrow_bytes = 0;
    for (const GradientBucket& bucket : layout_.buckets) {
      if (options_.shard) share_bytes += bucket.share(ranks) * size_of(bucket.dtype);
      if (narrows(bucket)) narrow_bytes = std::max(narrow_bytes, whole(bucket).bytes() / 2);
    }
    shares_ = narrowed_ = {};
    shares_ = stream_.allocate(stream_.device(), share_bytes);
    narrowed_ = stream_.allocate(stream_.device(), narrow_bytes);
    steps_.clear();
    auto* share = static_cast<std::byte*>(shares_.data());
    for (const GradientBucket& bucket : layout_.buckets) {
      steps_.push_back(plan(bucket, share));
      if (options_.shard) share += steps_.back().reduced.bytes();
    }
    reset();
  }

  const Tensor& gradients() const { return gradients_; }
  /// What holds the means.
  const Tensor& means() const { return options_.shard ? shares_ : gradients_; }
  /// Where a bucket's mean is put. With sharding, that is this rank's share of it.
  std::byte* reduced(std::size_t bucket) const {
    return static_cast<std::byte*>(steps_[bucket].reduced.output);
  }
  /// Whether other ranks wait for more buckets of this one's.
  bool in_progress() const { return queued_ != 0; }

  // A bucket matches another rank's only if these two numbers do too. So a rank that takes two
  // replicas in another order, or has left out a reduction, gets a Mismatch and no wrong mean.
  void set_replica_id(std::uint64_t id) { replica_id_ = id; }
  void count_update() { ++updates_; }

  /// Forgets which gradients are ready.
  void restart(const char* call) {
    refuse_in_progress(call);
    reset();
  }
  void zero(const char* call, Stream stream) {
    restart(call);
    stream_.launch(call, zeroing_, stream);
  }
  void refuse_in_progress(const char* call) const {
    if (!in_progress()) return;
    stream_.communicator().check();
    throw InvalidArgument(call, "this rank",
                          "has gradients in flight, since ready(). Call reduce_gradients() first");
  }

  /// Takes bytes of one gradient. Returns false, and does nothing, if any was ready already.
  bool ready(const char* call, const void* data, std::uint64_t bytes, Stream stream) {
    const std::uint64_t begin = static_cast<const std::byte*>(data) - start();
    const std::uint64_t end = begin + bytes;
    const auto next = ready_.upper_bound(begin);
    if (next != ready_.end() && next->second < end) return false;
    ready_.emplace_hint(next, end, begin);
    if (std::find(streams_.begin(), streams_.end(), stream) == streams_.end())
      streams_.push_back(stream);
    if (!options_.overlap) return true;

    const std::vector<GradientBucket>& buckets = layout_.buckets;
    const auto ends_before = [&](const GradientBucket& bucket) { return end_of(bucket) <= begin; };
    for (std::size_t i =
             std::partition_point(buckets.begin(), buckets.end(), ends_before) - buckets.begin();
         i < buckets.size() && buckets[i].offset < end; ++i) {
      steps_[i].awaited -= std::min(end, end_of(buckets[i])) - std::max(begin, buckets[i].offset);
      if (learning_ && steps_[i].awaited == 0) completed_.push_back(i);
    }
    while (!learning_ && queued_ < order_.size() && steps_[order_[queued_]].awaited == 0)
      queue_next(call);
    return true;
  }

  /// Queues the remaining buckets.
  void finish(const char* call, Stream stream) {
    stream_.follow(call, stream);
    const auto ends = gsl::finally([this] { reset(); });
    if (learning_ && !order_.empty()) learn_order(call);
    learning_ = false;
    while (queued_ < order_.size()) queue_next(call);
  }

  /// This rank's share of every reduced bucket. Without sharding the others' are the same bytes.
  std::vector<Row> own_shares() const {
    if (options_.shard) return all_reduced();
    std::vector<Row> rows;
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      const GradientBucket& bucket = layout_.buckets[i];
      const std::uint64_t share = bucket.share(stream_.ranks());
      const std::uint64_t first = stream_.rank() * share;
      if (first >= bucket.elements) continue;
      rows.push_back(row_at(reduced(i) + first * size_of(bucket.dtype), bucket,
                            std::min(share, bucket.elements - first)));
    }
    return rows;
  }
  std::vector<Row> all_reduced() const {
    std::vector<Row> rows;
    for (const Steps& steps : steps_) rows.push_back(steps.reduced);
    return rows;
  }

 private:
  struct Steps {
    LaunchPlan before;
    LaunchPlan collective;
    LaunchPlan after;
    Row reduced;
    std::uint64_t tag = 0;      ///< What has been mixed into the collective's hashes.
    std::uint64_t awaited = 0;  ///< The bytes that are not yet ready.
  };

  std::byte* start() const { return static_cast<std::byte*>(gradients_.data()); }
  static std::uint64_t end_of(const GradientBucket& bucket) {
    return bucket.offset + bucket.elements * size_of(bucket.dtype);
  }
  static Row row_at(void* data, const GradientBucket& bucket, std::uint64_t elements) {
    const DType dtype = real_dtype(bucket.dtype);
    return {data, data, dtype, elements * (size_of(bucket.dtype) / size_of(dtype))};
  }
  Row whole(const GradientBucket& bucket) const {
    const int ranks = stream_.ranks();
    return row_at(start() + bucket.offset, bucket,
                  options_.shard ? ranks * bucket.share(ranks) : bucket.elements);
  }
  bool narrows(const GradientBucket& bucket) const {
    return options_.send_bfloat16 && bucket.dtype == DType::float32;
  }

  /// A share gets memory of its own, so that the rank's gradients can go on accumulating.
  Steps plan(const GradientBucket& bucket, std::byte* share) const {
    const Row all = whole(bucket);
    Steps steps{{}, {}, {}, all};
    if (options_.shard) steps.reduced = row_at(share, bucket, bucket.share(stream_.ranks()));
    Row row = steps.reduced;
    row.input = all.input;
    if (narrows(bucket)) {
      // One buffer serves all buckets, since they run in turn.
      auto* const narrowed = static_cast<BFloat16*>(narrowed_.data());
      BFloat16* const result = narrowed + (options_.shard ? stream_.rank() * row.elements : 0);
      add_local(steps.before, protocol::LocalStep::narrow,
                {{all.input, narrowed, all.dtype, all.elements}});
      add_local(steps.after, protocol::LocalStep::widen,
                {{result, row.output, row.dtype, row.elements}});
      row = {narrowed, result, DType::bfloat16, row.elements};
    }
    steps.collective =
        stream_.plan(options_.shard ? CollectiveKind::reduce_scatter : CollectiveKind::all_reduce,
                     {row}, narrows(bucket), options_.overlap);
    return steps;
  }

  void reset() {
    for (std::size_t i = 0; i < steps_.size(); ++i)
      steps_[i].awaited = layout_.buckets[i].filled * size_of(layout_.buckets[i].dtype);
    ready_.clear();
    streams_.clear();
    completed_.clear();
    queued_ = 0;
  }

  void queue_next(const char* call) {
    for (const Stream stream : std::exchange(streams_, {})) stream_.follow(call, stream);
    const std::size_t bucket = order_[queued_++];
    Steps& steps = steps_[bucket];
    const std::uint64_t tag = hash64(hash64(replica_id_, bucket), updates_);
    for (LaunchPlan::Part& part : steps.collective.parts)
      part.launch.arguments.hash ^= steps.tag ^ tag;
    steps.tag = tag;
    // A hold would stop a backward pass that waits for the whole GPU, as a free does, until the
    // kernel traps. Only the last bucket can have the caller's work behind it.
    steps.collective.holds = !options_.wait && queued_ == order_.size();
    stream_.launch(call, steps.before, stream_.get());
    stream_.enqueue(call, steps.collective);
    stream_.launch(call, steps.after, stream_.get());
  }

  /// Orders the buckets as they became ready, each by the rank on which it came latest. One that
  /// never did goes last, where it holds up no other.
  void learn_order(const char* call) {
    const std::size_t count = order_.size();
    std::vector<std::uint32_t> places(count, static_cast<std::uint32_t>(count));
    for (std::uint32_t i = 0; i < completed_.size(); ++i) places[completed_[i]] = i;
    const std::vector<std::uint32_t> all = stream_.all_gather(call, places);
    for (std::size_t i = 0; i < all.size(); ++i)
      places[i % count] = std::max(places[i % count], all[i]);
    std::stable_sort(order_.begin(), order_.end(),
                     [&](std::size_t a, std::size_t b) { return places[a] < places[b]; });
  }

  const ReplicaStream& stream_;
  const BucketLayout& layout_;
  ReplicaOptions options_;
  Tensor gradients_;
  Tensor shares_;
  Tensor narrowed_;
  LaunchPlan zeroing_;
  std::vector<Steps> steps_;  // By bucket.
  std::vector<std::size_t> order_;
  /// The first backward pass loads its kernels, which can wait for a kernel of dp's that waits for
  /// the loading thread. So no bucket leaves before every rank has finished that pass.
  bool learning_ = true;
  std::uint64_t replica_id_ = 0;
  std::uint64_t updates_ = 0;

  // The reduction in progress.
  std::map<std::uint64_t, std::uint64_t> ready_;  // From where each range ends to where it begins.
  std::vector<Stream> streams_;  // Those with ready gradients that dp's stream does not yet follow.
  std::vector<std::size_t> completed_;
  std::size_t queued_ = 0;
};

}  // namespace dp::detail
