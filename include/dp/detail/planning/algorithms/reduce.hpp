#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "dp/detail/planning/rails.hpp"
#include "dp/detail/planning/tree_packer.hpp"
#include "dp/detail/planning/tree_reduction.hpp"

namespace dp::detail {

/// Plans a reduction as copies and reduce kernels. Each chunk is reduced on one rank, its
/// owner, and broadcast from there, which is why all ranks get the same bytes. In an all-reduce the
/// owner goes round the ring, so every link is busy at once. Over NVLinks that are not a full
/// mesh, a chunk goes up and down the tree that the TreePacker gives it.
class ReduceAlgorithm {
 public:
  ReduceAlgorithm(PlanBuilder& builder, const Router& router)
      : builder_(builder), router_(router), transfers_(builder.collective().transfers) {
    bytes_ = builder.collective().bytes();
    small_ = bytes_ <= small_transfer;
    rotating_ = transfers_.front().targets.size() > 1 && !small_;
    mixed_ring_ = rotating_ && router.linked() && !router.connected();
    owners_ = rotating_ ? router.ring().size() : transfers_.size();
    if (small_) return;
    nvlinks_ = TreePacker::of(router);
    rails_ = Rails::of(router);
    packed_ =
        nvlinks_ && router.ranks() > 2 && (owners_ > 1 ? !router.uniform() : !nvlinks_->switched());
  }

  void plan() {
    const PlanSettings& settings = builder_.settings();
    const auto [wave, limit, scratch] = choose_wave();
    // A partial result takes at most twice the limit, also where it is four times its chunk.
    const auto limit_of = [most = limit](const Chunk& section) {
      return is_float8(section.dtype) ? most / 2 : most;
    };
    std::vector<std::vector<Chunk>> lists;
    for (std::size_t i = 0; i < transfers_.size(); ++i) {
      lists.push_back(cut(transfers_[i].sections, settings.progress.offset(i), limit_of));
    }
    builder_.graph().set_capacity(scratch, std::min(settings.limits.staging, 2 * wave * limit));
    const std::vector<Chunk> chunks = interleave(lists);
    for (std::size_t first = 0; first < chunks.size(); first += wave) {
      emit(chunks, first, std::min(first + wave, chunks.size()));
    }
  }

 private:
  struct Trees {
    Tree inward;
    Tree outward;
  };

  /// The chunks that travel together, which make a bucket.
  struct Wave {
    std::size_t chunks;
    std::uint64_t chunk_bytes;
    std::uint64_t scratch;
  };

  struct Job {
    const Chunk* chunk;
    int owner;
    const Tree* outward;
    TreeReduction reduction;
    std::optional<TreeBroadcast> broadcast;
  };

  Wave choose_wave() const {
    // Two chunks per rank: one travels while the other is being reduced. A hop through the host
    // is two copies, so it takes twice as many to keep the peer links beside it busy.
    const std::size_t per_rank = mixed_ring_ ? 4 : 2;
    const Wave wave = wave_of(per_rank);
    if (!nvlinks_ && !rails_) return wave;
    // Where the host would fall well behind the links, fewer and larger chunks gain more.
    const double rate = nvlinks_ ? nvlinks_->rate() : rails_->rate();
    const double link_time = static_cast<double>(wave.chunk_bytes) / rate;
    return 1.5 * link_time >= router_.ranks() * issue_time ? wave : wave_of(per_rank / 2);
  }

  Wave wave_of(std::size_t per_rank) const {
    const Limits& limits = builder_.settings().limits;
    const bool in_place = builder_.collective().in_place;
    const std::size_t chunks = wave_size(per_rank * router_.ring().size(), limits);
    const std::uint64_t room = 8 * limits.bucket - std::min(limits.reserved, limits.bucket);
    // Over NVLinks, chunks are as large as the scratch memory allows. A rank holds a wave's terms,
    // and in place also the previous wave's results. Rails commit those only at the wave's end.
    std::size_t blocks = chunks;
    if (in_place) blocks += rails_ ? chunks + 2 : chunks - divide_up(chunks, router_.ring().size());
    const std::uint64_t most = nvlinks_ || rails_
                                   ? std::min(room / blocks, largest_copy)
                                   : std::min(2 * limits.bucket / chunks, largest_copy / 2);
    const std::uint64_t bytes = chunk_size(chunks, most);
    return {chunks, bytes, std::min(room, (in_place ? 3 : 2) * chunks * bytes)};
  }

  std::uint64_t chunk_size(std::size_t wave, std::uint64_t limit) const {
    if (!router_.connected() || transfers_.front().targets.front().rank == host_rank) {
      // On a rail, only the hops between groups are staged.
      const std::size_t slots = rails_ ? divide_up(wave, 2) : 2 * wave;
      limit = std::min(limit, builder_.settings().limits.staging / slots);
    }
    if (!small_) {
      // Whole waves, so that no rank owns more than its share.
      const std::uint64_t waves = divide_up(bytes_, wave * align_chunk(limit));
      const std::uint64_t even = round_up(divide_up(bytes_, waves * wave), chunk_alignment);
      limit = std::min(limit, std::max(even, small_transfer / 4));
    }
    return align_chunk(std::min(limit, round_up(bytes_, chunk_alignment)));
  }

  int owner_of(const Transfer& transfer, std::size_t nth) const {
    if (rotating_) return router_.ring()[nth % owners_];
    return std::max(transfer.targets.front().rank, 0);
  }

