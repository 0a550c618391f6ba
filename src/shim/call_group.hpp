#pragma once

#include <exception>
#include <vector>

#include "shim/handles.hpp"
#include "shim/schedule.hpp"
#include "shim/stream_calls.hpp"

namespace dp::detail::shim {

/// One rank's call to make a communicator.
struct Init {
  Comm* result = nullptr;
  int rank = 0;
  int ranks = 0;
  std::string id;  ///< The bytes of its unique ids.
  std::optional<Device> device = std::nullopt;
  std::function<Result()> real = nullptr;  ///< The same call to the real NCCL.
  bool blocking = true;
};

/// A communicator of dp's that is being made, and that its caller waits for.
struct Creation {
  std::shared_ptr<Handle> handle;
  Comm* result;  ///< Null if it has been written.
};

/// What one thread calls between the outermost ncclGroupStart and ncclGroupEnd.
struct CallGroup {
  CallGroup(Host& host, CommLifetimes& lifetimes) : real(host, lifetimes), real_comms(host) {}
  CallGroup(const CallGroup&) = delete;
  CallGroup& operator=(const CallGroup&) = delete;
  ~CallGroup() {
    for (const Creation& creation : creations) creation.handle->cancel();
  }

  /// This thread's, or null. It is null too for the real NCCL's calls to itself.
  static CallGroup* current() { return Entry::is_nested() ? nullptr : open; }
  /// Without a destructor, because programs call NCCL from those of their statics.
  static inline thread_local CallGroup* open = nullptr;

  /// Runs `record`, and if that throws makes the group fail as a whole, as in NCCL.
  template <class Record>
  Result add(const Record& record) {
    try {
      record(*this);
    } catch (...) {
      if (!error) error = std::current_exception();
      throw;
    }
    return 0;
  }

  int depth = 1;
  RealGroup real;
  RealComms real_comms;
  Schedule schedule{real};
  StreamCalls stream;
  std::vector<Init> inits;  ///< Those whose group decides whether they are dp's.
  std::vector<Creation> creations;
  bool in_progress = false;  ///< It has started an init that nobody waits for.
  std::exception_ptr error;
};

}  // namespace dp::detail::shim
