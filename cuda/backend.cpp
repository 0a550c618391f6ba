#include "dp/backend.hpp"

#include "cuda_driver.hpp"

namespace dp {

Backend::Backend() {
  // Never destroyed: Replicators in statics, and helper threads, may use it to the very end.
  static const auto* const machine =
      new std::shared_ptr<detail::Driver>(std::make_shared<detail::gpu::CudaDriver>());
  driver_ = *machine;
}

}  // namespace dp
