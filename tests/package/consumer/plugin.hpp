#pragma once

#include <dp/sim.hpp>

/// Whether a broadcast leaves the right values on every GPU of the machine.
bool broadcast_arrives(const dp::sim::Machine& machine);
