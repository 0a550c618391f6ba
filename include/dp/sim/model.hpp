#pragma once

#include <cstddef>
#include <cstdint>
#include <gsl/span>
#include <optional>
#include <vector>

#include "dp/sim/description.hpp"

namespace dp::sim {

/// One transfer's way. Either end may be the host, and equal ends mean a copy within that device.
struct Hop {
  Device from = 0;
  Device to = 0;
  /// Between two GPUs: pass through the host even if the link is capable.
  bool through_host = false;
  /// The socket whose memory it uses, if it uses the host's. By default, that of its first GPU.
  std::optional<int> socket = std::nullopt;
};

/// The links of a machine as resources that transfers share, each direction on its own: a GPU's
/// PCIe port, switch uplinks, the socket link, NVLinks, NVSwitch ports, and device and host memory.
class Model {
 public:
  /// What one transfer occupies.
  struct Path {
    std::vector<std::size_t> resources;  ///< In the order in which its bytes pass them.
    double limit = 0;                    ///< Its rate when alone.
    Duration latency{};
  };

  /// Throws InvalidArgument if the description is inconsistent.
  explicit Model(const Description& description);

  /// Bytes per second for a hop that has the machine to itself.
  double rate(const Hop& hop) const { return path(hop).limit; }
  /// Bytes per second for each of some simultaneous hops, under max-min fair sharing.
  std::vector<double> rates(const std::vector<Hop>& hops) const;
  /// How long a lone copy takes, latency included.
  Duration time(const Hop& hop, std::uint64_t bytes) const;

  Path path(const Hop& hop) const;
  /// The same as rates(), for paths. Transfers that point to one Path also share its limit.
  std::vector<double> share(gsl::span<const Path* const> paths) const;
  /// Bytes per second of one of a Path's resources.
  double capacity(std::size_t resource) const { return capacities_.at(resource); }

  /// GPUs with SYS between them are on different CPU sockets. GPU 0's is number 0.
  int sockets() const { return static_cast<int>(sockets_.size()); }
  int socket_of(Device gpu) const { return socket_of_.at(gpu.ordinal()); }

 private:
  /// Resources. Each of the links is two, out and then in.
  struct Socket {
    std::size_t peer_link;
    std::size_t link;
    std::size_t memory;
  };

  std::size_t add_duplex(double rate);
  void add_switches(LinkKind level);
  void climb(Path& path, int gpu, int other, bool up) const;
  void cross_sockets(Path& path, int from, int to) const;
  void reach_host(Path& path, int gpu, int socket, bool up) const;

  Speeds speeds_;
  std::vector<std::vector<Link>> links_;
  std::vector<double> capacities_;
  /// By GPU: its port and then the uplinks above it. Each is two resources, up and then down.
  std::vector<std::vector<std::size_t>> ancestors_;
  std::vector<Socket> sockets_;
  std::vector<int> socket_of_;  // By GPU.
  std::size_t memory_ = 0;      // The first of one resource per GPU.
  std::size_t fabric_ = 0;      // The first of two per GPU, out and in.
  std::size_t nvlinks_ = 0;     // The first of one per ordered pair.
};

}  // namespace dp::sim
