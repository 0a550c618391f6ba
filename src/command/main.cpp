#include <CLI/CLI.hpp>
#include <cstdlib>
#include <iostream>

#include "command/command.hpp"
#include "dp/detail/driver/driver.hpp"
#include "dp/error.hpp"

namespace dp::command {
namespace {

using detail::name_of;
std::string_view name_of(Transport transport) { return to_string(transport); }
std::string_view name_of(Mode mode) { return mode_name(mode); }

struct Arguments {
  Common common;
  DoctorArguments doctor;
  ExplainArguments explain;
  StatusArguments status;
  TopoArguments topo;
  BenchArguments bench;
  StressArguments stress;
  RunArguments run;
  std::string probe;
};

/// The value that `text` names, in any case and with or without its underscore.
template <class Value, std::size_t Count>
Value named(const char* option, const std::string& text, const std::array<Value, Count>& values) {
  const auto bare = [](std::string name) {
    name.erase(std::remove_if(name.begin(), name.end(),
                              [](char c) { return c == '_' || c == '-' || c == ' '; }),
               name.end());
    return lower_case(name);
  };
  std::vector<std::string> names;
  for (const Value value : values) {
    if (bare(names.emplace_back(name_of(value))) == bare(text)) return value;
  }
  throw CLI::ValidationError(option, "\"" + text + "\" is none of " + joined(names));
}

template <class Value, std::size_t Count>
void add_name(CLI::App& app, const char* option, Value& chosen,
              const std::array<Value, Count>& values, const char* help) {
  const auto take = [option, &chosen, values](const std::string& text) {
    chosen = named(option, text, values);
  };
  app.add_option_function<std::string>(option, take, help)->type_name("NAME");
}

template <class Value, std::size_t Count>
void add_names(CLI::App& app, const char* option, std::vector<Value>& chosen,
               const std::array<Value, Count>& values, const char* help) {
  const auto take = [option, &chosen, &values](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) chosen.push_back(named(option, text, values));
  };
  app.add_option_function<std::vector<std::string>>(option, take, help)
      ->type_name("LIST")
      ->delimiter(',');
}

/// Runs validators in order. If one objects, says what is wanted instead of naming a C++ type.
CLI::Validator wanting(const std::string& wanted, const std::vector<CLI::Validator>& steps) {
  const auto check = [wanted, steps](std::string& text) {
    const std::string refusal = "\"" + text + "\" is not " + wanted;
    for (const CLI::Validator& step : steps) {
      try {
        if (!step(text).empty()) return refusal;
      } catch (const CLI::ValidationError&) {
        return refusal;
      }
    }
    return std::string();
  };
  return {check, ""};
}

template <class Value>
CLI::Option* add_size(CLI::App& app, const char* name, Value& value, const char* help) {
  return app.add_option(name, value, help)
      ->type_name("SIZE")
      ->transform(
          wanting("a whole size from 1 to 1T, such as 4096, 1536K or 8M",
                  {CLI::AsSizeValue(false), CLI::Range(std::uint64_t{1}, std::uint64_t{1} << 40)}));
}

template <class Value>
CLI::Option* add_count(CLI::App& app, const char* name, Value& value, int least, int most,
                       const char* help) {
  return app.add_option(name, value, help)
      ->type_name("N")
      ->check(
          wanting("a whole number from " + std::to_string(least) + " to " + std::to_string(most),
                  {CLI::Range(least, most)}));
}

CLI::Option* add_time(CLI::App& app, const char* name, double& seconds, const char* help) {
  const std::map<std::string, double> units{
      {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}};
  return app.add_option(name, seconds, help)
      ->type_name("TIME")
      ->transform(wanting("a time from 10ms to 24h, such as 30s or 5min",
                          {CLI::AsNumberWithUnit(units), CLI::Range(0.01, 86400.0)}));
}

/// An unset shell variable must not read as if the option were absent.
template <class Value>
CLI::Option* add_file(CLI::App& app, const char* name, Value& value, const std::string& help) {
  return app.add_option(name, value, help)->type_name("FILE")->check([](const std::string& text) {
    return std::string(text.empty() ? "the value is empty" : "");
  });
}

void add_simulation(CLI::App& command, Common& common) {
  CLI::Option* simulate =
      add_file(command, "--simulate", common.simulate,
               "Use a simulated machine: a file with the output of nvidia-smi topo -m or -p2p, - "
               "for standard input, or one of " +
                   joined(sim::preset_names()))
          ->type_name("MACHINE");
  std::vector<std::string> faults;
  for (const sim::FaultKind kind : sim::fault_kinds()) faults.emplace_back(to_string(kind));
  faults.emplace_back("peer-wrong-page");
  command
      .add_option("--fault", common.faults,
                  "Break it, as in peer-hang:0-1. NAME[:GPU[-GPU]][@OPERATION], where NAME is " +
                      joined(faults))
      ->type_name("SPEC")
      ->allow_extra_args(false)
      ->needs(simulate);
  command
      .add_option("--peer-access", common.peer_access,
                  "Its pairs with peer access: all, none, or a list such as 0-1,2-3")
      ->type_name("PAIRS")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->needs(simulate);
}

CLI::App& add_command(CLI::App& app, const char* name, const char* help, Common& common) {
  CLI::App& command = *app.add_subcommand(name, help);
  command
      .add_option("--devices", common.devices,
                  "GPUs by CUDA's numbers, such as 0,2,3. Default: all")
      ->check(wanting("a GPU's number; list them as in 0,1,2", {CLI::Range(0, 1023)}))
      ->type_name("LIST")
      ->delimiter(',')
      ->expected(1, max_ranks);
  command.add_flag("--json", common.json, "Print JSON");
  add_simulation(command, common);
  return command;
}

void add_commands(CLI::App& app, Arguments& a) {
  CLI::App& doctor = add_command(app, "doctor", "Name what is wrong with this machine", a.common);
  add_file(doctor, "--journal", a.doctor.journal, "The journal of a run that died");
  doctor.add_option("--psu-watts", a.doctor.psu_watts, "The power supply's rating")
      ->type_name("N")
      ->transform(wanting("a rating such as 1200",
                          {CLI::AsNumberWithUnit(std::map<std::string, int>{{"w", 1}}),
                           CLI::Range(10, 1'000'000)}));
  add_time(doctor, "--timeout", a.doctor.timeout, "How long one probe may take. Default: 30s");
  add_time(doctor, "--soak", a.doctor.soak, "Go on with checked operations for up to this long");
  doctor.footer("Exit status: 0 healthy, 1 works with fallbacks, 2 unusable, 64 wrong usage.");

  CLI::App& explain = *app.add_subcommand("explain", "Find the first cause of a failure in a log");
  CLI::Option* log =
      add_file(explain, "log", a.explain.file,
               "A program's output, or that of dmesg. Default: - for standard input");
  explain.add_flag("--json", a.common.json, "Print JSON");
  explain.add_flag("--list", a.explain.list, "Print the errors that dp knows, as Markdown")
      ->excludes(log, "--json");
  explain.footer(
      "Exit status: 0 nothing known or only notes, 1 warnings, 2 errors, 64 wrong usage.");

  CLI::App& status =
      *app.add_subcommand("status", "Show your running jobs, and who waits for whom");
  add_count(status, "pid", a.status.pids, 1, 1 << 22, "Only the jobs that have these processes");
  add_time(status, "--interval", a.status.interval, "Over which rates are taken. Default: 500ms");
  status.add_flag("--json", a.common.json, "Print JSON");

  CLI::App& topo = add_command(app, "topo", "Show the links, peer slots and a route", a.common);
  topo.add_flag("--dot", a.topo.dot, "Print a graph for Graphviz")->excludes("--json");
  add_name(topo, "--op", a.topo.operation, all_collectives,
           "The operation to route. Default: broadcast");
  add_name(topo, "--mode", a.topo.mode, std::array{Mode::blocking, Mode::stream},
           "blocking shows a Replicator's routes, and stream a Communicator's. Default: blocking");
  add_size(topo, "--size", a.topo.bytes, "Its size. Default: 8M");

  CLI::App& bench = add_command(app, "bench", "Time every operation on every transport", a.common);
  add_name(bench, "--mode", a.bench.mode, all_modes,
           "blocking waits for each call of a Replicator, stream queues a Communicator's back "
           "to back, and processes does that in a process for each rank. Default: blocking");
  CLI::Option* least =
      add_size(bench, "-b,--minbytes", a.bench.least, "The first size. Default: 1K");
  CLI::Option* most =
      add_size(bench, "-e,--maxbytes", a.bench.most,
               "The last size. Default: 64M, simulated 4M or with a Communicator 256K");
  CLI::Option* factor = add_count(bench, "-f,--stepfactor", a.bench.factor, 1, 1 << 20,
                                  "The factor between sizes. Default: 16");
  add_count(bench, "-g,--ngpus", a.bench.gpus, 1, max_ranks, "Use the first N GPUs")
      ->excludes("--devices");
  add_count(bench, "-n,--iters", a.bench.iterations, 1, 1'000'000'000,
            "Timed runs. Default: 20, simulated 1");
  add_count(bench, "-w,--warmup_iters", a.bench.warmups, 0, 1'000'000'000,
            "Runs before those. Default: 5, simulated 0");
  add_names(
      bench, "--op", a.bench.operations, all_collectives,
      "Some of broadcast, scatter, gather, all_gather, reduce, all_reduce and reduce_scatter");
  add_names(bench, "--transports", a.bench.transports, all_transports,
            "Some of nccl, p2p and staged. Default: DP_TRANSPORTS, or all");
  add_file(bench, "--plot", a.bench.plot, "Also draw time and bandwidth against size, as SVG");
  add_file(bench, "--model", a.bench.model,
           "A tensor list with the columns dtype and shape, in place of the sizes")
      ->excludes(least, most, factor);

  CLI::App& stress = add_command(
      app, "stress", "Load more and more GPUs, to see if the machine reboots", a.common);
  add_time(stress, "--duration", a.stress.seconds, "For all stages together. Default: 60s");
  add_file(stress, "--journal", a.stress.journal,
           "Where to record them. Default: dp-stress.journal");
  stress.add_flag("--fail-on-fallback", a.stress.fail_on_fallback,
                  "Fail if dp has to fall back, even with the right bytes");
  stress.add_flag("-y,--yes", a.stress.yes, "Do not ask on a terminal");

  CLI::App& run = *app.add_subcommand("run", "Protect a program: dp run -- PROGRAM [ARGUMENT...]");
  add_file(run, "--report", a.run.report, "Also write the summary there, as JSON");
  add_simulation(run, a.common);
  run.prefix_command();

  add_command(app, "probe", "The child process of the doctor and of a Replicator", a.common)
      .group("")
      ->add_option("request", a.probe)
      ->required();
}

/// The program starts at the first word that is none of dp run's, or else behind the `--` at `end`.
char** program_in(const CLI::App& run, char** end) {
  const std::vector<std::string> rest = run.remaining();
  if (!rest.empty() && starts_with(rest.front(), "-")) throw CLI::ExtrasError({rest.front()});
  if (!rest.empty()) return end - rest.size();
  if (end[0] == nullptr || end[1] == nullptr) throw CLI::RequiredError("A program to run");
  return end + 1;
}

int dispatch(const std::string& name, const Arguments& a) {
  if (name == "doctor") return run_doctor(a.common, a.doctor);
  if (name == "explain") return run_explain(a.common, a.explain);
  if (name == "status") return run_status(a.common, a.status);
  if (name == "probe") return run_probe_command(a.common, a.probe);
  if (name == "run") run_protected(a.common, a.run);
  // The others start NCCL in this process. Its log goes to stdout, and would spoil JSON and DOT.
  ::setenv("NCCL_DEBUG_FILE", "/dev/stderr", 0);
  // Ranks that share a GPU wait for each other, so their streams must not share a hardware queue.
  if (a.topo.mode == Mode::stream || a.bench.mode == Mode::stream)
    ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  if (name == "topo") return run_topo(a.common, a.topo);
  if (name == "bench") return run_bench(a.common, a.bench);
  return run_stress(a.common, a.stress);
}

int run_and_report(const std::string& name, const Arguments& a) {
  const auto fail = [&](int status, const std::string& problem) {
    const bool simulated = a.common.simulate.has_value();
    const bool of_machine = status == exit_unusable;
    std::cerr << "dp " << name << (simulated && of_machine ? " (simulated): " : ": ") << problem
              << '\n';
    if (a.common.json) print_json(name.c_str(), simulated, {{"error", problem}});
    return status;
  };
  try {
    return dispatch(name, a);
  } catch (const UsageError& error) {
    return fail(exit_usage, error.what());
  } catch (const InvalidArgument& error) {
    if (error.argument() != "path" && error.argument() != "options.journal") {
      return fail(exit_usage, error.argument() + " " + error.problem());
    }
    // The library's remedy names Options::journal, which the command's user does not have.
    const std::string& problem = error.problem();
    return fail(exit_usage, "--journal " + problem.substr(0, problem.find(". Give")));
  } catch (const std::exception& error) {
    return fail(exit_unusable, without_call(error.what()));
  }
}

}  // namespace
}  // namespace dp::command

int main(int argc, char** argv) {
  using namespace dp::command;  // NOLINT(google-build-using-namespace)
  Arguments arguments;
  CLI::App app("Finds out why GPUs do not work together. Start with: dp doctor", "dp");
  app.set_version_flag("--version", "dp " DP_VERSION_TEXT);
  app.require_subcommand(0, 1);
  add_commands(app, arguments);
  try {
    // The program's own arguments are never parsed.
    const bool runs = argc > 1 && std::string_view(argv[1]) == "run";
    char** const end = runs ? std::find(argv, argv + argc, std::string_view("--")) : argv + argc;
    app.parse(static_cast<int>(end - argv), argv);
    if (runs) arguments.run.program = program_in(*app.get_subcommand("run"), end);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : exit_usage;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return exit_usage;
  }
  const int status = run_and_report(app.get_subcommands().front()->get_name(), arguments);
  if (!std::cout.flush()) {
    std::cerr << "dp: the output could not be written\n";
    return exit_usage;
  }
  // CUDA's teardown would wait for work that hangs.
  if (dp::Backend().driver()->process().poisoned()) std::_Exit(status);
  return status;
}
