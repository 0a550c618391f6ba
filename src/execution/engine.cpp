#include "dp/detail/execution/engine.hpp"

#include <gsl/util>
#include <utility>

#include "dp/detail/driver/devices.hpp"
#include "dp/detail/execution/stopwatch.hpp"
#include "dp/detail/planning/plan_text.hpp"
#include "dp/detail/values/host_memory.hpp"
#include "execution/measure_routes.hpp"

namespace dp::detail {
namespace {

/// The most table memory, per rank, that stays allocated between unprepared calls.
constexpr std::uint64_t kept_table_bytes = std::uint64_t{16} << 20;

/// A Flattener moves nothing between ranks, so dp status leaves it out.
std::string_view shown_kind(std::string_view call) {
  return call == "dp::Flattener" ? "" : call.substr(std::string_view("dp::").size());
}

std::string committed_text(const Progress& progress) {
  if (progress.payload == 0) return "";
  return " Up to " + std::to_string(progress.payload) +
         " bytes of the result have already replaced the inputs.";
}

}  // namespace

std::shared_ptr<Engine> Engine::start(DeviceList ranks, Options options, ChildProbe child_probe,
                                      const char* call) {
  if (ranks.empty()) throw InvalidArgument(call, "devices", "is empty");
  if (ranks.size() > max_ranks) {
    throw InvalidArgument(
        call, "devices",
        "has " + std::to_string(ranks.size()) + " ranks; the most is " + std::to_string(max_ranks));
  }
  check_options(call, options);
  options.backend.driver()->process().throw_if_inherited(call);
  options.backend.driver()->process().throw_if_poisoned();
  const UnprovedLinks unproved = consult_child(child_probe, options, ranks, Probing::first);
  open_devices(*options.backend.driver(), call, ranks);
  const auto destroy = [](Engine* engine) {
    if (engine->driver().process().inherited()) return;
    const Backend backend = engine->options().backend;  // It owns the mutexes.
    const auto gpus = engine->queue_.lock_gpus();
    delete engine;
  };
  std::shared_ptr<Engine> engine(
      new Engine(std::move(ranks), std::move(options), child_probe, call), destroy);
  engine->queue_.in_order({},
                          [&] { engine->probe(call, "construction", Probing::first, unproved); });
  return engine;
}

Engine::Engine(DeviceList ranks, Options options, ChildProbe child_probe, const char* call)
    : options_(std::move(options)),
      measures_(shown_kind(call) == "Replicator"),
      child_probe_(child_probe),
      ranks_(std::move(ranks)),
      monitor_(ranks_, options_, shown_kind(call)),
      executor_(std::make_unique<Executor>(ranks_, options_, monitor_)),
      transports_(std::make_unique<Transports>(*executor_, call)),
      chooser_(std::make_unique<RouteChooser>(*executor_, *transports_)),
      queue_(driver().process(), ranks_, options_.caller_timeout, monitor_.status()) {}

Engine::~Engine() = default;

void Engine::reprobe(Probing probing) {
  queue_.in_order({}, [&] {
    probe("dp::Replicator::reprobe", "reprobe", probing,
          consult_child(child_probe_, options_, ranks(), probing));
  });
}

void Engine::probe_up_to(std::uint64_t bytes, const char* call) {
  queue_.in_order({}, [&] { transports_->probe_up_to(bytes, call, "probe"); });
}

void Engine::probe(const char* call, const char* operation, Probing probing,
                   const UnprovedLinks& unproved) {
  const Monitor::Scope scope(driver(), Phase::setup, operation);
  monitor_.journal(operation, 0, "proofs", [&] {
    executor_->restore_limits();
    executor_->kernels().open();
    transports_->open(call, operation, probing, unproved);
    if (measures_) measure(call, operation);
    return true;
  });
}

void Engine::measure(const char* call, const char* operation) {
  chooser_->set_times({});
  if (const std::string reason = why_unmeasured(options_, ranks().size()); !reason.empty()) {
    monitor_.update(
        [&](Report& report) { report.measurement_summary = "nothing, since " + reason; });
    return;
  }
  const std::optional<Failure> failure =
      measure_routes(*executor_, *transports_, *chooser_, call, operation);
  const Collective samples{CollectiveKind::barrier, call, operation};
  KernelSession& kernels = executor_->kernels();
  if (kernels.device_bytes() != 0) retire_bad_links(samples);
  if (failure && failure->kind != Failure::Kind::local) {
    transports_->retire(*failure, samples);
  } else if (failure) {
    monitor_.fell_back({Fallback::Cause::retry, operation, failure->devices, failure->code,
                        failure->what + "; no more routes are timed"});
  }
  // The kernels get memory again when a call needs them.
  if (kernels.in_use()) kernels.open();
  executor_->restore_limits();
  executor_->free_scratch();
}

void Engine::prepare(Prepared& prepared) {
  queue_.in_order({}, [&] {
    if (options_.verify_every != 1) executable_for(prepared, Checking::off);
    if (options_.verify_every != 0) executable_for(prepared, Checking::on);
  });
}

std::string Engine::describe(Prepared& prepared) {
  std::string text;
  queue_.in_order({}, [&] { text = plan_text(executable_for(prepared, next_checking()).plan()); });
  return text;
}

void Engine::run(Prepared& prepared, StreamDependency after) {
  queue_.in_order(std::move(after), [&] { complete(prepared); });
}

void Engine::run(Collective collective, StreamDependency after) {
  queue_.in_order(std::move(after), [&] {
    once_.collective = std::move(collective);
    const auto forget = gsl::finally([this] {
      once_.collective = {};
      for (Prepared::Cached& cached : once_.cached) {
        cached.generation = 0;
        cached.executable.unload(kept_table_bytes);
      }
    });
    complete(once_);
  });
}

std::future<void> Engine::post(Prepared& prepared, StreamDependency after) {
  return queue_.post(std::move(after), [this, &prepared] { complete(prepared); });
}

void Engine::compile(Executable& executable, const Collective& collective, Checking checking,
                     const Progress& progress) {
  for (;;) {
    try {
      const Route route = chooser_->choose(collective, checking);
      if (chooser_->compile(executable, collective, route, checking, progress)) return;
    } catch (const OutOfMemory&) {
      // dp can do without the kernels, whose memory may be just what is missing.
      if (executor_->kernels().device_bytes() == 0) throw;
      executor_->kernels().close();
    }
  }
}

Executable& Engine::executable_for(Prepared& prepared, Checking checking,
                                   const Progress& progress) {
  const Collective& collective = prepared.collective;
  transports_->follow_verdicts(collective.name);
  auto& [executable, generation] = prepared.cached.at(checking == Checking::off ? 0 : 1);
  const bool reusable = progress.offsets.empty() && checking != Checking::confirming;
  // Scratch memory that it had may have been freed since, in a shortage.
  if (!reusable || generation != transports_->generation() ||
      (executable.plan().by_kernels && !executor_->kernels().is_ready()) ||
      executable.reserve(executor_->workspace(), collective.call).has_value()) {
    generation = 0;
    do {
      compile(executable, collective, checking, progress);
    } while (transports_->probe_for(executable.plan(), collective));
    if (reusable) generation = transports_->generation();
  }
  return executable;
}

void Engine::complete(Prepared& prepared) {
  const Collective& collective = prepared.collective;
  translate_bad_alloc(collective.call, [&] { transports_->retry_if_due(collective.call); });
  const Monitor::Scope scope(driver(), Phase::operation, collective.name);
  Progress progress;
  try {
    translate_bad_alloc(collective.call, [&] { attempt_until_done(prepared, progress); });
  } catch (const Unrecoverable& error) {
    throw Unrecoverable(
        error.what() + std::string(" The call's targets are unsafe.") + committed_text(progress),
        error.devices(), error.code(), collective.written, progress.payload);
  } catch (const Error& error) {
    if (progress.payload == 0) throw;
    // Never OutOfMemory: whoever frees some and calls again would reduce those bytes twice.
    throw TransferError(
        error.what() + committed_text(progress) + " Compute them again before any new call.",
        error.devices(), error.code(), progress.payload);
  }
}

void Engine::attempt_until_done(Prepared& prepared, Progress& progress) {
  const Collective& collective = prepared.collective;
  Checking checking = next_checking();
  sampler_.advance();
  std::optional<Monitor::Scope> falling_back;
  double nccl_deviation = 0;
  for (bool retried = false;;) {
    Outcome outcome = attempt(prepared, checking, nccl_deviation, progress);
    std::optional<Failure>& failure = outcome.failure;
    if (!failure) return;
    if (!falling_back) falling_back.emplace(driver(), Phase::fallback, "fallback");
    failure->what += sampler_.suspects(*failure);
    if (checking == Checking::on && outcome.deviation > 1 &&
        failure->kind == Failure::Kind::local) {
      checking = Checking::confirming;
      nccl_deviation = outcome.deviation;
    } else if (failure->kind != Failure::Kind::local) {
      transports_->retire(*failure, collective);
    } else if (!std::exchange(retried, true)) {
      monitor_.fell_back({Fallback::Cause::retry, collective.name, failure->devices, failure->code,
                          failure->what + "; trying once more"});
    } else {
      throw TransferError(std::string(collective.call) + ": " + failure->what +
                              ", twice. No other route avoids that; check the GPU and its driver.",
                          failure->devices, failure->code);
    }
  }
}

/// Executes what is left of the collective. The outcome has a failure only if it can be tried
/// again.
Outcome Engine::attempt(Prepared& prepared, Checking checking, double nccl_deviation,
                        Progress& progress) {
  const Collective& collective = prepared.collective;
  Executable& executable = executable_for(prepared, checking, progress);
  const Plan& plan = executable.plan();
  Outcome outcome;
  monitor_.journal(collective.name, plan.traffic.total(), plan.route, [&] {
    // Whatever is thrown from here on must say what was committed.
    const auto note_commits = gsl::finally([&] {
      if (outcome.committed != nullptr) progress.payload = outcome.committed->progress.payload;
    });
    executor_->execute(executable, collective.call, outcome);
    return !outcome.failure;
  });
  if (plan.by_kernels && (!outcome.failure || outcome.failure->recoverable()))
    retire_bad_links(collective);
  if (!outcome.failure) {
    // If dp's own sums fail the check too, the data is the cause, as in an overflow.
    if (checking == Checking::confirming && outcome.deviation <= 1)
      judge_nccl(collective, nccl_deviation);
    monitor_.finished(collective.name, plan, checking != Checking::off);
    sampler_.passed(plan, executor_->workspace());
    return outcome;
  }
  if (outcome.committed != nullptr) {
    progress = outcome.committed->progress;
    monitor_.carried(outcome.committed->traffic);
  }
  const Failure& failure = *outcome.failure;
  if (!failure.recoverable()) give_up(options_, collective.call, failure);
  if (!outcome.torn) return outcome;
  if (failure.kind != Failure::Kind::local) transports_->retire(failure, collective);
  throw TransferError(std::string(collective.call) + ": " + failure.what +
                          ", while results were replacing the inputs.",
                      failure.devices, failure.code);
}

void Engine::retire_bad_links(const Collective& collective) {
  std::optional<Failure> last;
  for (const Failure& failure : executor_->kernels().bad_links()) {
    if (failure.kind == Failure::Kind::local) {
      executor_->kernels().stop();
      monitor_.fell_back({Fallback::Cause::retry,
                          collective.name,
                          {failure.devices[0]},
                          0,
                          failure.what + "; they went through the host"});
    } else if (const std::optional<Failure> earlier = std::exchange(last, failure)) {
      transports_->take_out(*earlier, collective.name);
    }
  }
  // This probes the other links, so it comes once no probe can hang on a bad one.
  if (last) transports_->retire(*last, collective);
}

/// NCCL's sums failed their check, and dp's own have passed it and replaced them.
void Engine::judge_nccl(const Collective& collective, double deviation) {
  if (deviation > beyond_rounding) {
    Failure failure{Failure::Kind::nccl_mismatch,
                    {},
                    0,
                    "NCCL's result was not the sum of its inputs, and dp's own is"};
    failure.what += sampler_.suspects(failure);
    transports_->retire(failure, collective);
  } else {
    monitor_.fell_back({Fallback::Cause::retry, collective.name, {}, 0, doubtful_sum_text});
  }
}

}  // namespace dp::detail
