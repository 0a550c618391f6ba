#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "dp/detail/values/collective_kind.hpp"

namespace dp::detail {

/// The ways among which dp chooses for one call.
enum class Route : std::uint8_t {
  nccl,
  p2p,      ///< Copies over peer links, and through the host only between islands.
  staged,   ///< Copies through the host alone.
  kernels,  ///< A Communicator's kernels.
};

constexpr std::string_view name_of(Route route) {
  constexpr std::array names{"nccl", "p2p", "staged", "kernels"};
  return names.at(static_cast<std::size_t>(route));
}

/// How long something takes.
struct Timing {
  double seconds = 0;
  double doubt = 0;  ///< By how many seconds other work may have falsified that.

  /// A near tie leaves things as they are, so that most runs make the same choice.
  bool clearly_beats(const Timing& other) const {
    return seconds + std::max(doubt, other.doubt) < 0.96 * other.seconds;
  }
};

/// The position of the fastest. The first is what dp does without a measurement, and it stays
/// unless another clearly beats it.
inline std::size_t fastest_of(const std::vector<Timing>& timings) {
  std::size_t best = 0;
  for (std::size_t i = 1; i < timings.size(); ++i) {
    if (timings[i].clearly_beats(timings[0]) && timings[i].seconds < timings[best].seconds)
      best = i;
  }
  return best;
}

/// The root whose times stand for all that have none of their own. It is on the fewest of the
/// `slow` links, and if possible not on the first, whose ends are timed apart.
inline int usual_root(int ranks, const std::vector<std::pair<int, int>>& slow) {
  std::vector<int> links(ranks);
  for (const auto& [a, b] : slow) {
    ++links[a];
    ++links[b];
  }
  if (!slow.empty()) links[slow[0].first] = links[slow[0].second] = ranks;
  return static_cast<int>(std::min_element(links.begin(), links.end()) - links.begin());
}

/// What each route took for each kind of call at a few sizes, and so would take at any.
class RouteTimes {
 public:
  bool empty() const { return samples_.empty(); }

  /// A route's sizes must come in rising order. Without a root, they hold for all roots that have
  /// none of their own.
  void add(CollectiveKind kind, Route route, std::uint64_t bytes, Timing timing,
           std::optional<int> root = std::nullopt) {
    samples_[{kind, route, root}].push_back({static_cast<double>(bytes), timing});
  }

  /// On the line through the two nearest sizes. Empty if the route was not timed.
  std::optional<Timing> estimate(CollectiveKind kind, Route route, std::uint64_t bytes,
                                 std::optional<int> root = std::nullopt) const {
    auto found = samples_.find({kind, route, root});
    if (found == samples_.end()) found = samples_.find({kind, route, std::nullopt});
    if (found == samples_.end()) return std::nullopt;
    const std::vector<Sample>& all = found->second;
    const auto size = static_cast<double>(bytes);
    if (size <= all.front().bytes) return all.front().timing;
    const auto above = std::find_if(all.begin(), all.end() - 1,
                                    [size](const Sample& each) { return each.bytes >= size; });
    const Sample below = above == all.begin() ? Sample{} : *(above - 1);
    const double share = (size - below.bytes) / (above->bytes - below.bytes);
    const Timing& low = below.timing;
    const Timing& high = above->timing;
    if (share <= 1) {
      return Timing{low.seconds + share * (high.seconds - low.seconds),
                    low.doubt + share * (high.doubt - low.doubt)};
    }
    // Noise must not make a route seem to get faster with size.
    return Timing{high.seconds + (share - 1) * std::max(high.seconds - low.seconds, 0.0),
                  share * std::max(high.doubt, low.doubt)};
  }

 private:
  struct Sample {
    double bytes = 0;
    Timing timing;
  };

  std::map<std::tuple<CollectiveKind, Route, std::optional<int>>, std::vector<Sample>> samples_;
};

}  // namespace dp::detail
