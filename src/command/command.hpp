#pragma once

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "diagnosis/checked_operation.hpp"
#include "dp/diagnose.hpp"
#include "dp/options.hpp"
#include "dp/report.hpp"
#include "dp/sim.hpp"
#include "values/paste.hpp"
#include "values/text.hpp"

namespace dp::command {

using namespace detail;
using namespace detail::diagnosis;
using Json = nlohmann::ordered_json;

inline constexpr int exit_unusable = 2;
inline constexpr int exit_usage = 64;
inline constexpr int exit_interrupted = 130;

/// Wrong usage or unreadable input.
struct UsageError : std::runtime_error {
  using runtime_error::runtime_error;
};

/// What every subcommand takes.
struct Common {
  std::vector<int> devices;
  bool json = false;
  std::optional<std::string> simulate;
  std::vector<std::string> faults;
  std::vector<std::string> peer_access;  ///< "all", "none", or pairs such as "0-1".
};

/// The machine that a subcommand works on.
class Target {
 public:
  explicit Target(const Common& common);

  bool simulated() const { return machine_.has_value(); }
  Backend backend() const { return machine_ ? machine_->backend() : Backend(); }
  /// Those that were named, or else all.
  DeviceList devices() const;
  /// The DP_* defaults, once a child process has tried the links and NCCL among these GPUs.
  Options options(const DeviceList& devices);
  /// Makes a simulated machine keep time without moving bytes.
  void keep_time_only();
  /// Says that other processes will work on copies of a simulated machine, unseen by this one.
  void use_in_several_processes() { several_processes_ = true; }

  /// A line that says what the figures below it rest on.
  std::string heading(const Report& report) const;
  /// Sentences on what a simulated machine assumed, and on the faults that have had no effect.
  std::vector<std::string> notes() const;
  std::string notes_text() const;
  /// Prints `body` as the command's answer, with the notes.
  void print_json(const char* command, Json body) const;
  /// Whether the pair's peer access is a guess, since the pasted text does not give it.
  bool assumes(Device a, Device b) const;

 private:
  void build(const sim::Description& description);

  const Common& common_;
  std::optional<sim::Machine> machine_;
  bool several_processes_ = false;
  PastedMachine paste_;  // Empty unless the machine is read from text.
};

/// The reason that the command gives for a link that it has only assumed to be incapable.
inline constexpr const char* assumed_incapable = "assumed to have no peer access";

/// The probe runs in a copy of this very file, so that both are of the same release.
inline constexpr const char* this_program = "/proc/self/exe";

Json devices_json(const std::vector<Device>& devices);
Json gpus_json(const Topology& topology);
/// One entry per ordered pair.
Json links_json(const Target& target, const std::vector<LinkReport>& links);
Json versions_json(const Versions& versions);
Json fallbacks_json(const std::vector<Fallback>& fallbacks);
Json findings_json(const std::vector<Finding>& findings);
/// An object with a member for each transport.
template <class Number>
Json transports_json(const std::array<Number, all_transports.size()>& values) {
  Json object;
  for (std::size_t i = 0; i < values.size(); ++i)
    object[std::string(to_string(all_transports[i]))] = values[i];
  return object;
}
/// Prints `body` under the members that every answer has.
void print_json(const char* command, bool simulated, const Json& body,
                std::ostream& out = std::cout);

/// Right-aligned in `width` columns.
inline std::string padded(const std::string& text, std::size_t width) {
  return std::string(width > text.size() ? width - text.size() : 1, ' ') + text;
}

/// Replaces the last line of standard error, if that is a terminal.
inline void show_progress(const std::string& text) {
  if (::isatty(STDERR_FILENO) != 0) std::cerr << "\r\x1b[K" + text << std::flush;
}

/// The file that an option names for output. It is tried before any long work, and is left as it
/// was until there is something to write.
class OutputFile {
 public:
  OutputFile(const char* option, std::string path) : option_(option), path_(std::move(path)) {
    put("", std::ios::app);
  }
  void write(const std::string& text) const { put(text, std::ios::trunc); }

 private:
  void put(const std::string& text, std::ios::openmode mode) const {
    if (!(std::ofstream(path_, mode) << text << std::flush))
      throw UsageError(option_ + (" " + path_) + " cannot be written: " + std::strerror(errno));
  }

  const char* option_;
  std::string path_;
};

struct DoctorArguments {
  std::string journal;
  int psu_watts = 0;
  double timeout = 30;
  double soak = 0;
};
int run_doctor(const Common& common, const DoctorArguments& arguments);
/// Runs the probe, as the child process of the doctor or of a Replicator.
int run_probe_command(const Common& common, const std::string& request);

struct ExplainArguments {
  std::string file = "-";
  bool list = false;
};
int run_explain(const Common& common, const ExplainArguments& arguments);

struct StatusArguments {
  std::vector<int> pids;
  double interval = 0.5;
};
int run_status(const Common& common, const StatusArguments& arguments);

/// Whether a Replicator is used, or a Communicator in one process or in one for each rank.
enum class Mode : std::uint8_t { blocking, stream, processes };
inline constexpr std::array all_modes{Mode::blocking, Mode::stream, Mode::processes};
constexpr std::string_view mode_name(Mode mode) {
  return std::array{"blocking", "stream", "processes"}.at(static_cast<std::size_t>(mode));
}

struct TopoArguments {
  bool dot = false;
  Mode mode = Mode::blocking;
  CollectiveKind operation = CollectiveKind::broadcast;
  std::uint64_t bytes = std::uint64_t{8} << 20;
};
int run_topo(const Common& common, const TopoArguments& arguments);

struct BenchArguments {
  Mode mode = Mode::blocking;
  std::optional<std::uint64_t> least;
  std::optional<std::uint64_t> most;
  std::uint64_t factor = 16;
  std::optional<int> gpus;
  std::optional<int> iterations;
  std::optional<int> warmups;
  std::vector<CollectiveKind> operations;
  std::vector<Transport> transports;
  std::optional<std::string> model;
  std::optional<std::string> plot;
};
int run_bench(Common common, const BenchArguments& arguments);

struct StressArguments {
  double seconds = 60;
  std::string journal = "dp-stress.journal";
  bool yes = false;
  bool fail_on_fallback = false;
};
int run_stress(const Common& common, const StressArguments& arguments);

struct RunArguments {
  std::optional<std::string> report;
  char** program = nullptr;  ///< With its arguments, up to a null.
};
/// dp run. Once the program has started, this process ends as that does.
[[noreturn]] void run_protected(const Common& common, const RunArguments& arguments);

}  // namespace dp::command
