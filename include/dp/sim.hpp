#pragma once

// A simulated multi-GPU machine, for testing code against hardware that fails:
//
//   dp::sim::Machine machine("k80-x4");
//   machine.inject("nccl-init, peer-corrupt:0-1");
//   dp::Options options;
//   options.backend = machine.backend();

#include "dp/sim/description.hpp"
#include "dp/sim/fault.hpp"
#include "dp/sim/machine.hpp"
#include "dp/sim/model.hpp"
#include "dp/sim/statistics.hpp"
