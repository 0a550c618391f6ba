#pragma once

#include <linux/mempolicy.h>

#include <array>
#include <climits>
#include <optional>

#include "shared_library.hpp"

namespace dp::detail::gpu {

/// The calls of libnuma that dp uses. It is loaded at run time, and dp does without it if need be.
struct Libnuma {
  long (*get_policy)(int* mode, unsigned long* nodes, unsigned long bits, void* address,
                     unsigned flags) = nullptr;
  long (*set_policy)(int mode, const unsigned long* nodes, unsigned long bits) = nullptr;
  int (*highest_node)() = nullptr;

  /// Empty if it is missing.
  static std::optional<Libnuma> load() {
    const SharedLibrary library("libnuma.so.1");
    Libnuma api;
    const bool complete = library.find("get_mempolicy", api.get_policy) &&
                          library.find("set_mempolicy", api.set_policy) &&
                          library.find("numa_max_node", api.highest_node);
    return complete ? std::optional(api) : std::nullopt;
  }

  /// Null if it is missing, or the machine has one node.
  static const Libnuma* get() {
    static const std::optional<Libnuma> api = load();
    return api && api->highest_node() > 0 ? &*api : nullptr;
  }
};

/// While it lives, this thread and those that it starts get new pages from one NUMA node, as long
/// as that has any. It leaves alone a policy that the program has set, as with numactl, and does
/// nothing where a container forbids these calls.
class PreferredNode {
 public:
  PreferredNode(const Libnuma* api, int node) {
    constexpr int word_bits = sizeof(unsigned long) * CHAR_BIT;
    constexpr int most_nodes = 1024;
    int mode = MPOL_DEFAULT;
    if (api == nullptr || node < 0 || node >= most_nodes ||
        api->get_policy(&mode, nullptr, 0, nullptr, 0) != 0 || mode != MPOL_DEFAULT) {
      return;
    }
    std::array<unsigned long, most_nodes / word_bits> nodes{};
    nodes[node / word_bits] = 1UL << node % word_bits;
    // The kernel reads one bit fewer than it is told.
    if (api->set_policy(MPOL_PREFERRED, nodes.data(), most_nodes + 1) == 0) api_ = api;
  }
  PreferredNode(const PreferredNode&) = delete;
  PreferredNode& operator=(const PreferredNode&) = delete;
  ~PreferredNode() {
    if (api_ != nullptr) api_->set_policy(MPOL_DEFAULT, nullptr, 0);
  }

 private:
  const Libnuma* api_ = nullptr;  // Null unless it has changed the policy.
};

}  // namespace dp::detail::gpu
