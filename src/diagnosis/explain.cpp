#include "diagnosis/explain.hpp"

#include <algorithm>
#include <sstream>
#include <tuple>

#include "diagnosis/log_scanner.hpp"
#include "values/text.hpp"

namespace dp::detail::diagnosis {
namespace {

std::string place_of(const Occurrence& occurrence) {
  return "line " + std::to_string(occurrence.line) +
         (occurrence.count > 1 ? " and " + std::to_string(occurrence.count - 1) + " more" : "");
}

std::string summary_of(const Occurrence& occurrence) {
  std::vector<std::string> xids;
  for (const int xid : occurrence.xids) xids.push_back(std::to_string(xid));
  return occurrence.error->summary + (xids.empty() ? "" : " (Xid " + some_of(xids) + ")");
}

LogFinding finding_of(const Occurrence& occurrence) {
  const KnownError& error = *occurrence.error;
  Finding finding;
  finding.severity = error.severity;
  finding.id = error.id;
  finding.summary = summary_of(occurrence);
  finding.evidence = {place_of(occurrence) + ": " + occurrence.quote};
  finding.setting = error.setting;
  advise(finding, error.id);
  return {finding, error.stage, occurrence.line};
}

/// Whether an error needs no advice of its own, given a finding that is listed before it.
bool follows_from(const Occurrence& occurrence, const LogFinding& earlier) {
  const KnownError& error = *occurrence.error;
  const std::string_view family = error.family;
  if (!family.empty() && family == known_error(earlier.finding.id).family) return true;
  if (error.stage < KnownError::Stage::symptom) return false;
  if (error.id == std::string_view("exception") && occurrence.line < earlier.line) return false;
  // A warning that dp does not know may be the very cause of a symptom, so its line is quoted.
  return error.severity != Finding::Severity::warning &&
         earlier.finding.severity == Finding::Severity::error;
}

}  // namespace

LogExplanation explain_log(std::istream& in) {
  ScannedLog log = scan_log(in);
  // A line says where something failed, and then why.
  const auto order = [](const Occurrence& each) {
    return std::tuple(each.error->severity, each.error->stage, each.line, ~each.column);
  };
  std::stable_sort(log.occurrences.begin(), log.occurrences.end(),
                   [&](const Occurrence& a, const Occurrence& b) { return order(a) < order(b); });
  std::vector<LogFinding> findings;
  for (const Occurrence& occurrence : log.occurrences) {
    const auto cause = std::find_if(findings.begin(), findings.end(), [&](const LogFinding& each) {
      return follows_from(occurrence, each);
    });
    if (cause == findings.end()) {
      findings.push_back(finding_of(occurrence));
    } else {
      cause->finding.evidence.push_back("also, at " + place_of(occurrence) + ", " +
                                        summary_of(occurrence));
    }
  }
  return {log.lines, std::move(findings)};
}

LogExplanation explain_text(const std::string& text) {
  std::istringstream in(text);
  return explain_log(in);
}

}  // namespace dp::detail::diagnosis
