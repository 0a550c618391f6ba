dp_require_catch2()

dp_glob(sources *.cpp)
dp_add_torch_program(dp_torch_tests ${sources} ../processes/job.cpp ../processes/rank_calls.cpp)
target_include_directories(dp_torch_tests PRIVATE ..)
target_link_libraries(dp_torch_tests PRIVATE Catch2::Catch2WithMain)

# The manual's snippets share the tests' unit, which has parsed LibTorch's headers already.
include("${PROJECT_SOURCE_DIR}/tests/docs/Snippets.cmake")
dp_collect_snippets(snippets torch_context.hpp "${PROJECT_SOURCE_DIR}/docs/libtorch.md")
target_sources(dp_torch_tests PRIVATE "${snippets}")
dp_merge_by_folder(dp_torch_tests)
set_source_files_properties("${snippets}" PROPERTIES UNITY_GROUP torch)

function(dp_add_torch_cases rig filter)
  add_test(NAME torch.${rig} COMMAND dp_torch_tests "${filter}" --colour-mode none)
  set_tests_properties(torch.${rig} PROPERTIES ENVIRONMENT DP_TEST_RIG=${rig} LABELS torch
    TIMEOUT 900 SKIP_REGULAR_EXPRESSION "test cases: +[0-9]+ \\| +[0-9]+ skipped\n")
endfunction()

dp_add_torch_cases(sim "~[forks]")
add_test(NAME torch.processes COMMAND dp_torch_tests "[forks]" --colour-mode none)
set_tests_properties(torch.processes PROPERTIES LABELS torch TIMEOUT 900)
if(DP_WITH_CUDA)
  dp_add_torch_cases(gpu "~[faults]~[forks]~[unit]")
  set_tests_properties(torch.gpu PROPERTIES RESOURCE_LOCK gpu LABELS "torch;gpu")
  add_dependencies(dp_gpu_tests dp_torch_tests)
  if(DP_BUILD_EXAMPLES)
    add_test(NAME torch.emulated.lost_worker COMMAND "${PROJECT_BINARY_DIR}/bin/dp_launch" --emulate
      "${CMAKE_CURRENT_SOURCE_DIR}/lost_worker.sh" $<TARGET_FILE:dp_torch_gpt>
      "${PROJECT_SOURCE_DIR}/docs/performance.md")
    set_tests_properties(torch.emulated.lost_worker PROPERTIES LABELS "gpu;emulated"
      RESOURCE_LOCK gpu SKIP_RETURN_CODE 77 TIMEOUT 300)
    add_dependencies(dp_gpu_tests dp_torch_gpt)
  endif()
  # A process each, because peer links outlast a case.
  foreach(fault nccl-init nccl-op nccl-hang peer-711 peer-corrupt)
    string(REPLACE "-" "_" name torch.emulated.${fault})
    dp_add_emulated_cases(${name} dp_torch_tests "Training survives ${fault}")
  endforeach()
endif()

# Each compiles the adapter again, so they have a label of their own.
set(ways fetched)
if(DP_INSTALL)
  list(APPEND ways installed)
endif()
foreach(way IN LISTS ways)
  add_test(NAME torch.package.${way} COMMAND "${CMAKE_COMMAND}" -DWAY=${way} -DCONFIG=$<CONFIG>
    "-DGENERATOR=${CMAKE_GENERATOR}" "-DCACHE_FILE=${PROJECT_BINARY_DIR}/tests/package/cache.cmake"
    "-DSOURCE_DIR=${PROJECT_SOURCE_DIR}" "-DBUILD_DIR=${PROJECT_BINARY_DIR}"
    "-DWORK_DIR=${CMAKE_CURRENT_BINARY_DIR}/${way}"
    "-DCONSUMER_DIR=${CMAKE_CURRENT_SOURCE_DIR}/consumer"
    -P "${PROJECT_SOURCE_DIR}/tests/package/consume.cmake")
  set_tests_properties(torch.package.${way} PROPERTIES LABELS torch-package TIMEOUT 1800
    ENVIRONMENT "Torch_DIR=${Torch_DIR};TORCH_CUDA_ARCH_LIST=8.0")
endforeach()
