# The package that find_package(dp) reads.
include(CMakePackageConfigHelpers)

set(dp_package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/dp")

# Headers that had to be downloaded are installed too, in a folder where they hide nobody's own.
set(dp_third_party_dir "${CMAKE_INSTALL_INCLUDEDIR}/dp-third-party")
get_property(dp_downloaded_gsl GLOBAL PROPERTY DP_DOWNLOADED_Microsoft.GSL)
get_property(dp_downloaded_dlpack GLOBAL PROPERTY DP_DOWNLOADED_dlpack)
foreach(folder IN LISTS dp_downloaded_gsl dp_downloaded_dlpack)
  install(DIRECTORY "${folder}/" DESTINATION "${dp_third_party_dir}" PATTERN CMakeLists.txt EXCLUDE)
  target_include_directories(dp_headers INTERFACE "$<INSTALL_INTERFACE:${dp_third_party_dir}>")
endforeach()
set(dp_finds_gsl ON)
if(dp_downloaded_gsl)
  set(dp_finds_gsl OFF)
endif()

set_target_properties(dp_headers PROPERTIES EXPORT_NAME headers)
install(TARGETS dp dp_headers EXPORT dpTargets)
if(DP_WITH_CUDA)
  install(TARGETS dp_nccl EXPORT dpTargets)
endif()
install(EXPORT dpTargets NAMESPACE dp:: DESTINATION "${dp_package_dir}")
install(DIRECTORY include/dp TYPE INCLUDE)
install(DIRECTORY src/torch DESTINATION "${dp_package_dir}" PATTERN CMakeLists.txt EXCLUDE)
install(FILES cmake/Torch.cmake DESTINATION "${dp_package_dir}")

configure_file(cmake/dpConfig.cmake.in package/dpConfig.cmake @ONLY)
write_basic_package_version_file(package/dpConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/CudaRuntime.cmake
              "${PROJECT_BINARY_DIR}/package/dpConfig.cmake"
              "${PROJECT_BINARY_DIR}/package/dpConfigVersion.cmake"
        DESTINATION "${dp_package_dir}")
