#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace dp::test {

/// How often each transport, fallback and error came up.
using Tally = std::map<std::string, std::uint64_t>;

/// Plays the scenario that a seed stands for. Empty if dp kept its promises; otherwise the broken
/// one, with the scenario and its calls.
std::string play_episode(std::uint64_t seed, Tally& tally);

}  // namespace dp::test
