#include <sys/wait.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>
#include <map>

#include "command/command.hpp"
#include "command/hidden_links.hpp"
#include "command/program.hpp"
#include "dp/detail/execution/allowed_transports.hpp"
#include "values/job_variables.hpp"

namespace dp::command {
namespace {

using Records = std::vector<CommunicatorRecord>;

/// Beside this program, as in a build, or where an install puts it. Empty if it is in neither.
std::string library_path(const char* file) {
  const auto folder = std::filesystem::read_symlink(this_program).parent_path();
  for (const auto& path : {folder / file, folder / DP_LIBRARY_FOLDER / file}) {
    if (std::filesystem::exists(path)) return path.lexically_normal();
  }
  return "";
}

/// Returns false if the library is missing.
bool preload(const char* file, const JobFolder& job) {
  std::string path = library_path(file);
  if (path.empty()) return false;
  // LD_PRELOAD has no way to quote its separators.
  if (path.find_first_of(" :") != std::string::npos) {
    std::error_code made_already;
    std::filesystem::create_symlink(path, job.path() / file, made_already);
    path = job.path() / file;
  }
  // A sanitizer's runtime must stay first, but the shim must come before a preloaded NCCL.
  const char* own = std::getenv("LD_PRELOAD");
  std::string list = own != nullptr ? own : "";
  const std::size_t first_end = std::min(list.find_first_of(" :"), list.size());
  const bool behind_first = list.substr(0, first_end).find("san.so") != std::string::npos;
  list.insert(behind_first ? first_end : 0,
              behind_first ? " " + path : path + (list.empty() ? "" : " "));
  ::setenv("LD_PRELOAD", list.c_str(), 1);
  return true;
}

void pass_to_program(const HiddenLinks& hidden, const JobFolder& job) {
  ::setenv(job_folder_variable, job.path().c_str(), 1);
  ::setenv(hidden_links_variable, hidden.bus_ids().c_str(), 1);
  ::setenv("DP_NCCL_MODE", "stream", 0);
  // NCCL waits for a late rank without limit, and the program may count on that.
  ::setenv("DP_CALLER_TIMEOUT", "24h", 0);
  if (!hidden.any_bad()) return;
  // NCCL cannot be told about one link. From a user, that variable means that no link is trusted.
  if (std::getenv("NCCL_P2P_DISABLE") == nullptr) ::setenv(run_disabled_p2p_variable, "1", 1);
  ::setenv("NCCL_P2P_DISABLE", "1", 1);
}

std::string hidden_text(const HiddenLinks& hidden) {
  std::map<LinkState, std::vector<std::string>> by_state;
  for (const LinkReport& link : hidden.links)
    by_state[link.state].push_back(pair_text(link.a, link.b));
  std::string text;
  for (const auto& [state, links] : by_state) {
    text += wrapped("dp run: ", "hid " + counted(links.size(), "link") + " from the program (" +
                                    std::string(to_string(state)) + "): " + some_of(links) + ".");
  }
  if (hidden.any_bad())
    text += "dp run: NCCL was told to use no peer link. Run dp doctor for the cause.\n";
  if (!hidden.problem.empty())
    text += wrapped("dp run: ", "the probe of the links failed: " + hidden.problem);
  return text;
}

std::string carried_text(const CommunicatorRecord& record) {
  std::vector<std::string> carriers;
  for (std::size_t i = 0; i < all_transports.size(); ++i) {
    if (record.bytes.at(i) == 0) continue;
    carriers.push_back(std::string(to_string(all_transports.at(i))) + " " +
                       bytes_text(record.bytes.at(i), 1));
  }
  return counted(record.operations, "operation") +
         (carriers.empty() ? "" : ": " + joined(carriers));
}

std::string records_text(const Records& records, bool has_shim) {
  constexpr int most_listed = 8;
  std::string text;
  int protected_count = 0;
  std::size_t unprotected = 0;
  std::vector<Fallback> fallbacks;
  for (const CommunicatorRecord& record : records) {
    unprotected += record.is_protected ? 0 : 1;
    for (const Fallback& fallback : record.fallbacks) add_distinct(fallbacks, fallback);
    if (!record.is_protected || ++protected_count > most_listed) continue;
    text +=
        wrapped("dp run: ", "protected " + counted(record.ranks, "rank") + " on " +
                                gpus_text(record.devices) +
                                (record.in_one_process ? " in process " + std::to_string(record.pid)
                                                       : " in several processes") +
                                ", " + carried_text(record) + ".");
  }
  if (protected_count > most_listed) {
    text +=
        "dp run: protected " + counted(protected_count - most_listed, "more communicator") + ".\n";
  }
  for (const Fallback& fallback : fallbacks)
    text += wrapped("dp run: ", "fallback: " + fallback.reason);
  if (unprotected != 0) {
    text += wrapped("dp run: ",
                    "NOT protected: " + counted(unprotected, "rank") +
                        " made calls that went to NCCL itself. dp's lines above say which.");
  }
  if (!records.empty()) return text;
  return has_shim ? "dp run: no NCCL call reached dp, so none was protected.\n"
                  : "dp run: no NCCL call was protected, because this dp was built without CUDA.\n";
}

Json job_json(const Target& target, const RunArguments& arguments, const HiddenLinks& hidden,
              const Records& records) {
  Json body;
  body["program"] = Json::array();
  for (char** word = arguments.program; *word != nullptr; ++word) body["program"].push_back(*word);
  body["devices"] = gpus_json(hidden.topology);
  body["hidden_links"] = links_json(target, hidden.links);
  body["probe_error"] = hidden.problem.empty() ? Json() : Json(hidden.problem);
  body["communicators"] = Json::array();
  for (const CommunicatorRecord& record : records) {
    Json& entry = body["communicators"].emplace_back();
    entry["pid"] = record.pid;
    entry["size"] = record.ranks;
    entry["protected"] = record.is_protected;
    if (!record.is_protected) continue;
    entry["ranks"] = devices_json(record.devices);
    entry["operations"] = record.operations;
    entry["route"] = record.last_route;
    entry["carried_bytes"] = transports_json(record.bytes);
    entry["fallbacks"] = fallbacks_json(record.fallbacks);
  }
  return body;
}

}  // namespace

void run_protected(const Common& common, const RunArguments& arguments) {
  std::optional<OutputFile> report;
  if (arguments.report) report.emplace("--report", *arguments.report);
  const char* outer = std::getenv(job_folder_variable);
  if (outer != nullptr && std::filesystem::is_directory(outer)) {
    if (arguments.report)
      throw UsageError("--report belongs on the outer dp run, which has this one's job");
    become_program(arguments.program);
  }
  // A launcher may have passed another machine's on, which the probe must not see.
  ::unsetenv(hidden_links_variable);
  const Target target(common);
  Options options;
  options.backend = target.backend();
  JobFolder job;
  const HiddenLinks hidden = HiddenLinks::find(job, options);
  pass_to_program(hidden, job);
  const bool has_shim = preload(shim_file, job);
  if (!preload(hooks_file, job)) {
    job.leave();
    throw Error(std::string(hooks_file) + " is not beside this program or in its install's lib");
  }

  const int status = run_program(arguments.program);
  // Whatever fails from here on, the program's own status is what counts.
  try {
    if (const std::optional<Records> records = job.leave()) {
      if (options.log) std::cerr << hidden_text(hidden) + records_text(*records, has_shim);
      if (report) {
        std::ostringstream json;
        print_json("run", target.simulated(), job_json(target, arguments, hidden, *records), json);
        report->write(json.str());
      }
    }
  } catch (const std::exception& error) {
    std::cerr << "dp run: " << error.what() << '\n';
  }
  end_like(status);
}

}  // namespace dp::command
