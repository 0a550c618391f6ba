#pragma once

namespace dp::test {

/// Gives the simulated accelerator every operator that the CPU has. To be called once.
void register_simulated_kernels();

}  // namespace dp::test
