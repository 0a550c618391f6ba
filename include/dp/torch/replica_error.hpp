#pragma once

#include <exception>
#include <string>

#include "dp/error.hpp"

namespace dp {

/// A replica threw. The others have finished, and the DataParallel stays usable. Construct it in
/// a handler: std::rethrow_if_nested then gives the original exception.
class ReplicaError : public Error, public std::nested_exception {
 public:
  ReplicaError(int replica, Device device, const std::string& cause)
      : Error("dp::DataParallel: replica " + std::to_string(replica) + " on " + to_string(device) +
                  " failed: " + cause,
              {device}),
        replica_(replica) {}

  /// The lowest, if several threw.
  int replica() const noexcept { return replica_; }

 private:
  int replica_;
};

}  // namespace dp
