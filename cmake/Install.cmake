# The package that find_package(dp) reads.
include(CMakePackageConfigHelpers)

set(dp_package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/dp")

# Headers that were downloaded, or that lie in the checkout, must outlast it. They are installed
# too, in a folder where they hide nobody's own. Sets `finds` to whether consumers need the package.
function(dp_bundle_headers package target folder finds)
  get_property(root GLOBAL PROPERTY DP_DOWNLOADED_${package})
  cmake_path(IS_PREFIX PROJECT_SOURCE_DIR "${${package}_DIR}" NORMALIZE in_checkout)
  if(in_checkout AND NOT root)
    get_target_property(root ${target} INTERFACE_INCLUDE_DIRECTORIES)
  endif()
  set(${finds} ON PARENT_SCOPE)
  if(root)
    set(destination "${CMAKE_INSTALL_INCLUDEDIR}/dp-third-party")
    install(DIRECTORY "${root}/${folder}" DESTINATION "${destination}")
    target_include_directories(dp_headers INTERFACE "$<INSTALL_INTERFACE:${destination}>")
    set(${finds} OFF PARENT_SCOPE)
    set(${package}_DIR "" PARENT_SCOPE)
  endif()
endfunction()
dp_bundle_headers(Microsoft.GSL Microsoft.GSL::GSL gsl dp_finds_gsl)
dp_bundle_headers(dlpack dlpack::dlpack dlpack dp_finds_dlpack)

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
