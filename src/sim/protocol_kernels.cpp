#include "dp/detail/protocol/kernels.hpp"
#include "thread_block.hpp"

namespace dp::detail::simulation {

std::shared_ptr<protocol::Shared> make_shared_memory(Random& random) {
  auto shared = std::make_shared<protocol::Shared>();
  random.fill(shared.get(), sizeof *shared);
  return shared;
}

void run_protocol(ThreadBlock& block, protocol::Shared& shared, const protocol::Launch& launch) {
  using protocol::Kernel;
  using protocol::run_kernel;
  constexpr std::array kernels{
      run_kernel<Kernel::packets, ThreadBlock>,  run_kernel<Kernel::pieces, ThreadBlock>,
      run_kernel<Kernel::pack, ThreadBlock>,     run_kernel<Kernel::guard, ThreadBlock>,
      run_kernel<Kernel::exchange, ThreadBlock>, run_kernel<Kernel::network, ThreadBlock>,
      run_kernel<Kernel::copies, ThreadBlock>,   run_kernel<Kernel::local, ThreadBlock>};
  kernels.at(static_cast<std::size_t>(launch.arguments.kernel))(block, shared, launch.arguments,
                                                                launch.segments.data());
}

}  // namespace dp::detail::simulation
