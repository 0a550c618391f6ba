# Defines dp::torch from the adapter's sources in `folder`. LibTorch's `torch` target must exist.
# Read both by dp's build and by the installed package: LibTorch has no stable ABI, so the adapter
# is always compiled against the consumer's own.
function(dp_add_torch_adapter folder)
  file(GLOB sources CONFIGURE_DEPENDS "${folder}/*.cpp")
  add_library(dp_torch STATIC EXCLUDE_FROM_ALL ${sources})
  add_library(dp::torch ALIAS dp_torch)
  target_link_libraries(dp_torch PUBLIC dp::dp torch)
  # One unit, because most of the time goes into LibTorch's headers.
  set_target_properties(dp_torch PROPERTIES
    POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()
