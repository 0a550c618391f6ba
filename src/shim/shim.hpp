#pragma once

#include <functional>
#include <gsl/span>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "shim/bootstrap.hpp"
#include "shim/call_group.hpp"

namespace dp::detail::shim {

/// NCCL's interface, served by dp where it can and by the real NCCL for the rest. It holds no lock
/// while it calls the real one, which calls back into it. A thread may be in a group of only one
/// Shim.
class Shim {
 public:
  using Call = std::function<Result()>;

  explicit Shim(Host& host) : host_(host), bootstrap_(host) {}

  Host& host() const { return host_; }
  bool owns(Comm comm) const noexcept { return handles_.owns(comm); }

  /// Runs the body of the NCCL function `name`, which may use the members below and may throw. An
  /// exception becomes a result, a line in the log, and the last error.
  template <class Body>
  Result enter(const char* name, const Body& body) noexcept {
    const Entry entry;
    try {
      return body();
    } catch (...) {
      return failed(name, std::current_exception());
    }
  }

  /// For the end of the process.
  void write_records() const noexcept;

  /// Valid until this thread's next call of it.
  const char* last_error(Comm comm) noexcept;

  Result version(int* version);
  Result unique_id(UniqueId* id);
  Result allocate(void** address, std::size_t bytes);
  Result release(void* address);

  Result group_start();
  Result group_end();
  Result group_simulate_end(void* info);

  // communicators.cpp. In a group, a new communicator may be written only when that ends.
  Result init_all(Comm* comms, int count, const int* devices);
  Result init_rank(Init init);

  // These take dp's communicators.
  /// Waits for a non-blocking init.
  Member member(Comm comm) { return handles_.find(comm)->member(); }
  Result async_error(Comm comm);
  Result split(Comm comm, int color, int key, Comm* part);
  /// Nothing if the real NCCL must do it.
  std::optional<Result> shrink(Comm comm, gsl::span<const int> excluded, Comm* rest, int flags);
  Result revoke(Comm comm);
  Result finalize(Comm comm);
  Result destroy(Comm comm, bool abort);
  /// Null if the real NCCL must make its reductions.
  std::shared_ptr<Handle> owner_of_reductions(Comm comm);
  /// Whether transfer() takes that call. If not, it goes to the real NCCL.
  bool serves(Comm comm, Stream stream, const DataCall& transfer) noexcept;
  /// Enters by itself, because it runs once per tensor and rank.
  Result transfer(const char* name, Comm comm, Stream stream, const DataCall& transfer) noexcept;
  /// The real communicator underneath, for the function `name`. It says once that this is
  /// unprotected.
  Comm underlying(const char* name, Comm comm);

  // These are for the real NCCL.
  /// A call that a group does not concern.
  Result ask_real(const Call& call);
  /// One that must be made now, because it takes or gives something through a pointer.
  Result call_real(const Call& call, Comm comm = nullptr);
  /// One that is put off until the group ends, if that may have blocking calls of dp's to keep in
  /// order with.
  Result order_real(Comm comm, std::optional<Stream> stream, const Call& call,
                    const DataCall* transfer = nullptr);
  /// One of those that frees the communicator. Calls for it that are still put off then fail.
  Result free_real(Comm comm, const Call& call);

 private:
  Result failed(const char* name, const std::exception_ptr& error) noexcept;
  void remember(std::string message);
  Result finish(CallGroup& group);
  void add_transfer(CallGroup& group, Comm comm, Stream stream, DataCall transfer);

  // communicators.cpp.
  Result start_inits(CallGroup& group);
  /// For the inits of one id in one group.
  bool takes(const std::vector<Init>& inits);
  std::shared_ptr<Handle> start(const Init& init, bool in_this_process);
  Result create(const std::shared_ptr<Handle>& parent, Handle::Make make, Comm* result);
  void await(std::vector<Creation>& creations);
  /// Makes a new clique of some of the parent's ranks, with no help from its engine.
  Member rejoin(const Member& parent, const Applicant& applicant);
  /// For ranks of a communicator that is given to the real NCCL.
  void note_unprotected(int own_ranks, int ranks);

  Host& host_;
  Bootstrap bootstrap_;
  CommLifetimes lifetimes_;
  std::once_flag logged_unprotected_;
  // Whether any clique has done so.
  std::atomic<bool> spans_machines_{false};
  std::atomic<bool> blocks_{false};
  std::mutex mutex_;
  std::string last_error_;  // Empty if the real NCCL failed last.
  std::map<void*, std::shared_ptr<void>> allocations_;
  Handles handles_;  // They go first, since their threads use the rest.
};

/// `pointer`, unless it is null.
template <class T>
T* required(T* pointer) {
  if (pointer == nullptr) throw NcclError(nccl_code::invalid_argument, "a pointer is null");
  return pointer;
}

}  // namespace dp::detail::shim
