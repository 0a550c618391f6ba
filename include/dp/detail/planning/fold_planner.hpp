#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "dp/detail/planning/converge.hpp"

namespace dp::detail {

/// Plans a request's folds as copies and reduce kernels. Each chunk converges on one rank, its
/// owner, and spreads from there, which is why all ranks get the same bytes. In an all-reduce the
/// owner goes round the ring, so every link is busy at once.
class FoldPlanner {
 public:
  FoldPlanner(PlanBuilder& builder, const Routes& routes)
      : builder_(builder), routes_(routes), folds_(builder.request().folds) {
    for (const Fold& fold : folds_) bytes_ += bytes_of(fold.sections);
    small_ = bytes_ <= small_transfer;
    rotating_ = folds_.front().outputs.size() > 1 && !small_;
    lapping_ = rotating_ && routes.linked() && !routes.connected();
    owners_ = rotating_ ? routes.ring().size() : folds_.size();
  }

  void plan() {
    const PlanSettings& settings = builder_.settings();
    // Two chunks per rank: one travels while the other is being folded. A hop through the host
    // is two copies, so it takes twice as many to keep the peer links beside it busy.
    const std::size_t wave = wave_size((lapping_ ? 4 : 2) * routes_.ring().size(), settings.limits);
    const std::uint64_t limit = chunk_limit(wave);
    // A partial result takes at most twice the limit, also where it is four times its chunk.
    const auto limit_of = [limit](const Stretch& section) {
      return is_float8(section.dtype) ? limit / 2 : limit;
    };
    std::vector<std::vector<Stretch>> lists;
    for (std::size_t i = 0; i < folds_.size(); ++i) {
      lists.push_back(cut(folds_[i].sections, settings.progress.offset(i), limit_of));
    }
    // Room for a wave's terms and, in place, for the results of two.
    builder_.graph().set_capacity((builder_.request().in_place ? 3 : 2) * wave * limit,
                                  std::min(settings.limits.staging, 2 * wave * limit));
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

  struct Job {
    const Chunk* chunk;
    int owner;
    Converge converge;
    std::optional<Spread> spread;
  };

  std::uint64_t chunk_limit(std::size_t wave) const {
    const Limits& limits = builder_.settings().limits;
    std::uint64_t limit = std::min(2 * limits.bucket / wave, limits.staging / (2 * wave));
    if (!small_) {
      // Whole waves, so that no rank owns more than its share.
      const std::uint64_t waves = divide_up(bytes_, wave * to_grain(limit));
      const std::uint64_t even = round_up(divide_up(bytes_, waves * wave), grain);
      limit = std::min(limit, std::max(even, small_transfer / 4));
    }
    return to_grain(std::min(limit, round_up(bytes_, grain)));
  }

  int owner_of(const Fold& fold, std::size_t turn) const {
    if (rotating_) return routes_.ring()[turn % owners_];
    return std::max(fold.outputs.front().rank, 0);
  }

  const Trees& trees_for(const Fold& fold, int owner) {
    const auto [entry, fresh] = trees_.try_emplace(owner);
    if (!fresh) return entry->second;
    const bool star = small_ || (owners_ > 1 && routes_.uniform());
    Trees& trees = entry->second;
    if (star) {
      trees.inward = routes_.shortest(owner, routes_.ring());
    } else {
      trees.inward = lapping_ ? routes_.lap(owner) : routes_.chain(owner, false);
    }
    if (fold.outputs.size() > 1) {
      trees.outward = star ? trees.inward : routes_.chain(owner, true);
    } else if (fold.outputs.front().rank == host_rank) {
      trees.outward = {{owner, host_rank, true}};
    }
    return trees;
  }

  /// One bucket. Chunks with different owners go in step; those with the same follow a turn later.
  void emit(const std::vector<Chunk>& chunks, std::size_t first, std::size_t last) {
    std::vector<Job> jobs;
    for (std::size_t i = first; i < last; ++i) {
      const Fold& fold = folds_[chunks[i].index];
      const int owner = owner_of(fold, i);
      jobs.push_back({&chunks[i], owner,
                      Converge(builder_, trees_for(fold, owner).inward, fold, chunks[i].stretch),
                      std::nullopt});
    }
    bool busy = true;
    for (std::size_t started = owners_; busy; started += owners_) {
      busy = started < jobs.size();
      for (std::size_t i = 0; i < std::min(started, jobs.size()); ++i) busy |= advance(jobs[i]);
    }
    for (const Job& job : jobs) builder_.folded(*job.chunk);
    builder_.end_bucket();
  }

  /// False if the job had nothing left to do.
  bool advance(Job& job) {
    if (!job.converge.done()) {
      job.converge.advance();
      return true;
    }
    const bool fresh = !job.spread;
    if (fresh) job.spread = begin_spread(job);
    if (job.spread->done()) return fresh;
    job.spread->advance();
    return true;
  }

  Spread begin_spread(Job& job) {
    const Fold& fold = folds_[job.chunk->index];
    const Stretch& stretch = job.chunk->stretch;
    const Endpoint& output = fold.outputs[fold.outputs.size() > 1 ? job.owner : 0];
    Piece result = output.rank == job.owner ? builder_.landing(output, stretch)
                                            : builder_.graph().acquire(job.owner, stretch.bytes);
    job.converge.finish(result);
    return {
        builder_, trees_for(fold, job.owner).outward, fold.outputs, stretch, job.converge.payload(),
        result};
  }

  PlanBuilder& builder_;
  const Routes& routes_;
  const std::vector<Fold>& folds_;
  std::uint64_t bytes_ = 0;
  bool small_ = false;
  bool rotating_ = false;
  bool lapping_ = false;  // The ring mixes peer copies with hops through the host.
  std::size_t owners_ = 1;
  std::map<int, Trees> trees_;  // By owner.
};

}  // namespace dp::detail
