#pragma once

#include <exception>

#include "dp/communicator.hpp"

namespace dp::detail {

/// Runs what may fail on this rank alone, and keeps the others from waiting for it then.
template <class Body>
auto or_abort(const Communicator& communicator, Body body) {
  try {
    return body();
  } catch (const std::exception& error) {
    communicator.abort(error.what());
    throw;
  }
}

}  // namespace dp::detail
