# The manual against the code. LibTorch's page is compiled with the adapter's tests.
include(Snippets.cmake)

dp_glob(pages "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md")
list(FILTER pages EXCLUDE REGEX "/libtorch\\.md$")
if(NOT DP_WITH_CUDA)
  list(FILTER pages EXCLUDE REGEX "/from-nccl\\.md$")
endif()
dp_collect_snippets(source context.hpp ${pages})
add_library(dp_docs OBJECT EXCLUDE_FROM_ALL "${source}")
target_link_libraries(dp_docs PRIVATE dp_test_support)
# Snippets leave results unused.
target_compile_options(dp_docs PRIVATE -O0 -w)
set_target_properties(dp_docs PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_test(NAME docs COMMAND "${CMAKE_COMMAND}" --build "${PROJECT_BINARY_DIR}" --config $<CONFIG>
                           --target dp_docs)
set_tests_properties(docs PROPERTIES RESOURCE_LOCK build)

add_test(NAME docs.reference COMMAND "${CMAKE_COMMAND}" "-DSOURCE_DIR=${PROJECT_SOURCE_DIR}"
                                     -P "${CMAKE_CURRENT_SOURCE_DIR}/reference.cmake")
