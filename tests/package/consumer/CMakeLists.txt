cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

if(DP_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(dp GIT_REPOSITORY "${DP_GIT_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(dp)
else()
  find_package(dp 0.1 REQUIRED)
endif()

# Both sources include the umbrella header, so a definition that lacks `inline` fails to link.
add_library(units OBJECT main.cpp plugin.cpp)
set_target_properties(units PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(units PUBLIC dp::dp)

add_executable(consumer)
target_link_libraries(consumer PRIVATE units)

# Links only if dp is position-independent.
add_library(shared_consumer SHARED)
target_link_libraries(shared_consumer PRIVATE units)

add_custom_target(run_consumer COMMAND consumer)
