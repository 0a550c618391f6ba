#pragma once

#include <optional>

#include "dp/detail/execution/route_chooser.hpp"

namespace dp::detail {

/// Times each route of the blocking calls, and gives the figures to the chooser and the report. It
/// stops at a route that fails, and returns that failure for the caller to act on. It throws no
/// Error but Unrecoverable. No plan may be in flight.
std::optional<Failure> measure_routes(Executor& executor, Transports& transports,
                                      RouteChooser& chooser, const char* call,
                                      const char* operation);

}  // namespace dp::detail
