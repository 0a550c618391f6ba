#include <catch2/catch_test_macros.hpp>
#include <memory>
#include <set>

#include "dp/replicator.hpp"
#include "faults/random_operation.hpp"
#include "support/machine_checks.hpp"

namespace dp::test {
namespace {

/// Construction and five operations on three GPUs, of which one driver call fails.
class InterruptedRun {
 public:
  InterruptedRun(const std::vector<Transport>& transports, bool with_kernels,
                 std::uint64_t failing_call)
      : machine_("gtx1080ti-x3", 7), rig_(machine_) {
    machine_.fail_call(failing_call);
    Options options = rig_.options();
    options.transports = transports;
    options.bucket_bytes = with_kernels ? 2 << 20 : 1024;
    if (with_kernels) options.staging_bytes = 4 << 20;
    options.verify_every = 2;
    if (attempt([&] { replicator_ = std::make_unique<Replicator>(rig_.devices(), options); })) {
      note(leaks_on(machine_));
      replicator_ = std::make_unique<Replicator>(rig_.devices(), options);
    }
    operate(Op::broadcast, false, RandomOperation::Style::allocating);
    operate(Op::all_reduce, true, RandomOperation::Style::plain);
    operate(Op::reduce_scatter, true, RandomOperation::Style::prepared);
    operate(Op::scatter, false, RandomOperation::Style::started);
    operate(Op::reduce, false, RandomOperation::Style::plain);
    for (const Fallback& fallback : replicator_->report().fallbacks) causes.insert(fallback.cause);
    replicator_.reset();
    note(violations_on(machine_) + leaks_on(machine_));
    failed_call = machine_.failed_call();
  }

  std::string problems;
  std::string error;  ///< What dp threw, if it did.
  std::string failed_call;
  std::set<Fallback::Cause> causes;

 private:
  void note(const std::string& problem) { problems += problem.empty() ? "" : problem + "\n"; }

  /// Whether the call threw. A failure that passes is never unrecoverable, or the caller's fault.
  template <class Call>
  bool attempt(Call call) {
    const auto caught = [this](const Error& thrown) {
      if (!error.empty() || machine_.failed_call().empty()) note("an error without a cause");
      error += thrown.what();
      return true;
    };
    try {
      call();
    } catch (const NoDevice& thrown) {
      return caught(thrown);
    } catch (const OutOfMemory& thrown) {
      return caught(thrown);
    } catch (const TransferError& thrown) {
      return caught(thrown);
    }
    return false;
  }

  void operate(Op op, bool in_place, RandomOperation::Style style) {
    RandomOperation::Call call{op, {{DType::float16, {9, 31}}}, op != Op::scatter};
    if (call.list) call.tensors.push_back({DType::int32, {6, 130}});
    call.root = op == Op::reduce ? Spec::host : 1;
    call.in_place = in_place;
    call.style = style;
    RandomOperation operation(rig_, rng_, call);
    machine_.enqueue(
        1, nullptr, [] {}, std::chrono::milliseconds(1));
    if (attempt([&] { operation.run(*replicator_, {}); })) {
      machine_.synchronize(1, nullptr);
      if (!machine_.idle()) note("work is in flight after an error");
      note(operation.damage(false));
      operation.run(*replicator_, {});
    }
    note(operation.wrong_results());
  }

  sim::Machine machine_;
  Rig rig_;
  Random rng_{3};
  std::unique_ptr<Replicator> replicator_;
};

}  // namespace

TEST_CASE("any one driver call may fail", "[campaign]") {
  using Order = std::vector<Transport>;
  std::set<std::string> failed_calls;
  std::set<Fallback::Cause> causes;
  const Order own{Transport::p2p, Transport::staged};
  for (const auto& [order, with_kernels] :
       {std::pair{Order{Transport::nccl, Transport::p2p, Transport::staged}, false},
        std::pair{own, false}, std::pair{own, true}}) {
    int failures = 0;
    for (std::uint64_t call = 1; failures < 5; call += is_quick() ? 11 : 1) {
      INFO("Call " << call << " with " << to_string(order.front()) << " first, kernels "
                   << with_kernels);
      const InterruptedRun run(order, with_kernels, call);
      INFO(run.failed_call << " failed. " << run.error);
      CHECK(run.problems == "");
      failures += run.problems.empty() ? 0 : 1;
      if (run.failed_call.empty()) break;
      // The host can take over from a link or from NCCL, so their failures reach no caller.
      if (mentions(run.failed_call, "nccl") || mentions(run.failed_call, "PeerAsync") ||
          mentions(run.failed_call, "PeerAccess") || run.failed_call == "cudaHostAlloc") {
        CHECK(run.error == "");
      }
      failed_calls.insert(run.failed_call);
      causes.insert(run.causes.begin(), run.causes.end());
    }
  }
  if (is_quick()) return;
  for (const char* call :
       {"cudaSetDevice", "cudaMalloc", "cudaHostAlloc", "cudaFree", "cudaDeviceEnablePeerAccess",
        "cudaMemcpyAsync", "cudaMemcpyPeerAsync", "cudaEventRecord", "cudaEventQuery",
        "cudaStreamWaitEvent", "ncclCommInitRankConfig", "ncclGroupEnd", "ncclCommAbort"}) {
    INFO(call);
    CHECK(failed_calls.count(call) == 1);
  }
  CHECK(causes.count(Fallback::Cause::retry) == 1);
}

}  // namespace dp::test
