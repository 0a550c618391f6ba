#include "dp/report.hpp"

#include <algorithm>
#include <map>
#include <ostream>
#include <set>
#include <tuple>
#include <utility>

#include "dp/detail/values/version_text.hpp"
#include "values/text.hpp"

namespace dp {
namespace {

constexpr std::size_t most_fallbacks_shown = 16;

std::string report_bytes(std::uint64_t bytes) { return detail::bytes_text(bytes, 1); }

/// "0,1,4..7". Two dots make a range, since a hyphen makes a link.
std::string report_ordinals(const std::vector<Device>& devices) {
  std::string text;
  for (std::size_t i = 0; i < devices.size(); ++i) {
    std::size_t last = i;
    while (last + 1 < devices.size() &&
           devices[last + 1].ordinal() - 1 == devices[last].ordinal()) {
      ++last;
    }
    if (i != 0) text += ',';
    text += devices[i].is_host() ? "host" : std::to_string(devices[i].ordinal());
    if (last - i >= 2) {
      text += ".." + std::to_string(devices[last].ordinal());
      i = last;
    }
  }
  return text;
}

/// "0-1", "0-{2..7}" and "{0..3}-{4..7}" for every pair across, "mesh{0..3}" for every pair within.
std::vector<std::string> report_pairs(const std::vector<const LinkReport*>& links) {
  std::map<Device, std::set<Device>> above;
  for (const LinkReport* link : links) {
    above[std::min(link->a, link->b)].insert(std::max(link->a, link->b));
  }
  const auto braced = [](const std::vector<Device>& devices) {
    return devices.size() == 1 ? report_ordinals(devices) : "{" + report_ordinals(devices) + "}";
  };
  std::vector<std::string> words;
  for (auto& [first, peers] : above) {
    std::vector<Device> mesh{first};
    for (const Device peer : peers) {
      const auto linked = [&](Device member) {
        const auto found = above.find(member);
        return found != above.end() && found->second.count(peer) != 0;
      };
      if (std::all_of(mesh.begin(), mesh.end(), linked)) mesh.push_back(peer);
    }
    if (mesh.size() < 3) continue;
    words.push_back("mesh" + braced(mesh));
    for (std::size_t i = 0; i + 1 < mesh.size(); ++i) {
      for (const Device member : mesh) above.at(mesh[i]).erase(member);
    }
  }
  for (auto row = above.begin(); row != above.end(); ++row) {
    if (row->second.empty()) continue;
    std::vector<Device> alike{row->first};
    for (auto other = std::next(row); other != above.end(); ++other) {
      if (other->second != row->second) continue;
      alike.push_back(other->first);
      other->second.clear();
    }
    words.push_back(braced(alike) + "-" + braced({row->second.begin(), row->second.end()}));
  }
  return words;
}

void report_line(std::string& out, const std::string& label, const std::string& text) {
  std::string head = "  " + label + " ";
  head.resize(std::max<std::size_t>(13, head.size()), ' ');
  out += detail::wrapped(head, text, 2);
}

void report_machine(std::string& out, const Report& report) {
  out += "dp: " + detail::counted(report.ranks.size(), "rank") + " on " +
         (report.simulated ? "simulated " : "") + (report.ranks.size() == 1 ? "GPU " : "GPUs ") +
         report_ordinals(report.ranks) + '\n';

  std::map<std::string, std::vector<Device>> models;
  for (const Gpu& gpu : report.topology.gpus) {
    models[gpu.name + ", sm_" + std::to_string(gpu.compute_capability) + ", " +
           report_bytes(gpu.memory_bytes)]
        .push_back(gpu.device);
  }
  std::string label = "gpus";
  for (const auto& [model, devices] : models) {
    report_line(out, std::exchange(label, ""), report_ordinals(devices) + ": " + model);
  }

  const Versions& versions = report.versions;
  report_line(out, "software",
              "CUDA driver " + detail::cuda_version_text(versions.driver) + ", runtime " +
                  detail::cuda_version_text(versions.runtime) + ", NCCL " +
                  (versions.nccl != 0 ? detail::nccl_version_text(versions.nccl) : "not loaded") +
                  (versions.nccl_path.empty() ? "" : " (" + versions.nccl_path + ")"));
}

void report_links(std::string& out, const Report& report) {
  // The kinds of open links matter; those of closed ones would only split their groups.
  using Key = std::tuple<LinkState, bool, bool, std::string, std::string>;
  std::map<Key, std::vector<const LinkReport*>> groups;
  for (const LinkReport& link : report.links) {
    const std::string kind = link.state == LinkState::open ? to_string(link.link) : "";
    groups[{link.state, link.slow, link.bypassed, kind, link.reason}].push_back(&link);
  }
  std::string label = "links";
  for (const auto& [key, links] : groups) {
    const auto& [state, slow, bypassed, kind, reason] = key;
    std::string text = std::to_string(links.size()) + " " + std::string(to_string(state));
    if (!kind.empty() && kind != "?") text += ", " + kind;
    std::set<double> rates;
    for (const LinkReport* link : links) {
      if (link->bytes_per_second > 0) rates.insert(link->bytes_per_second / 1e9);
    }
    if (!rates.empty()) {
      const std::string low = detail::decimal(*rates.begin(), 1);
      const std::string high = detail::decimal(*rates.rbegin(), 1);
      text += ", " + (low == high ? low : low + " to " + high) + " GB/s";
    }
    if (slow) text += ", slower than staging";
    if (bypassed) text += ", bypassed";
    text += ":";
    std::vector<std::string> words = report_pairs(links);
    // A long list of most of the links says less than the short lists beside it.
    if (words.size() > 6 && 2 * links.size() > report.links.size()) words = {"all other pairs"};
    for (const std::string& word : words) text += " " + word;
    if (!reason.empty()) text += " (" + reason + ")";
    report_line(out, std::exchange(label, ""), text);
  }
}

void report_traffic(std::string& out, const Report& report) {
  for (const Transport transport : all_transports) {
    const TransportReport& row = report[transport];
    report_line(
        out, std::string(to_string(transport)),
        (row.available ? "available" : "unavailable") +
            (row.available || row.bytes != 0 ? ", carried " + report_bytes(row.bytes) : "") +
            (row.reason.empty() ? "" : " (" + row.reason + ")"));
  }
  report_line(out, "other",
              report_bytes(report.host_bytes) + " to or from the caller's host memory, " +
                  report_bytes(report.local_bytes) + " within a rank");
  report_line(out, "operations",
              std::to_string(report.operations) + " finished, " +
                  std::to_string(report.verified_operations) + " verified");
  if (!report.last_operation.empty()) {
    report_line(
        out, "last",
        report.last_operation + (report.last_route.empty() ? "" : ": " + report.last_route));
  }
  report_line(out, "memory",
              "up to " + report_bytes(report.scratch_bytes) + " of scratch per rank, " +
                  report_bytes(report.staging_bytes) +
                  (report.staging_pinned ? " pinned" : " pageable") + " for staging");
}

/// For each operation, where its route changes, and the times at its largest size.
void report_measurements(std::string& out, const Report& report) {
  if (report.measurement_summary.empty()) return;
  report_line(out, "measured", report.measurement_summary);
  const std::vector<RouteMeasurement>& rows = report.measurements;
  for (auto first = rows.begin(); first != rows.end();) {
    std::string text = first->operation;
    if (first->root) text += " with root " + std::to_string(*first->root);
    text += ": " + first->chosen;
    auto last = first;
    for (; last + 1 != rows.end() && last[1].operation == first->operation &&
           last[1].bytes > last->bytes && last->chosen.rfind("packets", 0) != 0;
         ++last) {
      if (last[1].chosen != last->chosen)
        text += ", " + last[1].chosen + " at " + report_bytes(last[1].bytes);
    }
    std::vector<std::string> times;
    for (const RouteMeasurement::Time& each : last->times)
      times.push_back(each.route + " " + detail::decimal(each.seconds * 1e6, 0) + " us");
    report_line(out, "",
                text + " (" + report_bytes(last->bytes) + ": " + detail::joined(times) + ")");
    first = last + 1;
  }
}

void report_fallbacks(std::string& out, const Report& report) {
  const std::size_t shown = std::min(report.fallbacks.size(), most_fallbacks_shown);
  const std::uint64_t count =
      std::max<std::uint64_t>(report.fallback_count, report.fallbacks.size());
  report_line(out, "fallbacks",
              count == 0 ? "none"
                         : std::to_string(count) +
                               (count > shown ? ", the latest " + std::to_string(shown) : ""));
  for (std::size_t i = report.fallbacks.size() - shown; i < report.fallbacks.size(); ++i) {
    const Fallback& fallback = report.fallbacks[i];
    std::string text = std::string(to_string(fallback.cause)) + " in " + fallback.operation;
    if (!fallback.devices.empty()) text += " on " + report_ordinals(fallback.devices);
    if (fallback.code != 0) text += ", code " + std::to_string(fallback.code);
    report_line(out, "", text + ": " + fallback.reason);
  }
  if (report.recovery_count != 0)
    report_line(out, "recoveries", std::to_string(report.recovery_count));
}

}  // namespace

std::string_view to_string(LinkState state) {
  constexpr std::array names{"open",      "incapable", "unused",  "over-budget",
                             "avoided",   "refused",   "failed",  "corrupt",
                             "suspended", "hung",      "unproved"};
  static_assert(names.size() == static_cast<std::size_t>(LinkState::unproved) + 1);
  return state <= LinkState::unproved ? names[static_cast<std::size_t>(state)] : "unknown";
}

std::string_view to_string(Fallback::Cause cause) {
  constexpr std::array names{"nccl-missing",     "nccl-init",   "nccl-error",     "nccl-timeout",
                             "nccl-corrupt",     "nccl-unsafe", "peer-refused",   "peer-error",
                             "peer-corrupt",     "retry",       "scratch-shrunk", "staging-shrunk",
                             "staging-pageable", "peer-hang",   "peer-unproved"};
  constexpr Fallback::Cause last = Fallback::Cause::peer_unproved;
  static_assert(names.size() == static_cast<std::size_t>(last) + 1);
  return cause <= last ? names[static_cast<std::size_t>(cause)] : "unknown";
}

std::ostream& operator<<(std::ostream& out, const Report& report) {
  std::string text;
  report_machine(text, report);
  report_links(text, report);
  report_traffic(text, report);
  report_measurements(text, report);
  report_fallbacks(text, report);
  return out << text;
}

}  // namespace dp
