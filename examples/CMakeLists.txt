dp_require_json()

# The readers of tensor lists and safetensors files, shared with the tests and the benchmarks.
dp_glob_at_least_one(common_sources common/*.cpp)
add_library(dp_common STATIC ${common_sources})
target_include_directories(dp_common PUBLIC .)
target_compile_definitions(dp_common PUBLIC DP_BENCH_MODELS="${PROJECT_SOURCE_DIR}/bench/models")
target_link_libraries(dp_common PUBLIC dp::dp nlohmann_json::nlohmann_json)
dp_add_warnings(dp_common)

if(NOT DP_BUILD_EXAMPLES)
  return()
endif()

dp_glob(demo_sources demo/*.cpp)
if(demo_sources)
  dp_require_cli11()
  dp_add_program(dp_demo ${demo_sources})
  target_link_libraries(dp_demo PRIVATE dp_common CLI11::CLI11)
  dp_merge_by_folder(dp_demo)
endif()

dp_glob(examples *.cpp)
if(DP_WITH_CUDA)
  dp_glob(cuda_examples *.cu)
endif()
dp_add_program_per_source(${examples} ${cuda_examples})
