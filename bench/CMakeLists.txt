dp_require_benchmark()

function(dp_add_benchmark name)
  dp_add_program(${name} ${ARGN})
  target_include_directories(${name} PRIVATE .)
  target_link_libraries(${name} PRIVATE dp_common benchmark::benchmark)
  dp_merge_by_folder(${name})
endfunction()

dp_glob(measured_sources *.cpp *.cu)
if(DP_WITH_CUDA AND measured_sources)
  dp_add_benchmark(dp_bench ${measured_sources})
  target_include_directories(dp_bench PRIVATE "${PROJECT_SOURCE_DIR}/cuda")
  target_link_libraries(dp_bench PRIVATE dp::loaded_headers)
  add_dependencies(dp_bench dp_nccl)
  # CUDA 13 moved CUB into a folder that only nvcc searches by itself.
  find_path(DP_CUB_DIR cub/cub.cuh HINTS ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES cccl REQUIRED)
  target_include_directories(dp_bench SYSTEM PRIVATE "${DP_CUB_DIR}")
endif()

dp_glob(modelled_sources modelled/*.cpp)
if(modelled_sources)
  dp_add_benchmark(dp_bench_modelled "${CMAKE_CURRENT_SOURCE_DIR}/table.cpp" ${modelled_sources})
endif()

dp_add_program(dp_bench_plot plot/main.cpp)
target_link_libraries(dp_bench_plot PRIVATE dp_common)
