#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "dp/detail/values/collective_kind.hpp"

namespace dp::detail {

/// How a Communicator's launches of one kind go, by their size in vectors. The defaults are the
/// fixed order.
struct LaunchChoice {
  /// Values of LaunchPlan::Part::bypass, each for up to so many vectors. Beyond both it is 0.
  struct Bypass {
    std::uint8_t small = 0;
    std::uint8_t large = 0;
    std::uint64_t small_vectors = 0;
    std::uint64_t large_vectors = 0;

    std::uint8_t of(std::uint64_t vectors) const {
      if (vectors > large_vectors) return 0;
      return vectors > small_vectors ? large : small;
    }
  };

  /// NCCL carries what exceeds a bucket halved so many times, so with 0 nothing. Two more kernels
  /// and a vote usually cost more than NCCL can gain on half a bucket.
  std::uint8_t nccl_halvings = 1;
  std::uint64_t copied_above = 0;  ///< Copy engines carry what exceeds this, unless it is 0.
  Bypass bypass = {};
};

/// The choices that a measurement has made.
class LaunchChoices {
 public:
  /// Without a root, it holds for all roots that have none of their own.
  void set(CollectiveKind kind, std::optional<int> root, LaunchChoice choice) {
    choices_[{kind, root}] = choice;
  }

  LaunchChoice of(CollectiveKind kind, std::optional<int> root) const {
    auto found = choices_.find({kind, root});
    if (found == choices_.end()) found = choices_.find({kind, std::nullopt});
    return found != choices_.end() ? found->second : LaunchChoice();
  }

 private:
  std::map<std::pair<CollectiveKind, std::optional<int>>, LaunchChoice> choices_;
};

}  // namespace dp::detail
