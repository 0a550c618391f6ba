// For libFuzzer. With an empty folder `corpus`, from the project's root:
//
//   clang++ -std=c++17 -O1 -g -fsanitize=fuzzer,address,undefined -Iinclude -o fuzzer
//       tests/command/topology_fuzzer.cpp src/topology_text.cpp
//   ./fuzzer -max_total_time=60 corpus tests/command/machines

#include <cstdint>
#include <cstdlib>

#include "topology_property.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (!dp::test::reads_soundly({reinterpret_cast<const char*>(data), size})) std::abort();
  return 0;
}
