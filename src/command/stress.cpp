#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <iostream>
#include <set>

#include "command/command.hpp"
#include "diagnosis/ramp.hpp"
#include "probe/probe.hpp"

namespace dp::command {
namespace {

volatile std::sig_atomic_t stress_interrupted = 0;

/// Stays installed, since timeout(1) and some shells send their signal twice.
void interrupt_stress(int /*signal*/) { stress_interrupted = 1; }

std::string shell_word(const std::string& text) {
  constexpr const char* plain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-,";
  if (text.find_first_not_of(plain) == std::string::npos) return text;
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return word + "'";
}

/// False if the user declines.
bool warn_of_stress(const Target& target, const Ramp& ramp, const std::string& afterwards,
                    bool ask) {
  std::cerr << wrapped("Warning: ",
                       std::string(target.simulated() ? "on a real machine, " : "") +
                           "this loads " + (ramp.devices.size() > 1 ? "up to " : "") +
                           counted(ramp.devices.size(), "GPU") + " in sudden bursts for " +
                           seconds_text(ramp.time) +
                           ". A weak power supply or board will reboot without notice, so save "
                           "your work and tell other users. If it goes down, run afterwards:")
            << "  " << afterwards << '\n';
  if (!ask || target.simulated() || ::isatty(STDIN_FILENO) == 0) return true;
  std::cerr << "Start? [y/N] ";
  std::string answer;
  std::getline(std::cin, answer);
  return lower_case(answer) == "y" || lower_case(answer) == "yes";
}

/// The last line for a ramp that gave the right bytes throughout.
std::string stress_verdict(const std::vector<Fallback>& fallbacks, bool passed) {
  if (fallbacks.empty()) return "The machine stayed up, and each stage ended with the right bytes.";
  std::set<std::string_view> causes;
  for (const Fallback& fallback : fallbacks) causes.insert(to_string(fallback.cause));
  return std::string(passed ? "Passed with fallbacks" : "FAILED") +
         ": the bytes were right, but dp had to fall back (" + joined(causes) + ").";
}

}  // namespace

int run_stress(const Common& common, const StressArguments& arguments) {
  Target target(common);
  Ramp ramp;
  ramp.devices = target.devices();
  ramp.time =
      std::chrono::duration_cast<Duration>(std::chrono::duration<double>(arguments.seconds));
  ramp.bytes = target.simulated() ? 16U << 10 : 32U << 20;
  ramp.journal = std::filesystem::absolute(arguments.journal);
  std::string afterwards = "dp doctor --journal " + shell_word(ramp.journal);
  if (common.simulate) afterwards += " --simulate " + shell_word(*common.simulate);
  if (!common.peer_access.empty()) {
    afterwards += " --peer-access " + shell_word(joined(common.peer_access, ","));
  }
  if (!warn_of_stress(target, ramp, afterwards, !arguments.yes)) throw UsageError("not started");
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, interrupt_stress);
  ramp.interrupted = [] { return stress_interrupted != 0; };

  Json body{{"journal", ramp.journal}};
  Json stages = Json::array();
  bool right = true;
  bool stopped = false;
  std::vector<Fallback> fallbacks;
  ramp.begun = [&](const RampStage& stage) {
    stages.push_back({{"devices", devices_json(stage.devices)}, {"passed", false}});
    if (common.json) return;
    std::cout << (target.simulated() ? "simulated stage " : "stage ") << stage.devices.size()
              << " of " << ramp.devices.size() << ", " << gpus_text(stage.devices) << ": "
              << std::flush;
  };
  ramp.ended = [&](const RampStage& stage) {
    right = right && stage.wrong_bytes == 0;
    for (const Fallback& fallback : stage.fallbacks) add_distinct(fallbacks, fallback);
    const bool refused = arguments.fail_on_fallback && !stage.fallbacks.empty();
    Json& entry = stages.back();
    entry["passed"] = stage.wrong_bytes == 0 && !refused;
    entry["bursts"] = stage.bursts;
    entry["seconds"] = std::chrono::duration<double>(stage.time).count();
    entry["wrong_bytes"] = stage.wrong_bytes;
    entry["route"] = stage.route;
    entry["fallbacks"] = fallbacks_json(stage.fallbacks);
    if (common.json) return;
    std::cout << counted(stage.bursts, "burst") << " in " << seconds_text(stage.time)
              << (stage.wrong_bytes != 0    ? ", WRONG BYTES"
                  : refused                 ? ", FELL BACK"
                  : stage.fallbacks.empty() ? ", passed"
                                            : ", passed with fallbacks")
              << std::endl;
  };
  Options options = target.options(ramp.devices);
  options.measure_budget = Duration::zero();  // It would load all GPUs ahead of the ramp.
  // With this little, the simulator's short bursts take the routes that real ones do.
  if (target.simulated())
    options.staging_bytes = std::min<std::uint64_t>(options.staging_bytes, 512 << 10);
  std::set<std::string> warnings;
  if (options.log) options.log = [&warnings](std::string_view text) { warnings.emplace(text); };
  try {
    run_ramp(ramp, options);
  } catch (const Error& error) {
    if (stages.empty()) throw;
    right = false;
    stopped = stress_interrupted != 0;
    const std::string cause = stopped ? "interrupted" : without_call(error.what());
    body["error"] = cause;
    if (!common.json) std::cout << (stopped ? "stopped\n" : "FAILED\n" + wrapped("", cause));
  }
  const bool passed = right && (fallbacks.empty() || !arguments.fail_on_fallback);
  body["passed"] = passed;
  body["verdict"] = stopped             ? "interrupted"
                    : !passed           ? "failed"
                    : fallbacks.empty() ? "passed"
                                        : "passed_with_fallbacks";
  body["fallbacks"] = fallbacks_json(fallbacks);
  body["stages"] = stages;
  body["warnings"] = warnings;
  if (common.json) {
    target.print_json("stress", body);
  } else {
    for (const std::string& warning : warnings) std::cout << wrapped("fallback: ", warning);
    std::cout << target.notes_text();
    if (right) std::cout << wrapped("", stress_verdict(fallbacks, passed));
    if (!right && !stopped) std::cout << "Next: " << afterwards << '\n';
  }
  if (stopped) return exit_interrupted;
  return passed ? 0 : exit_unusable;
}

}  // namespace dp::command
