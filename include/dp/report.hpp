#pragma once

#include <array>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "dp/device.hpp"
#include "dp/topology.hpp"
#include "dp/transport.hpp"

namespace dp {

/// What dp made of the link between two GPUs. Only an open link carries peer copies.
enum class LinkState : std::uint8_t {
  open,
  incapable,    ///< CUDA allows no peer access.
  unused,       ///< The options leave it no use.
  over_budget,  ///< Left closed to save peer slots.
  avoided,      ///< Named in Options::avoid_links.
  refused,      ///< Enabling it failed, as with error 711.
  failed,       ///< A copy over it returned an error.
  corrupt,      ///< It delivered wrong bytes.
  suspended,    ///< NCCL hung, and a peer copy that hangs could not be cancelled.
  hung,         ///< Its proof in a child process hung or crashed.
  unproved,     ///< That child did not get to it.
};

struct LinkReport {
  Device a = 0;
  Device b = 0;
  Link link;
  LinkState state = LinkState::incapable;
  std::string reason = {};      ///< Why it is not open.
  double bytes_per_second = 0;  ///< The slower direction's rate in the proof; 0 if not measured.
  bool slow = false;            ///< Clearly slower than staging between the same GPUs.
  bool bypassed = false;        ///< It is open, but dp's own routes usually go round it.
};

/// The routes' times for one kind and size of call, as construction found them.
struct RouteMeasurement {
  struct Time {
    std::string route;
    double seconds = 0;
  };

  std::string operation;
  std::uint64_t bytes = 0;  ///< Of its input or its output, whichever is larger.
  std::vector<Time> times;
  std::string chosen;  ///< The route that such a call takes.
  /// Set where its links give this root times of its own. Other roots follow the rows without.
  std::optional<int> root = std::nullopt;
};

struct TransportReport {
  bool available = false;
  std::string reason;       ///< Why not, or what it consists of.
  std::uint64_t bytes = 0;  ///< Payload of finished operations, once for each rank it reached.
};

/// One step down.
struct Fallback {
  enum class Cause : std::uint8_t {
    nccl_missing,  ///< Not found, too old, or set up so that it could not be aborted.
    nccl_init,
    nccl_error,
    nccl_timeout,
    nccl_corrupt,
    nccl_unsafe,  ///< It might pick a link that lied.
    peer_refused,
    peer_error,
    peer_corrupt,
    retry,             ///< A step within one GPU, or through the host, failed and was repeated.
    scratch_shrunk,    ///< Device memory is short, so buckets are smaller.
    staging_shrunk,    ///< Pinned memory is short, so the ring is smaller.
    staging_pageable,  ///< No memory could be pinned.
    peer_hang,         ///< In the child of Options::child_prover.
    peer_unproved,     ///< Some links could not be proved, as by that child, and are out of use.
  };

  Cause cause = Cause::retry;
  std::string operation;        ///< "broadcast", "construction", ...
  std::vector<Device> devices;  ///< A link's two ends, one GPU, or none for NCCL as a whole.
  int code = 0;                 ///< The cudaError_t or ncclResult_t, or 0.
  std::string reason;           ///< What happened and what dp did about it.
};

/// The software beneath dp. CUDA versions read 13000 for 13.0, and NCCL's 22803 for 2.28.3.
struct Versions {
  int driver = 0;
  int runtime = 0;
  int nccl = 0;  ///< 0 if NCCL was not loaded.
  std::string nccl_path;
};

/// What a Replicator chose, why, and what it has carried. Proofs count towards no total.
struct Report {
  static constexpr std::size_t kept_fallbacks = 256;

  bool simulated = false;
  std::vector<Device> ranks;
  Topology topology;
  Versions versions;
  std::vector<LinkReport> links;  ///< One per pair of different GPUs.
  std::array<TransportReport, all_transports.size()> transports;
  std::uint64_t host_bytes = 0;   ///< Between the caller's host memory and a GPU.
  std::uint64_t local_bytes = 0;  ///< Within one rank.

  std::uint64_t operations = 0;  ///< Finished ones.
  std::uint64_t verified_operations = 0;
  std::string last_operation;
  std::string last_route;  ///< Such as "p2p 0>1, staged 1>2", in ranks.

  std::vector<Fallback> fallbacks;  ///< The latest `kept_fallbacks`, oldest first.
  std::uint64_t fallback_count = 0;

  std::uint64_t scratch_bytes = 0;  ///< Device memory held, on the rank that holds most.
  std::uint64_t staging_bytes = 0;  ///< Host memory held.
  bool staging_pinned = true;

  /// How often dp has by itself taken a route that gave an error back into use.
  std::uint64_t recovery_count = 0;

  std::vector<RouteMeasurement> measurements;  ///< Those of one operation follow each other.
  std::string measurement_summary;             ///< How long they took, or why there are none.

  const TransportReport& operator[](Transport transport) const {
    return transports.at(static_cast<std::size_t>(transport));
  }
  TransportReport& operator[](Transport transport) {
    return transports.at(static_cast<std::size_t>(transport));
  }

  /// The link between two GPUs, in either order, if both are ranks.
  std::optional<LinkReport> link(Device a, Device b) const {
    for (const LinkReport& row : links) {
      if ((row.a == a && row.b == b) || (row.a == b && row.b == a)) return row;
    }
    return std::nullopt;
  }
};

std::string_view to_string(LinkState state);
std::string_view to_string(Fallback::Cause cause);

/// Several lines for people to read.
std::ostream& operator<<(std::ostream& out, const Report& report);

}  // namespace dp
