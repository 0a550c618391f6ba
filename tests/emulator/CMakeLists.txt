# The emulator, its launcher, and the GPU tests that run on it. See docs/emulator.md.
if(NOT DP_WITH_CUDA)
  return()
endif()

set(bin "${PROJECT_BINARY_DIR}/bin")
configure_file(launch.sh "${bin}/dp_launch" @ONLY)

# What bin/dp_launch needs beside it.
add_executable(dp_gpu_probe probe.cpp)
target_link_libraries(dp_gpu_probe PRIVATE dp::cudart ${CMAKE_DL_LIBS})
set_target_properties(dp_gpu_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${bin}")
dp_add_warnings(dp_gpu_probe)
add_custom_target(dp_launcher DEPENDS dp_gpu_probe)

# What the tests with the label gpu need. Other folders add to it.
add_custom_target(dp_gpu_tests)
add_dependencies(dp_gpu_tests dp_launcher dp_tests)

# A preloaded library cannot replace the functions of a static runtime.
string(TOLOWER "${CMAKE_CUDA_RUNTIME_LIBRARY}" runtime)
if(CUDAToolkit_VERSION_MAJOR GREATER_EQUAL 13 AND runtime STREQUAL "shared")
  set(runtime_soname libcudart.so.${CUDAToolkit_VERSION_MAJOR})
  set(exports "${CMAKE_CURRENT_SOURCE_DIR}/library/exports.map")
  dp_glob(sources library/*.cpp)
  add_library(dp_emulator SHARED ${sources})
  target_link_libraries(dp_emulator PRIVATE dp::loaded_headers Threads::Threads ${CMAKE_DL_LIBS})
  target_include_directories(dp_emulator PUBLIC "${PROJECT_SOURCE_DIR}/include")
  target_include_directories(dp_emulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(dp_emulator PRIVATE DP_RUNTIME_SONAME="${runtime_soname}"
                             DP_EMULATOR_SONAME="$<TARGET_SONAME_FILE_NAME:dp_emulator>")
  # Its dlsym needs a tail call in every build type. -Bsymbolic keeps its calls to its own NCCL
  # functions from reaching a library that is preloaded ahead of it.
  target_compile_options(dp_emulator PRIVATE -O1 -foptimize-sibling-calls)
  target_link_options(dp_emulator PRIVATE
    "LINKER:--version-script=${exports}" LINKER:-Bsymbolic LINKER:-z,defs)
  set_target_properties(dp_emulator PROPERTIES
    LINK_DEPENDS "${exports}" LIBRARY_OUTPUT_DIRECTORY "${bin}")
  dp_add_warnings(dp_emulator)
  dp_merge_by_folder(dp_emulator)
  add_dependencies(dp_launcher dp_emulator)
  add_subdirectory(self_test)
endif()

# Runs a Catch2 program's cases on emulated devices. The remaining arguments are variables to set.
# A pattern cannot tell a skip here, since it would also hide the exit status of a broken rule.
function(dp_add_emulated_cases name program filter)
  add_test(NAME ${name} COMMAND "${PROJECT_BINARY_DIR}/bin/dp_launch" --emulate --needs-nccl
                                $<TARGET_FILE:${program}> "${filter}" --colour-mode none)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "DP_TEST_RIG=gpu;${ARGN}"
    LABELS "gpu;emulated" RESOURCE_LOCK gpu SKIP_RETURN_CODE 77 TIMEOUT 900)
endfunction()

dp_add_emulated_cases(emulated.suite dp_tests "[suite]~[.]")
dp_add_emulated_cases(emulated.peer_711 dp_tests "[suite]~[.]"
  DP_EMULATOR_ISLANDS=aabb DP_EMULATOR_FAULTS=peer-711 DP_TEST_EXPECT=peer_refused)
# Without NCCL, the islands make peer copies and the host share each operation.
dp_add_emulated_cases(emulated.nccl_init dp_tests "[suite]~[.]"
  DP_EMULATOR_ISLANDS=aabb DP_EMULATOR_FAULTS=nccl-init DP_TEST_EXPECT=nccl_init)
dp_add_emulated_cases(emulated.ten_devices dp_tests "[suite][threads]~[.]" DP_EMULATOR_DEVICES=10)
dp_add_emulated_cases(emulated.faults dp_tests "[gpu][fault]")
dp_add_emulated_cases(emulated.midway_op dp_tests "[midway-op]")
dp_add_emulated_cases(emulated.midway_hang dp_tests "[midway-hang]")
dp_add_emulated_cases(emulated.peer_memory dp_tests "[peer-memory]")
foreach(tag queued-nccl-op queued-nccl-hang queued-stores-lost queued-stores-corrupt
            replays-stores-lost replays-stores-corrupt)
  string(REPLACE - _ name ${tag})
  dp_add_emulated_cases(emulated.${name} dp_tests "[${tag}]")
endforeach()
foreach(fault nccl-op nccl-hang stores-lost stores-corrupt)
  foreach(mode RANGE 3)
    string(REPLACE - _ name emulated.training.${fault}.${mode})
    dp_add_emulated_cases(${name} dp_tests "[training-${fault}]" DP_TEST_MODE=${mode})
  endforeach()
endforeach()
