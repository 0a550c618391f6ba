# A job under a real mpirun, on simulated GPUs and on emulated ones.
if(NOT MPI_FOUND)
  add_test(NAME mpi COMMAND "${CMAKE_COMMAND}" -E echo "Skipped: there is no MPI")
  set_tests_properties(mpi PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
  return()
endif()

dp_add_program(dp_mpi_job job.cpp ../processes/rank_calls.cpp)
target_include_directories(dp_mpi_job PRIVATE ..)
target_link_libraries(dp_mpi_job PRIVATE MPI::MPI_CXX ${CMAKE_DL_LIBS})
target_compile_options(dp_mpi_job PRIVATE -O0)

# Open MPI then runs in a container with few cores, and keeps to this machine.
set(settings OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_plm=isolated
  OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader)
set(dp_mpi_settings ${settings} PARENT_SCOPE)
set(mpirun "${MPIEXEC_EXECUTABLE}" ${MPIEXEC_NUMPROC_FLAG} 4)

function(dp_add_emulated_job name program)
  add_test(NAME ${name} COMMAND ${mpirun} "${PROJECT_BINARY_DIR}/bin/dp_launch" --emulate
                                --needs-nccl $<TARGET_FILE:${program}> ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${settings}" LABELS "gpu;emulated"
    RESOURCE_LOCK gpu SKIP_RETURN_CODE 77 TIMEOUT 180)
  add_dependencies(dp_gpu_tests ${program})
endfunction()

foreach(scenario healthy nccl-init nccl-op nccl-hang ipc-refused link-corrupt killed machines)
  add_test(NAME mpi.${scenario} COMMAND ${mpirun} $<TARGET_FILE:dp_mpi_job> sim ${scenario})
  set_tests_properties(mpi.${scenario} PROPERTIES ENVIRONMENT "${settings}" TIMEOUT 180)
  if(DP_WITH_CUDA)
    dp_add_emulated_job(emulated.mpi.${scenario} dp_mpi_job gpu ${scenario})
  endif()
endforeach()
if(TARGET mpi_average)
  dp_add_emulated_job(example.mpi mpi_average)
endif()
