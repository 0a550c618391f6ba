#include <algorithm>
#include <iomanip>
#include <iostream>

#include "command/checked_calls.hpp"
#include "command/command.hpp"
#include "dp/detail/values/setting_warnings.hpp"
#include "dp/devices.hpp"

namespace dp::command {
namespace {

constexpr int peer_slots = 8;

int slots_used(const Report& report, Device gpu) {
  return static_cast<int>(std::count_if(report.links.begin(), report.links.end(), [&](auto& link) {
    return link.state == LinkState::open && link.link.kind != LinkKind::nvswitch &&
           (link.a == gpu || link.b == gpu);
  }));
}

char mark_of(LinkState state) {
  if (state == LinkState::open) return '*';
  if (state == LinkState::incapable) return ' ';
  const bool by_choice =
      state == LinkState::unused || state == LinkState::over_budget || state == LinkState::avoided;
  return by_choice ? '-' : '!';
}

std::string gpu_name(Device gpu) { return "GPU" + std::to_string(gpu.ordinal()); }

void print_matrix(const Report& report) {
  constexpr std::size_t width = 7;
  std::cout << "\n     ";
  for (const Gpu& gpu : report.topology.gpus)
    std::cout << padded(gpu_name(gpu.device) + ' ', width);
  std::cout << "  peer slots\n";
  for (const Gpu& row : report.topology.gpus) {
    std::cout << std::left << std::setw(5) << gpu_name(row.device);
    for (const Gpu& column : report.topology.gpus) {
      const std::optional<LinkReport> link = report.link(row.device, column.device);
      std::cout << padded(link ? to_string(link->link) + mark_of(link->state) : "X ", width);
    }
    std::cout << "  " << slots_used(report, row.device) << " of " << peer_slots << '\n';
  }
}

void print_legend(const Target& target, const Report& report) {
  std::map<std::pair<char, std::string>, std::vector<std::string>> groups;
  std::vector<std::string> slow;
  std::vector<std::string> bypassed;
  bool assumed = false;
  for (const LinkReport& link : report.links) {
    assumed = assumed || (!link.link.capable && target.assumes(link.a, link.b));
    if (link.slow) slow.push_back(pair_text(link.a, link.b));
    if (link.bypassed) {
      bypassed.push_back(pair_text(link.a, link.b) + " (" +
                         decimal(link.bytes_per_second / 1e9, 1) + " GB/s)");
    }
    groups[{mark_of(link.state), std::string(to_string(link.state))}].push_back(
        pair_text(link.a, link.b));
  }
  if (!groups.empty()) std::cout << '\n';
  for (auto group = groups.rbegin(); group != groups.rend(); ++group) {
    const auto& [mark, state] = group->first;
    if (mark == ' ') {
      std::cout << "  unmarked: " << (assumed ? assumed_incapable : "CUDA allows no peer access")
                << '\n';
    } else if (mark == '*') {
      std::cout << "* open for peer copies\n";
    } else {
      std::cout << wrapped({mark, ' '}, state + ": " + some_of(group->second) +
                                            (mark == '!' ? "; dp doctor says why" : ""));
    }
  }
  if (!slow.empty()) std::cout << wrapped("  ", "slower than the host: " + some_of(slow));
  if (!bypassed.empty())
    std::cout << wrapped("  ", "so slow that dp goes round: " + some_of(bypassed));
}

/// "512K ". Sizes are rounded to whole shares, so they may lie just below a power of two.
std::string size_label(std::uint64_t bytes) {
  const double kibibytes = static_cast<double>(bytes) / 1024;
  return kibibytes < 1000 ? decimal(kibibytes, 0) + "K " : decimal(kibibytes / 1024, 0) + "M ";
}

/// The table is of one operation, with a row for each route.
void print_measurements(const Report& report, const std::string& operation) {
  constexpr std::size_t width = 8;
  std::cout << wrapped("timing  ", report.measurement_summary);
  // A Communicator's choices of links are named in several words.
  const auto is_of_links = [](const RouteMeasurement& row) {
    return row.chosen.find(' ') != std::string::npos;
  };
  // The call that is shown has root 0, which may have rows of its own for links, sizes or both.
  std::optional<int> root;
  std::optional<int> root_for_links;
  for (const RouteMeasurement& row : report.measurements) {
    if (row.operation == operation && row.root == 0) (is_of_links(row) ? root_for_links : root) = 0;
  }
  std::vector<RouteMeasurement> sizes;
  for (const RouteMeasurement& row : report.measurements) {
    const bool of_links = is_of_links(row);
    const bool shown = row.operation == operation && row.root == (of_links ? root_for_links : root);
    if (shown && !of_links) sizes.push_back(row);
    // All choices of links build on the first.
    if (!of_links || (!shown && &row != report.measurements.data())) continue;
    std::vector<std::string> times;
    for (const auto& [route, seconds] : row.times)
      times.push_back(route + ' ' + decimal(seconds * 1e6, 0) + (route == row.chosen ? "*" : ""));
    std::cout << wrapped("links   ", "microseconds for " + row.operation + " of " +
                                         bytes_text(row.bytes) + ": " + joined(times));
  }
  if (sizes.empty()) return;
  std::cout << '\n'
            << operation << (root ? " with root 0" : "") << " in "
            << (report.simulated ? "modelled " : "")
            << "microseconds; dp takes the route with a *\n"
            << std::string(width, ' ');
  for (const RouteMeasurement& size : sizes) std::cout << padded(size_label(size.bytes), width);
  for (const RouteMeasurement::Time& row : sizes.front().times) {
    std::cout << '\n' << std::left << std::setw(width) << row.route;
    for (const RouteMeasurement& size : sizes) {
      const auto time = std::find_if(size.times.begin(), size.times.end(),
                                     [&](const auto& each) { return each.route == row.route; });
      const std::string figure = time == size.times.end() ? "-" : decimal(time->seconds * 1e6, 0);
      std::cout << padded(figure + (size.chosen == row.route ? '*' : ' '), width);
    }
  }
  std::cout << '\n';
}

/// The library words a reason as if CUDA had answered, which is not so for an assumed pair.
std::string transport_reason(const Target& target, const Report& report, Transport transport) {
  std::string reason = report[transport].reason;
  for (const LinkReport& link : report.links) {
    if (link.link.capable || !target.assumes(link.a, link.b)) continue;
    const std::string pair = to_string(link.a) + " and " + to_string(link.b) + ": ";
    const std::size_t at = reason.find(pair + link.reason);
    if (at == std::string::npos) continue;
    reason.replace(at + pair.size(), link.reason.size(), assumed_incapable);
  }
  return reason;
}

void print_text(const Target& target, const Report& report, const std::string& route,
                const std::string& operation) {
  std::cout << target.heading(report);
  print_matrix(report);
  print_legend(target, report);
  std::cout << '\n';
  for (const Transport transport : all_transports) {
    std::string label(to_string(transport));
    label.resize(8, ' ');
    std::cout << wrapped(label, (report[transport].available ? "yes: " : "no: ") +
                                    transport_reason(target, report, transport));
  }
  std::cout << wrapped("route   ", route);
  print_measurements(report, operation);
  std::cout << target.notes_text();
}

/// Graphviz takes UTF-8, which a file's name need not be, and copies control characters into SVG.
std::string dot_text(const std::string& text) {
  const Json valid = Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
  std::string quoted = "\"";
  for (const char c : valid.get_ref<const std::string&>()) {
    if (c == '"' || c == '\\' || c == '\n') quoted += '\\';
    quoted += c == '\n' ? 'n' : static_cast<unsigned char>(c) < ' ' ? ' ' : c;
  }
  return quoted + '"';
}

void print_dot(const Target& target, const Report& report, const std::string& route) {
  std::cout << "graph dp {\n  layout=circo;\n  node [shape=box];\n  label="
            << dot_text(target.heading(report) + wrapped("", route) + target.notes_text()) << ";\n";
  for (const Gpu& gpu : report.topology.gpus) {
    std::cout << "  " << gpu_name(gpu.device) << " [label="
              << dot_text(to_string(gpu.device) + "\n" + gpu.name + "\n" +
                          counted(slots_used(report, gpu.device), "peer slot"))
              << "];\n";
  }
  for (const LinkReport& link : report.links) {
    const char mark = mark_of(link.state);
    const bool plain = mark == '*' || mark == ' ';
    std::cout << "  " << gpu_name(link.a) << " -- " << gpu_name(link.b) << " [label="
              << dot_text(to_string(link.link) +
                          (plain ? "" : " " + std::string(to_string(link.state))))
              << (mark == '*'   ? ", style=bold"
                  : mark == '!' ? ", style=dashed, color=red"
                                : ", style=dotted, color=gray, fontcolor=gray")
              << "];\n";
  }
  std::cout << "}\n";
}

Json topo_json(const Target& target, const Report& report, const std::string& route,
               const TopoArguments& arguments) {
  Json body;
  body["devices"] = gpus_json(report.topology);
  for (Json& gpu : body["devices"])
    gpu["peer_slots_used"] = slots_used(report, gpu["id"].get<int>());
  body["ranks"] = devices_json(report.ranks);
  body["links"] = links_json(target, report.links);
  for (const Transport transport : all_transports) {
    Json& entry = body["transports"][std::string(to_string(transport))];
    entry["available"] = report[transport].available;
    entry["reason"] = transport_reason(target, report, transport);
  }
  body["operation"] = name_of(arguments.operation);
  body["bytes"] = arguments.bytes;
  body["route"] = route;
  body["measurement_summary"] = report.measurement_summary;
  Json& measurements = body["measurements"] = Json::array();
  for (const RouteMeasurement& row : report.measurements) {
    Json& entry = measurements.emplace_back();
    entry["operation"] = row.operation;
    entry["bytes"] = row.bytes;
    for (const RouteMeasurement::Time& time : row.times)
      entry["seconds"][time.route] = time.seconds;
    entry["chosen"] = row.chosen;
    if (const std::optional<int> root = row.root) entry["root"] = *root;
  }
  body["fallbacks"] = fallbacks_json(report.fallbacks);
  return body;
}

struct Routed {
  Report report;
  std::string route;
};

Routed route_blocking(const DeviceList& devices, const Options& options,
                      const TopoArguments& arguments) {
  Replicator replicator(devices, options);
  const std::string plan =
      CheckedOperation(replicator, arguments.operation, arguments.bytes, false).plan();
  const std::size_t start = plan.find(' ') + 1;
  return {replicator.report(), plan.substr(start, plan.find('\n') - start)};
}

/// A Communicator names a call's route only once it has queued the call.
Routed route_on_streams(const DeviceList& devices, const Options& options,
                        const TopoArguments& arguments) {
  const std::vector<Communicator> ranks = Communicator::all(devices, options);
  CheckedCalls(ranks, options, arguments.operation, arguments.bytes, {}, 0).run(1);
  const Report report = ranks[0].report();
  return {report, report.last_route};
}

}  // namespace

int run_topo(const Common& common, const TopoArguments& arguments) {
  Target target(common);
  const DeviceList devices = target.devices();
  Options options = target.options(devices);
  if (options.log) {
    for (const std::string& warning :
         detail::new_setting_warnings(options, device_count(options.backend)))
      options.log(warning);
  }
  options.log = nullptr;  // The output says the rest.
  options.journal.clear();
  // The checks are part of what a program's calls cost, and so bear on their routes.
  options.verify_every = Options().verify_every;
  const auto [report, route] = arguments.mode == Mode::stream
                                   ? route_on_streams(devices, options, arguments)
                                   : route_blocking(devices, options, arguments);
  const std::string operation =
      std::string(name_of(arguments.operation)) + " of " + bytes_text(arguments.bytes);

  if (common.json) {
    target.print_json("topo", topo_json(target, report, route, arguments));
  } else if (arguments.dot) {
    print_dot(target, report, operation + ": " + route);
  } else {
    print_text(target, report, operation + ": " + route, std::string(name_of(arguments.operation)));
  }
  return 0;
}

}  // namespace dp::command
