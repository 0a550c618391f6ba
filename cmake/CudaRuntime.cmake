# Defines dp::cudart, the CUDA runtime that dp::dp links. It is the shared one unless
# CMAKE_CUDA_RUNTIME_LIBRARY is Static. Read both by dp's build and by the installed package.
if(NOT TARGET dp::cudart)
  add_library(dp::cudart INTERFACE IMPORTED)
  string(TOLOWER "${CMAKE_CUDA_RUNTIME_LIBRARY}" _dp_runtime)
  if(_dp_runtime STREQUAL "static")
    target_link_libraries(dp::cudart INTERFACE CUDA::cudart_static)
  else()
    target_link_libraries(dp::cudart INTERFACE CUDA::cudart)
  endif()
  unset(_dp_runtime)
endif()
