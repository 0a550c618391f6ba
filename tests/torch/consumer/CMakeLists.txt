cmake_minimum_required(VERSION 3.22)
project(torch_consumer LANGUAGES CXX)

if(DP_GIT_URL)
  include(FetchContent)
  set(DP_TORCH ON)
  FetchContent_Declare(dp GIT_REPOSITORY "${DP_GIT_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(dp)
else()
  find_package(dp 0.1 REQUIRED COMPONENTS torch)
endif()
# Needless here, but most consumers have the line already.
find_package(Torch REQUIRED)

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE dp::torch)

add_custom_target(run_consumer COMMAND consumer)
