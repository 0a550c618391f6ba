#pragma once

#include <functional>
#include <future>
#include <optional>
#include <thread>

#include "dp/detail/driver/status.hpp"
#include "dp/options.hpp"

namespace dp::detail::gpu {

/// A call that may block for ever, on a thread of its own. The thread is joined once the call is
/// seen to be done, and otherwise left to finish alone.
class Errand {
 public:
  /// The call must own all that it uses. Throws if no thread can be started.
  explicit Errand(std::function<Status()> call);
  Errand(const Errand&) = delete;
  Errand& operator=(const Errand&) = delete;
  ~Errand();

  /// The call's result, if it comes within `patience`.
  std::optional<Status> wait_for(Duration patience);

 private:
  std::shared_future<Status> result_;
  std::thread thread_;
};

/// Runs a call on a fresh thread, whose current device and last error are nobody's, and waits for
/// it. Uses this thread if no other can be started.
Status on_fresh_thread(const std::function<Status()>& call);

}  // namespace dp::detail::gpu
