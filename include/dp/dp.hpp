#pragma once

// Everything but the simulator (dp/sim.hpp) and DLPack (dp/dlpack.hpp).

#include "dp/devices.hpp"
#include "dp/diagnose.hpp"
#include "dp/flatten.hpp"
#include "dp/journal.hpp"
#include "dp/replicate.hpp"
#include "dp/replicator.hpp"
#include "dp/topology_text.hpp"
