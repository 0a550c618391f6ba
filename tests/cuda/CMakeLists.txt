# The tests of cuda/ that need no GPU.

add_test(NAME cuda.architectures
         COMMAND "${CMAKE_COMMAND}" -P "${CMAKE_CURRENT_SOURCE_DIR}/architectures.cmake")

if(DP_WITH_CUDA AND TARGET dp_command)
  dp_add_mock(dp_cuda_mock_nvml mock_nvml.cpp libnvidia-ml.so.1)
  add_test(NAME cuda.nvml COMMAND "${CMAKE_COMMAND}" "-DDP=$<TARGET_FILE:dp_command>"
    "-DMOCK=$<TARGET_FILE:dp_cuda_mock_nvml>" "-DWORK=${CMAKE_CURRENT_BINARY_DIR}/nvml"
    "-DHAS_FABRIC=$<VERSION_GREATER_EQUAL:${CUDAToolkit_VERSION},12>"
    -P "${CMAKE_CURRENT_SOURCE_DIR}/nvml.cmake")
  # The other tests must not find it beside their mocks.
  set_target_properties(dp_cuda_mock_nvml PROPERTIES LIBRARY_OUTPUT_DIRECTORY mock_nvml)
endif()

# A mock cannot replace the functions of a static runtime.
string(TOLOWER "${CMAKE_CUDA_RUNTIME_LIBRARY}" runtime)
if(NOT DP_WITH_CUDA OR NOT runtime STREQUAL "shared")
  return()
endif()

dp_add_mock(dp_cuda_mock_cuda mock_cuda.cpp libcuda.so.1)
dp_add_mock(dp_cuda_mock_nccl mock_nccl.cpp libnccl.so.2)

dp_glob(sources *_test.cpp)
add_executable(dp_cuda_tests ${sources})
# The mocks come first, so that their functions hide the runtime's and dlopen finds them loaded.
target_link_options(dp_cuda_tests PRIVATE LINKER:--no-as-needed)
target_link_libraries(dp_cuda_tests PRIVATE dp_cuda_mock_cuda dp_cuda_mock_nccl dp::static
  dp::loaded_headers Catch2::Catch2WithMain)
target_include_directories(dp_cuda_tests PRIVATE "${PROJECT_SOURCE_DIR}/cuda")
target_compile_options(dp_cuda_tests PRIVATE -O0)
dp_add_warnings(dp_cuda_tests)
dp_merge_by_folder(dp_cuda_tests)

# Contexts and NCCL's version last as long as the process, so each tag gets one of its own.
foreach(tag nested_guards host_tensor ptx stalled_free unfit_nccl group_job abort revoke
            launch_rank numa)
  add_test(NAME cuda.${tag} COMMAND dp_cuda_tests [${tag}])
  set_tests_properties(cuda.${tag} PROPERTIES TIMEOUT 60)
endforeach()
set_tests_properties(cuda.numa PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED")
