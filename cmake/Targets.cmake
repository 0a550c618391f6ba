# What dp's own targets have in common. None of it reaches a consumer.

# Sets `out` to the files that match the patterns. A new file triggers a new configure.
macro(dp_glob out)
  file(GLOB ${out} CONFIGURE_DEPENDS ${ARGN})
endmacro()

function(dp_add_warnings target)
  set(cxx -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    # It takes an element of a temporary span for a part of that span.
    list(APPEND cxx -Wno-dangling-reference)
  endif()
  # The host code that nvcc generates does not pass the stricter set.
  set(cuda -Xcompiler=-Wall,-Wextra -Wno-deprecated-gpu-targets)
  if(DP_WERROR)
    list(APPEND cxx -Werror)
    list(APPEND cuda -Werror=all-warnings -Xcompiler=-Werror)
  endif()
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${cxx}>" "$<$<COMPILE_LANGUAGE:CUDA>:${cuda}>")
endfunction()

# For code whose time goes into the library: full optimisation would only make it slow to build.
set(DP_LIGHT_OPTIMISATION -Og CACHE STRING "The optimisation flag for tests and examples")
mark_as_advanced(DP_LIGHT_OPTIMISATION)
function(dp_optimise_lightly target)
  target_compile_options(${target} PRIVATE
    "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<NOT:$<CONFIG:Debug>>>:${DP_LIGHT_OPTIMISATION}>")
endfunction()

# For the code in which the tests spend their time, so that a build can leave the rest unoptimised.
set(DP_HOT_OPTIMISATION "" CACHE STRING "A flag for the core, the simulator and the tests' rig")
mark_as_advanced(DP_HOT_OPTIMISATION)

# Every unit pays to parse dp's headers. Merging the .cpp files of each folder pays once per folder.
function(dp_merge_by_folder target)
  if(NOT DP_UNITY)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# Makes a shared library export only what the version script `map` names. It stays loaded, because
# its exit handlers and helper threads may outlast a dlclose.
function(dp_export_only target map)
  target_link_options(${target} PRIVATE
    "LINKER:--version-script=${map}" LINKER:-z,defs LINKER:-z,nodelete)
  set_target_properties(${target} PROPERTIES LINK_DEPENDS "${map}" INSTALL_RPATH_USE_LINK_PATH ON)
endfunction()

# Adds bin/<name>, built from the remaining arguments.
function(dp_add_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE dp::static)
  # $ORIGIN lets a program run on another machine with its shared libraries copied beside it.
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin" BUILD_RPATH "$ORIGIN")
  dp_add_warnings(${name})
endfunction()

# Adds one program per source, named after the file, with the readers of examples/common.
function(dp_add_program_per_source)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source STEM name)
    dp_add_program(${name} "${source}")
    target_link_libraries(${name} PRIVATE dp_common)
    dp_optimise_lightly(${name})
  endforeach()
endfunction()
