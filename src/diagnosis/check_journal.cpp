#include <algorithm>
#include <sstream>

#include "diagnosis/checks.hpp"
#include "diagnosis/explain.hpp"
#include "diagnosis/ramp.hpp"
#include "values/text.hpp"

namespace dp::detail::diagnosis {
namespace {

using JournalOutcome = JournalRecord::Outcome;

std::string record_text(const JournalRecord& record) {
  std::ostringstream text;
  text << record;
  return text.str();
}

/// "stress stage 3 of 4, on GPUs 0,1,2".
std::string activity(const JournalRecord& record) {
  const std::string stage = record.route.substr(0, record.route.find(','));
  return record.operation + (record.operation == ramp_operation ? " " + stage : "") + ", on " +
         gpus_text(record.devices);
}

bool restarted_since(const HostFacts& host, const JournalRecord& record) {
  return host.booted && *host.booted > record.began;
}

/// A container that starts again hands out the same pids, so the process must be old enough too.
bool still_runs(const HostFacts& host, const JournalRecord& record) {
  const auto process = host.processes.find(record.pid);
  if (process == host.processes.end()) return false;
  if (!host.booted) return true;
  return process->second <= std::chrono::floor<std::chrono::seconds>(record.began - *host.booted);
}

void explain_reboot(Finding& finding, std::size_t safe_gpus) {
  advise(finding, "reboot");
  if (safe_gpus == 0) return;
  finding.remedy += " Until then keep to " + counted(safe_gpus, "GPU") +
                    " at once; the setting below does so for dp's own transfers.";
  finding.setting = "DP_MAX_BUSY_GPUS=" + std::to_string(safe_gpus);
}

void add_death(const CheckContext& c, const Journal& journal, const JournalRecord& death) {
  const JournalRecord* passed = nullptr;
  bool outlived = false;
  for (const JournalRecord& record : journal.records) {
    if (record.operation != ramp_operation || record.outcome != JournalOutcome::succeeded) continue;
    // The pid may be an earlier run's, as in a container, and that may have got further.
    if (record.id < death.id && record.pid == death.pid &&
        record.devices.size() < death.devices.size()) {
      passed = &record;
    }
    if (record.id > death.id && record.devices.size() >= death.devices.size()) outlived = true;
  }
  const bool restarted = restarted_since(c.host, death);
  Finding& finding =
      c.add(outlived ? Severity::note : Severity::warning, "run-died",
            (restarted ? "the machine went down during " : "a run died during ") + activity(death));
  finding.devices = death.devices;
  finding.evidence = {record_text(death)};
  if (passed != nullptr) finding.evidence.push_back("it had passed " + activity(*passed));
  if (outlived) finding.evidence.emplace_back("dp stress has since passed on as many GPUs");
  if (c.host.booted) {
    finding.evidence.emplace_back(restarted ? "this machine has restarted since"
                                            : "this machine has not restarted since");
  }
  explain_reboot(finding, passed != nullptr ? passed->devices.size() : death.devices.size() / 2);
  if (restarted) return;
  finding.cause =
      "If it was killed, crashed or lost a GPU, dmesg will say. If its machine lost power: " +
      finding.cause;
}

/// The first error that the latest run of dp stress recorded, or null.
const JournalRecord* stress_error(const Journal& journal) {
  const JournalRecord* error = nullptr;
  for (const JournalRecord& record : journal.records) {
    if (record.operation == ramp_operation && record.devices.size() == 1) error = nullptr;
    if (record.operation == ramp_error && error == nullptr) error = &record;
  }
  return error;
}

void add_stress_error(const CheckContext& c, const JournalRecord& record) {
  const std::string error = record.route.substr(record.route.find(':') + 1);
  Finding& finding =
      c.add(Severity::warning, "run-failed",
            "stress " + record.route.substr(0, record.route.find_first_of(",:")) + " failed on " +
                gpus_text(record.devices) + ", with the machine still up");
  finding.devices = record.devices;
  finding.evidence = {std::string(trimmed(error))};
  const std::vector<LogFinding> known = explain_text(error).findings;
  if (known.empty()) {
    finding.remedy = "Give dp explain the output of dmesg.";
  } else if (known.front().finding.id == "bad-link") {
    advise_on_links(c, finding, record.devices);
    finding.remedy.insert(0, remedy_of("bad-link") + " ");
  } else {
    advise(finding, known.front().finding.id);
  }
}

/// Drops the stress runs on simulated machines, which say nothing about the real one.
Journal without_simulated(Journal journal) {
  const auto simulated = [](const JournalRecord& record) {
    return (record.operation == ramp_operation || record.operation == ramp_error) &&
           record.route.find(ramp_simulated) != std::string::npos;
  };
  for (auto* records : {&journal.records, &journal.in_flight}) {
    records->erase(std::remove_if(records->begin(), records->end(), simulated), records->end());
  }
  return journal;
}

}  // namespace

void check_journal(const CheckContext& c, const Journal& whole) {
  const Journal journal = c.result.simulated ? whole : without_simulated(whole);
  const auto died = [&](const JournalRecord& record) { return !still_runs(c.host, record); };
  const auto death = std::find_if(journal.in_flight.rbegin(), journal.in_flight.rend(), died);
  const auto deaths = std::count_if(journal.in_flight.begin(), journal.in_flight.end(), died);
  const std::size_t running = journal.in_flight.size() - deaths;
  c.fact("journal",
         counted(journal.records.size(), "record") + ", " + std::to_string(deaths) +
             " left unfinished by a run that is gone" +
             (running == 0 ? "" : ", " + std::to_string(running) + " by one that still runs"));
  if (journal.damaged != 0) c.unread(counted(journal.damaged, "damaged line") + " of the journal");
  const JournalRecord* error = stress_error(journal);
  if (error != nullptr) add_stress_error(c, *error);
  if (death != journal.in_flight.rend()) return add_death(c, journal, *death);
  if (journal.records.empty() || journal.records.back().operation == ramp_error) return;

  const JournalRecord& last = journal.records.back();
  if (last.outcome == JournalOutcome::failed) {
    Finding& finding =
        c.add(Severity::warning, "run-failed", "the journal ends in a failed " + activity(last));
    finding.evidence = {record_text(last)};
    finding.remedy = "The program got an error that names the cause. Look for Xid lines in dmesg.";
    if (!restarted_since(c.host, last)) return;
    finding.evidence.emplace_back("this machine has restarted since");
    explain_reboot(finding, last.devices.size() / 2);
    finding.cause = "If it lost its GPUs and then went down by itself: " + finding.cause;
  } else if (restarted_since(c.host, last) && last.operation != ramp_operation) {
    Finding& finding =
        c.add(Severity::note, "run-idle",
              "dp was idle when the machine last went down, after " + activity(last));
    finding.evidence = {record_text(last)};
    finding.remedy = "If it went down by itself, the load was the program's own: try dp stress.";
  }
}

}  // namespace dp::detail::diagnosis
