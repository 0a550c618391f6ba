#include <cstdlib>
#include <dp/dlpack.hpp>
#include <dp/dp.hpp>
#include <iostream>

#include "plugin.hpp"

int main() {
  const bool arrived = broadcast_arrives(dp::sim::Machine("k80-x4"));
  std::cout << "A simulated broadcast " << (arrived ? "arrived" : "left wrong values") << '\n';
  return arrived ? EXIT_SUCCESS : EXIT_FAILURE;
}
