# Finding LibTorch rewrites the CUDA flags of the folder that does it, so that is a folder of its
# own, and dp's other users of LibTorch are added from here.
if(NOT TARGET torch)
  # This folder has no kernels. Without a list, LibTorch builds a program to ask the GPUs.
  set(TORCH_CUDA_ARCH_LIST 8.0)
  unset(CMAKE_CUDA_ARCHITECTURES)
  find_package(Torch REQUIRED)
  # LibTorch's own targets name each other in expressions that a consumer's folder evaluates.
  get_directory_property(imported IMPORTED_TARGETS)
  list(FILTER imported EXCLUDE REGEX "::")
  set_target_properties(${imported} PROPERTIES IMPORTED_GLOBAL ON)
endif()
if(Torch_VERSION AND Torch_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "dp::torch needs LibTorch 2.11 or later, and found ${Torch_VERSION}.")
endif()

include("${PROJECT_SOURCE_DIR}/cmake/Torch.cmake")
dp_add_torch_adapter("${CMAKE_CURRENT_SOURCE_DIR}")
dp_add_warnings(dp_torch)

# Adds a program that is built only on request, since each takes long.
function(dp_add_torch_program name)
  dp_add_program(${name} ${ARGN})
  # Only the dp that the adapter links, which may be the shared one.
  set_target_properties(${name} PROPERTIES LINK_LIBRARIES dp::torch)
  # Their time goes into LibTorch's and dp's compiled code.
  target_compile_options(${name} PRIVATE -O0)
  set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
endfunction()

if(DP_BUILD_TESTS)
  # Full optimisation is slow to build. A build that optimises no test wants none here either.
  if(DP_LIGHT_OPTIMISATION STREQUAL "-O0")
    dp_optimise_lightly(dp_torch)
  else()
    target_compile_options(dp_torch PRIVATE "$<$<NOT:$<CONFIG:Debug>>:-O1>")
  endif()
  add_subdirectory("${PROJECT_SOURCE_DIR}/tests/torch" "${PROJECT_BINARY_DIR}/torch-tests")
endif()
if(DP_BUILD_EXAMPLES)
  dp_add_torch_program(dp_torch_dcgan "${PROJECT_SOURCE_DIR}/examples/torch/dcgan.cpp")
  dp_require_cli11()
  dp_add_torch_program(dp_torch_gpt "${PROJECT_SOURCE_DIR}/examples/torch/gpt.cpp")
  target_link_libraries(dp_torch_gpt PRIVATE CLI11::CLI11)
endif()
if(DP_BUILD_BENCHMARKS AND DP_WITH_CUDA)
  dp_require_cli11()
  dp_add_torch_program(dp_torch_bench "${PROJECT_SOURCE_DIR}/bench/torch/resnet_bench.cpp")
  target_link_libraries(dp_torch_bench PRIVATE CLI11::CLI11)
endif()

# For `./dev lint torch`, and never built: all of the above in one unit, because clang-tidy takes
# most of a minute over LibTorch's headers.
if(TARGET dp_torch_tests AND TARGET dp_torch_bench)
  dp_glob(programs "${PROJECT_SOURCE_DIR}/tests/torch/consumer/*.cpp"
          "${PROJECT_SOURCE_DIR}/bench/torch/*.cpp" "${PROJECT_SOURCE_DIR}/examples/torch/*.cpp")
  dp_glob(parts *.cpp "${PROJECT_SOURCE_DIR}/tests/torch/*.cpp")
  set(text "")
  foreach(source IN LISTS parts programs)
    string(MD5 id "${source}")
    string(APPEND text "#define main main_${id}\n#include \"${source}\"\n#undef main\n")
  endforeach()
  file(CONFIGURE OUTPUT all_of_torch.cpp CONTENT "@text@" @ONLY)
  add_library(dp_torch_lint OBJECT EXCLUDE_FROM_ALL "${CMAKE_CURRENT_BINARY_DIR}/all_of_torch.cpp")
  dp_require_catch2()
  target_link_libraries(dp_torch_lint PRIVATE dp::torch Catch2::Catch2 CLI11::CLI11)
  target_include_directories(dp_torch_lint PRIVATE "${PROJECT_SOURCE_DIR}/tests")
  dp_add_warnings(dp_torch_lint)
endif()
