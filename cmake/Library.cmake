# dp::dp: the headers, src/ with the simulator, and either the CUDA driver or one that finds no GPU.

find_package(Threads REQUIRED)
dp_require_gsl()
dp_require_dlpack()

# What the headers need, which is nothing of CUDA.
add_library(dp_headers INTERFACE)
target_compile_features(dp_headers INTERFACE cxx_std_17)
target_include_directories(dp_headers INTERFACE
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(dp_headers INTERFACE
  Threads::Threads "$<BUILD_INTERFACE:Microsoft.GSL::GSL>" "$<BUILD_INTERFACE:dlpack::dlpack>")

function(dp_add_library name)
  add_library(${name} ${ARGN})
  target_link_libraries(${name} PUBLIC dp_headers)
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  # Lets calls within the library be inlined.
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
  dp_add_warnings(${name})
  dp_merge_by_folder(${name})
endfunction()

dp_glob(dp_sim_sources src/sim/*.cpp)
dp_add_library(dp_sim OBJECT ${dp_sim_sources})
target_compile_options(dp_sim PRIVATE ${DP_HOT_OPTIMISATION})
# The tests replace this unit with ones whose protocol is broken on purpose.
set_source_files_properties(src/sim/protocol_kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

dp_glob(dp_core_sources src/values/*.cpp src/driver/*.cpp src/processes/*.cpp src/planning/*.cpp
        src/execution/*.cpp src/group/*.cpp src/probe/*.cpp src/api/*.cpp src/modules/*.cpp
        src/diagnosis/*.cpp)
dp_add_library(dp_core OBJECT ${dp_core_sources})
target_compile_options(dp_core PRIVATE ${DP_HOT_OPTIMISATION})
# These take as long as the rest of their folders, so each gets a core of its own.
set_source_files_properties(src/execution/engine.cpp src/planning/make_plan.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)

# Also defined beside the CUDA driver, where it is not built, so that the linter sees it.
dp_glob(dp_no_cuda_sources src/no_cuda/*.cpp)
dp_add_library(dp_no_cuda OBJECT EXCLUDE_FROM_ALL ${dp_no_cuda_sources})

set(dp_driver dp_no_cuda)
if(DP_WITH_CUDA)
  dp_glob(dp_cuda_sources cuda/*.cpp cuda/*.cu)
  dp_add_library(dp_cuda OBJECT ${dp_cuda_sources})
  target_include_directories(dp_cuda PRIVATE "${PROJECT_SOURCE_DIR}/cuda")
  target_link_libraries(dp_cuda PRIVATE dp::cudart dp::loaded_headers)
  # The protocol's source is also host code, and uses std::array and std::min.
  set_source_files_properties(cuda/protocol_kernels.cu PROPERTIES
    COMPILE_OPTIONS --expt-relaxed-constexpr)
  set(dp_driver dp_cuda)
endif()

function(dp_link_library name)
  add_library(${name} ${ARGN}
    $<TARGET_OBJECTS:dp_core> $<TARGET_OBJECTS:dp_sim> $<TARGET_OBJECTS:${dp_driver}>)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(${name} PUBLIC dp_headers)
  if(DP_WITH_CUDA)
    target_link_libraries(${name} PUBLIC dp::cudart ${CMAKE_DL_LIBS})
  endif()
endfunction()

# The shared library exports only the public API, so dp's own programs link dp::static.
dp_link_library(dp)
add_library(dp::dp ALIAS dp)
if(BUILD_SHARED_LIBS)
  dp_export_only(dp "${PROJECT_SOURCE_DIR}/cmake/exports.map")
  set_target_properties(dp PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  dp_link_library(dp_static STATIC EXCLUDE_FROM_ALL)
  add_library(dp::static ALIAS dp_static)
else()
  add_library(dp::static ALIAS dp)
endif()
