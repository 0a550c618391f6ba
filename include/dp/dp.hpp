#pragma once

// Everything but the simulator and the adapters: sim.hpp, dlpack.hpp, mpi.hpp and torch.hpp.

#include "dp/communicator.hpp"
#include "dp/devices.hpp"
#include "dp/diagnose.hpp"
#include "dp/flatten.hpp"
#include "dp/journal.hpp"
#include "dp/replicate.hpp"
#include "dp/replicator.hpp"
#include "dp/topology_text.hpp"
#include "dp/version.hpp"
