#include <numeric>

#include "dp/communicator.hpp"
#include "dp/detail/values/hash.hpp"
#include "dp/detail/values/host_memory.hpp"

namespace dp {

std::vector<std::int64_t> share_of(std::int64_t samples, const Communicator& communicator,
                                   std::optional<std::uint64_t> seed) {
  constexpr const char* call = "dp::share_of";
  constexpr std::int64_t most = std::int64_t{1} << 32;
  if (samples < 0 || samples > most) {
    throw InvalidArgument(
        call, "samples",
        "is " + std::to_string(samples) + ", and must be from 0 to " + std::to_string(most));
  }
  return detail::translate_bad_alloc(call, [&] {
    std::vector<std::uint32_t> order(samples);
    std::iota(order.begin(), order.end(), 0U);
    // std::shuffle differs between standard libraries, and so might between machines.
    for (std::uint64_t left = order.size(); seed && left > 1; --left)
      std::swap(order[left - 1], order[detail::hash64(detail::hash64(*seed, 0), left) % left]);
    std::vector<std::int64_t> share;
    for (std::int64_t first = 0; first < samples; first += communicator.size())
      share.push_back(order[(first + communicator.rank()) % samples]);
    return share;
  });
}

}  // namespace dp
