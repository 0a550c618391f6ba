// The thread's memory policy, with the real libnuma and the one node that every machine has.

#include "numa.hpp"

#include <catch2/catch_test_macros.hpp>

namespace dp::detail::gpu {

TEST_CASE("A node is preferred for a while, unless the program has a policy", "[numa]") {
  const std::optional<Libnuma> loaded = Libnuma::load();
  const Libnuma* const api = loaded ? &*loaded : nullptr;
  const auto policy = [api] {
    int mode = -1;
    api->get_policy(&mode, nullptr, 0, nullptr, 0);
    return mode;
  };
  if (api == nullptr || policy() != MPOL_DEFAULT) SKIP("no libnuma, or no say in the policy");

  {
    const PreferredNode preferred(api, 0);
    CHECK(policy() == MPOL_PREFERRED);
  }
  CHECK(policy() == MPOL_DEFAULT);
  for (const int node : {-1, api->highest_node() + 1, 1 << 20}) {
    const PreferredNode unknown(api, node);
    CHECK(policy() == MPOL_DEFAULT);
  }

  const unsigned long first_node = 1;
  REQUIRE(api->set_policy(MPOL_BIND, &first_node, 2) == 0);
  {
    const PreferredNode preferred(api, 0);
    CHECK(policy() == MPOL_BIND);
  }
  CHECK(policy() == MPOL_BIND);
  api->set_policy(MPOL_DEFAULT, nullptr, 0);
}

}  // namespace dp::detail::gpu
