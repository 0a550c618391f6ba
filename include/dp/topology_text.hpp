#pragma once

#include <cstddef>
#include <iosfwd>
#include <string_view>

#include "dp/topology.hpp"

namespace dp {

inline constexpr std::size_t max_topology_bytes = std::size_t{1} << 20;

/// Reads the matrix of `nvidia-smi topo -m` out of text as people paste it, for up to 64 GPUs.
/// Throws InvalidArgument, naming the line or the limit.
///
/// The matrix does not say which pairs have peer access: all but SYS are taken to. A GPU that shows
/// more NVLinks than any GPU has is taken to be behind NVSwitch. Gpu::device is the only member of
/// a GPU that is set.
Topology parse_topology(std::string_view text);

/// The same for a stream, of which it reads at most one byte more than the limit.
Topology read_topology(std::istream& in);

}  // namespace dp
