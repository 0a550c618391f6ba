#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "dp/detail/api/communicator_access.hpp"
#include "dp/detail/driver/allocate.hpp"
#include "dp/detail/modules/or_abort.hpp"
#include "dp/detail/planning/local_plan.hpp"
#include "dp/detail/planning/network_plan.hpp"
#include "dp/tensor.hpp"

namespace dp::detail {

/// A Replica's Communicator, and the stream that its transfers run on beside the caller's work.
/// Where a member meets the Communicator's error, it releases that stream before it throws.
class ReplicaStream {
 public:
  ReplicaStream(const char* call, Communicator communicator)
      : communicator_(std::move(communicator)),
        backend_(engine().engine().options().backend),
        device_(communicator_.device()),
        stream_(make_stream(driver(), device_, call, /*urgent=*/true)),
        event_(make_event(driver(), device_, call)) {}

  const Communicator& communicator() const { return communicator_; }
  /// For the survivors' Communicator, whose rank has the same GPU.
  void replace(Communicator communicator) { communicator_ = std::move(communicator); }
  int rank() const { return communicator_.rank(); }
  int ranks() const { return communicator_.size(); }
  /// Whether all ranks are in this process.
  bool has_threads() const { return engine().processes() == nullptr; }
  Device device() const { return device_; }
  const Backend& backend() const { return backend_; }
  Driver& driver() const { return *backend_.driver(); }
  Stream get() const { return stream_.get(); }

  /// A thread that allocates or frees may wait for another rank's kernel, which waits for that
  /// thread's own call. So barrier() must come between that and any rank's next transfer.
  Tensor allocate(Device device, std::uint64_t bytes) const {
    const std::shared_ptr<void> storage = allocate_shared(backend_, device, bytes);
    return {{storage.get(), device, DType::uint8, {bytes}}, storage};
  }

  /// With `in_float32`, NCCL is kept from adding, since it would round after each addition.
  LaunchPlan plan(CollectiveKind kind, std::vector<Row> rows, bool in_float32 = false,
                  bool overlapped = false) const {
    LaunchLimits limits = engine().limits();
    limits.overlapped = limits.overlapped || overlapped;
    limits.nccl_reduces = limits.nccl_reduces && !in_float32;
    return plan_collective(limits, engine().network(), kind,
                           is_reduction(kind) ? Reduction::mean : Reduction::sum, 0,
                           std::move(rows));
  }

  /// Puts this stream's later work behind the caller's so far.
  void follow(const char* call, Stream caller) const { order(call, caller, get()); }
  /// Puts the caller's later work behind this stream's so far.
  void lead(const char* call, Stream caller) const { order(call, get(), caller); }
  void wait() const { communicator_.synchronize(get()); }

  void enqueue(const char* call, const LaunchPlan& plan) const {
    releasing([&] { engine().enqueue(rank(), plan, get(), call); });
  }
  void enqueue(const PreparedCall& prepared) const {
    releasing([&] { prepared.enqueue(get()); });
  }
  /// Takes a plan of local steps.
  void launch(const char* call, const LaunchPlan& plan, Stream stream) const {
    for (const LaunchPlan::Part& part : plan.parts)
      require(call, driver().launch({device_, stream}, part.launch));
  }
  void launch(const char* call, protocol::LocalStep step, const std::vector<Row>& rows,
              Operand operand = {}) const {
    LaunchPlan plan;
    add_local(plan, step, rows, operand);
    launch(call, plan, get());
  }
  void zero(const char* call, const TensorView& bytes) const {
    launch(call, protocol::LocalStep::zero, {{nullptr, bytes.data(), DType::uint8, bytes.bytes()}});
  }
  /// With pageable memory it blocks behind a held stream, so wait() for any transfer first.
  void copy(const char* call, Device to_device, void* to, Device from_device, const void* from,
            std::uint64_t bytes) const {
    if (bytes != 0)
      require(call, driver().copy({device_, get()}, to_device, to, from_device, from, bytes));
  }

  /// Every rank's values, one rank's after the other's. All give the same number, at least one.
  template <class Values>
  Values all_gather(const char* call, const Values& own) const {
    Values all(own.size() * ranks(), {});
    releasing([&] {
      CommunicatorAccess::group(communicator_)
          .all_gather(call, rank(), own.data(), all.data(), own.size() * sizeof own[0]);
    });
    return all;
  }
  void barrier(const char* call) const { all_gather(call, std::string(1, 0)); }

 private:
  StreamEngine& engine() const { return CommunicatorAccess::group(communicator_).engine(); }

  void order(const char* call, Stream first, Stream second) const {
    require(call, driver().record({device_, first}, event_.get()));
    require(call, driver().wait({device_, second}, event_.get()));
  }

  void require(const char* call, Status status) const {
    if (status.is_cuda(cuda_code::invalid_handle))
      throw InvalidArgument(call, "stream", "is no stream of " + to_string(device_));
    check(driver(), status, call, device_);
  }

  template <class Body>
  void releasing(Body body) const {
    try {
      body();
    } catch (const Error&) {
      try {
        communicator_.check();
      } catch (const Error&) {
        wait();
      }
      throw;
    }
  }

  Communicator communicator_;
  Backend backend_;  // It keeps the driver alive for the handles below.
  Device device_;
  OwnedStream stream_;
  OwnedEvent event_;
};

}  // namespace dp::detail
