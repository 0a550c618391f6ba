# dp run, around real processes.
if(NOT TARGET dp_command)
  return()
endif()
enable_language(C)

add_library(dp_run_mock_cuda SHARED mock_cuda.c)
add_library(dp_run_cuda_client SHARED cuda_client.c)
target_link_libraries(dp_run_cuda_client PRIVATE dp_run_mock_cuda)
# The real ones never call their own functions through a preloaded library.
target_link_options(dp_run_mock_cuda PRIVATE LINKER:-Bsymbolic)

set(paths "DP=$<TARGET_FILE:dp_command>" "DP_TESTS=$<TARGET_FILE:dp_tests>"
  "MOCK_CUDA=$<TARGET_FILE:dp_run_mock_cuda>" "CUDA_CLIENT=$<TARGET_FILE:dp_run_cuda_client>")
if(DP_WITH_CUDA)
  list(APPEND paths "MOCK_NCCL=$<TARGET_FILE:dp_mock_nccl>"
                    "ONE_NODE_OF_MANY=$<TARGET_FILE:dp_one_node_of_many>")
endif()
add_test(NAME command.run COMMAND "${Python3_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/run_test.py")
set_tests_properties(command.run PROPERTIES TIMEOUT 600
  ENVIRONMENT "${paths};PYTHONDONTWRITEBYTECODE=1" DISABLED $<NOT:$<BOOL:${Python3_FOUND}>>)

# PyTorch's DataParallel, whose own peer copies fail on each of these machines without dp run.
if(DP_WITH_CUDA AND Python3_FOUND)
  foreach(setting FAULTS=peer-711 FAULTS=peer-corrupt DEVICES=10)
    string(REGEX REPLACE ".*=" "emulated.run." name ${setting})
    add_test(NAME ${name} COMMAND "${PROJECT_BINARY_DIR}/bin/dp_launch" --emulate --needs-nccl
      $<TARGET_FILE:dp_command> run -- python3 ../emulator/tools/run_pytorch.py
      clients/data_parallel.py WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
    set_tests_properties(${name} PROPERTIES ENVIRONMENT DP_EMULATOR_${setting}
      LABELS "gpu;emulated" RESOURCE_LOCK gpu SKIP_RETURN_CODE 77 TIMEOUT 300)
  endforeach()

  set(clients data_parallel ddp fsdp2 lightning graph)
  if(MPI_FOUND)
    list(APPEND clients jax mpi)
    add_executable(dp_mpi_steps clients/mpi_steps.c)
    dp_use_nccl_header(dp_mpi_steps)
    target_link_libraries(dp_mpi_steps PRIVATE ${dp_some_nccl} MPI::MPI_CXX)
    set_target_properties(dp_mpi_steps PROPERTIES
      RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
    add_dependencies(dp_gpu_tests dp_mpi_steps)
  endif()
  foreach(client IN LISTS clients)
    add_test(NAME emulated.client.${client} COMMAND "${Python3_EXECUTABLE}"
      "${CMAKE_CURRENT_SOURCE_DIR}/clients_test.py" "${PROJECT_BINARY_DIR}/bin" ${client})
    set_tests_properties(emulated.client.${client} PROPERTIES ENVIRONMENT "${dp_mpi_settings}"
      LABELS "gpu;emulated" RESOURCE_LOCK gpu SKIP_RETURN_CODE 77 TIMEOUT 600)
  endforeach()
endif()
