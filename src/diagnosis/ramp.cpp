#include "diagnosis/ramp.hpp"

#include "diagnosis/checked_operation.hpp"
#include "dp/detail/driver/handles.hpp"
#include "dp/detail/driver/inspector.hpp"
#include "dp/detail/execution/journal_writer.hpp"
#include "values/text.hpp"

namespace dp::detail::diagnosis {
namespace {

constexpr const char* ramp_call = "dp::stress";
constexpr Duration burst_time = std::chrono::milliseconds(50);
constexpr Duration longest_rest = std::chrono::milliseconds(70);

/// Returns false if it was interrupted.
bool run_stage(RampStage& stage, Duration time, const Ramp& ramp, const Options& options) {
  Driver& driver = *options.backend.driver();
  Replicator replicator(stage.devices, options);
  const CheckedOperation transfer(replicator, CollectiveKind::all_reduce, ramp.bytes);
  std::vector<OwnedStream> streams;
  std::vector<Queue> queues;
  for (const Device device : stage.devices) {
    queues.push_back({device, streams.emplace_back(make_stream(driver, device, ramp_call)).get()});
  }
  const auto burn = [&](Duration length) {
    for (const Queue& queue : queues) {
      check(driver, inspector_of(driver).burn(queue, length), ramp_call, queue.device);
    }
  };
  const auto drain = [&] {
    for (const Queue& queue : queues) drain_queue(driver, queue, options.transfer_timeout);
  };
  // A kernel's first launch loads it, which would put the GPUs out of step.
  burn(Duration::zero());
  drain();

  const Duration start = driver.now();
  for (bool last = false; !last;) {
    if (ramp.interrupted()) return false;
    // Reading every result back would stretch the rests, so only the last burst's is checked.
    last = stage.time + 2 * (burst_time + longest_rest) > time;
    if (last) transfer.overwrite_outputs();
    burn(burst_time);
    transfer.run();
    drain();
    // Rests differ, so that the bursts do not fall into step with a regulator or a power meter.
    const Duration since = driver.now();
    const Duration until = since + longest_rest - std::chrono::milliseconds(stage.bursts * 17 % 41);
    while (driver.now() < until) driver.pause(since, until);
    ++stage.bursts;
    stage.time = driver.now() - start;
  }
  stage.wrong_bytes = transfer.wrong_bytes();
  const Report report = replicator.report();
  stage.route = report.last_route;
  stage.fallbacks = report.fallbacks;
  return true;
}

}  // namespace

void run_ramp(const Ramp& ramp, Options options) {
  // The journal records only the stages, since a flush for each transfer would smooth the load.
  options.journal.clear();
  options.max_busy_gpus = 0;
  Driver& driver = *options.backend.driver();
  const std::string kind = driver.environment().simulated ? ramp_simulated : "";
  JournalWriter journal(ramp.journal);
  const auto stages = static_cast<int>(ramp.devices.size());
  for (int count = 1; count <= stages; ++count) {
    RampStage stage;
    stage.devices.assign(ramp.devices.begin(), ramp.devices.begin() + count);
    const std::string name =
        "stage " + std::to_string(count) + " of " + std::to_string(stages) + kind;
    const std::uint64_t id = journal.begin(ramp_operation, stage.devices, ramp.bytes, name);
    const auto record_error = [&](const std::string& error) {
      journal.end(journal.begin(ramp_error, stage.devices, 0, name + ": " + error), false);
    };
    ramp.begun(stage);
    bool finished = false;
    try {
      finished = run_stage(stage, ramp.time / stages, ramp, options);
    } catch (const Error& error) {
      if (inspector_of(driver).lost_power()) throw;
      journal.end(id, false);
      record_error(without_call(error.what()));
      throw;
    }
    journal.end(id, finished && stage.wrong_bytes == 0);
    if (stage.wrong_bytes != 0)
      record_error(counted(stage.wrong_bytes, "byte") + " arrived changed");
    if (!finished) {
      // A journal that ends in a failed stage would read as a fault of the machine.
      journal.end(journal.begin("interruption", stage.devices, 0, "by a signal" + kind), true);
      throw Error(std::string(ramp_call) + ": interrupted");
    }
    ramp.ended(stage);
  }
}

}  // namespace dp::detail::diagnosis