  const Trees& trees_for(int owner, std::size_t nth) {
    std::size_t rail = 0;
    if (rails_) rail = owners_ > 1 ? rails_->rail_of(owner) : nth % rails_->size();
    const auto [entry, fresh] = trees_.try_emplace({owner, rail});
    Trees& trees = entry->second;
    if (!fresh) return trees;
    if (small_ || (owners_ > 1 && router_.uniform())) {
      trees.inward = trees.outward = router_.shortest(owner, router_.ring());
      if (!small_) trees.outward = crossing_once(trees.outward, builder_.settings());
      return trees;
    }
    const auto inward = [this](const Router& along, int root) {
      return mixed_ring_ ? along.ring_path(root) : along.chain(root, false);
    };
    const auto outward = [this](const Router& along, int root) {
      // With only one other island, no copy to the host could be shared.
      Tree chain = along.chain(root, true);
      return mixed_ring_ && staged_hops(chain) == 1 ? along.ring_path(root) : chain;
    };
    trees.inward = rails_ ? rails_->tree(owner, rail, inward) : inward(router_, owner);
    trees.outward = rails_ ? rails_->tree(owner, rail, outward) : outward(router_, owner);
    trees.outward = crossing_once(trees.outward, builder_.settings());
    return trees;
  }

  Job make_job(const Chunk& chunk, int owner, const Tree& inward, const Tree& to_all) {
    const Transfer& transfer = transfers_[chunk.transfer];
    const Tree* outward = &to_all;
    if (transfer.targets.size() == 1)
      outward = transfer.targets.front().rank == host_rank ? &to_host_ : &nowhere_;
    return {&chunk, owner, outward, TreeReduction(builder_, inward, transfer, chunk), std::nullopt};
  }

  /// One bucket.
  void emit(const std::vector<Chunk>& chunks, std::size_t first, std::size_t last) {
    nvlinks_&& packed_ ? emit_packed(*nvlinks_, chunks, first, last)
                       : emit_in_step(chunks, first, last);
    for (std::size_t i = first; i < last; ++i) builder_.reduced(chunks[i]);
    builder_.end_bucket();
  }

  /// The reduction is the forest's broadcast, played backwards.
  void emit_packed(const TreePacker& packer, const std::vector<Chunk>& chunks, std::size_t first,
                   std::size_t last) {
    std::vector<TreePacker::Source> sources;
    for (std::size_t i = first; i < last; ++i)
      sources.push_back({owner_of(transfers_[chunks[i].transfer], i), chunks[i].bytes});
    const auto [entry, fresh] = forests_.try_emplace(sources);
    if (fresh) entry->second = packer.pack(sources, TreePacker::Order::by_end);
    const Forest& forest = entry->second;
    std::vector<Job> jobs;
    for (std::size_t i = 0; i < sources.size(); ++i)
      jobs.push_back(
          make_job(chunks[first + i], sources[i].root, forest.trees[i], forest.trees[i]));
    for (auto index = forest.order.rbegin(); index != forest.order.rend(); ++index)
      jobs[*index].reduction.advance();
    // An owner's kernel comes only now, since it would hold up those of partial results.
    for (const std::size_t index : forest.order) advance(jobs[index]);
  }

  /// Chunks with different owners go in step; those with the same follow one step later.
  void emit_in_step(const std::vector<Chunk>& chunks, std::size_t first, std::size_t last) {
    std::vector<Job> jobs;
    for (std::size_t i = first; i < last; ++i) {
      const int owner = owner_of(transfers_[chunks[i].transfer], i);
      const Trees& trees = trees_for(owner, i);
      jobs.push_back(make_job(chunks[i], owner, trees.inward, trees.outward));
    }
    bool busy = true;
    for (std::size_t started = owners_; busy; started += owners_) {
      busy = started < jobs.size();
      for (std::size_t i = 0; i < std::min(started, jobs.size()); ++i) busy |= advance(jobs[i]);
    }
  }

  /// False if the job had nothing left to do.
  bool advance(Job& job) {
    if (!job.reduction.done()) {
      job.reduction.advance();
      return true;
    }
    if (!job.broadcast) {
      // This wave's results need the room, and the links have its terms to carry meanwhile.
      if (nvlinks_) builder_.commit();
      job.broadcast = begin_broadcast(job);
      // Two ranks have one link, where the result would hold up the next chunk's term.
      if (job.broadcast->done() || router_.ranks() == 2) return true;
    }
    if (job.broadcast->done()) return false;
    job.broadcast->advance();
    return true;
  }

  TreeBroadcast begin_broadcast(Job& job) {
    const Transfer& transfer = transfers_[job.chunk->transfer];
    const Chunk& chunk = *job.chunk;
    const FlatLayout& output = transfer.targets[transfer.targets.size() > 1 ? job.owner : 0];
    Buffer result = output.rank == job.owner ? builder_.destination(output, chunk)
                                             : builder_.graph().acquire(job.owner, chunk.bytes);
    const Tree& outward = *job.outward;
    if (!outward.empty()) result.sum = builder_.sum_at({&outward, job.owner}, chunk);
    job.reduction.finish(result);
    return {builder_, outward, transfer.targets, chunk, job.reduction.payload(), result};
  }

  PlanBuilder& builder_;
  const Router& router_;
  const std::vector<Transfer>& transfers_;
  std::uint64_t bytes_ = 0;
  bool small_ = false;
  bool rotating_ = false;
  bool mixed_ring_ = false;  // The ring mixes peer copies with hops through the host.
  std::size_t owners_ = 1;
  std::optional<TreePacker> nvlinks_;
  bool packed_ = false;  // The packer gives the trees, and not only the size of the chunks.
  std::optional<Rails> rails_;
  // The addresses of trees and hops are the keys of their checksums, so all are kept.
  std::map<std::pair<int, std::size_t>, Trees> trees_;  // By owner and rail.
  std::map<std::vector<TreePacker::Source>, Forest> forests_;
  Tree to_host_{{0, host_rank, true}};
  Tree nowhere_;
};

}  // namespace dp::detail
