#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <numeric>

#include "command/plot.hpp"
#include "command/rank_processes.hpp"
#include "command/sweep.hpp"
#include "formats/tensor_list.hpp"

namespace dp::command {
namespace {

/// Simulated GPU memory is host memory, so beyond this it only keeps time.
constexpr std::uint64_t most_simulated_bytes = std::uint64_t{2} << 30;
/// Moving more than this in one sweep is slow, so without faults it then only keeps time too.
constexpr std::uint64_t most_simulated_work = std::uint64_t{4} << 30;
/// A Communicator's simulated kernels move every byte, so a sweep beyond this is refused.
constexpr std::uint64_t most_simulated_stream_work = std::uint64_t{1} << 30;
/// The least that a rank's call counts as, for each rank that it meets.
constexpr std::uint64_t least_stream_work = std::uint64_t{4} << 10;

TensorList read_model(const std::string& path) try {
  TensorList model;
  for (const auto& tensor : formats::read_tensor_list(path)) {
    model.emplace_back(static_cast<void*>(nullptr), Device::host(), tensor.dtype, tensor.shape);
  }
  return model;
} catch (const std::runtime_error& error) {
  throw UsageError(error.what());
}

std::vector<SweepRow> model_rows(const TensorList& model, std::vector<CollectiveKind> operations) {
  std::uint64_t all = 0;
  std::uint64_t floating = 0;
  for (const TensorView& tensor : model) {
    all += tensor.bytes();
    floating += is_summable(tensor.dtype()) ? tensor.bytes() : 0;
  }
  if (operations.empty()) {
    operations = {CollectiveKind::broadcast};
    if (floating != 0) operations.push_back(CollectiveKind::all_reduce);
  }
  std::vector<SweepRow> rows;
  for (const CollectiveKind operation : operations) {
    if (operation != CollectiveKind::broadcast && operation != CollectiveKind::all_reduce) {
      throw UsageError("--model works with broadcast and all_reduce, not " +
                       std::string(name_of(operation)));
    }
    rows.push_back({operation, operation == CollectiveKind::broadcast ? all : floating});
    if (rows.back().bytes == 0) {
      throw UsageError("--model has no bytes to " + std::string(name_of(operation)));
    }
  }
  return rows;
}

std::vector<SweepRow> size_rows(const BenchArguments& arguments, bool simulated) {
  const std::uint64_t simulated_most = arguments.mode != Mode::blocking ? 256 << 10 : 4 << 20;
  const std::uint64_t usual_most = simulated ? simulated_most : 64 << 20;
  const std::uint64_t most =
      arguments.most.value_or(std::max(usual_most, arguments.least.value_or(0)));
  const std::uint64_t least = arguments.least.value_or(std::min<std::uint64_t>(1024, most));
  if (least > most) {
    throw UsageError("-b " + bytes_text(least) + " is more than -e " + bytes_text(most));
  }
  if (arguments.factor == 1 && least != most) {
    throw UsageError("-f 1 would never get from -b to -e; give 2 or more");
  }
  std::vector<CollectiveKind> operations = arguments.operations;
  if (operations.empty()) operations.assign(all_collectives.begin(), all_collectives.end());
  std::vector<SweepRow> rows;
  for (const CollectiveKind operation : operations) {
    for (std::uint64_t bytes = least; bytes <= most;
         bytes *= std::max<std::uint64_t>(arguments.factor, 2)) {
      rows.push_back({operation, bytes});
    }
  }
  return rows;
}

bool simulator_holds(const Sweep& sweep, bool faulty) {
  std::uint64_t work = 0;
  for (const SweepRow& row : sweep.rows) {
    if (2 * row.bytes * sweep.devices.size() > most_simulated_bytes) return false;
    work += row.bytes * sweep.devices.size() * sweep.columns.size();
  }
  return faulty || work <= most_simulated_work;
}

void refuse_long_simulation(const Sweep& sweep) {
  const std::uint64_t ranks = sweep.devices.size();
  double work = 0;  // It can exceed any integer.
  for (const SweepRow& row : sweep.rows) {
    work += static_cast<double>(std::max(row.bytes, least_stream_work * ranks));
  }
  work *= static_cast<double>(ranks * sweep.columns.size()) *
          (static_cast<double>(sweep.warmups) + sweep.iterations);
  if (work <= most_simulated_stream_work) return;
  throw UsageError("--mode " + std::string(mode_name(sweep.mode)) +
                   " moves every byte on the simulator, and takes at most " +
                   bytes_text(most_simulated_stream_work) +
                   " over all sizes, ranks, transports and runs. This is " +
                   decimal(std::ceil(10 * work / most_simulated_stream_work) / 10, 1) +
                   " times that; ask for less with -e, -g, -n, --op or --transports");
}

bool shares_gpus(const Report& report) { return report.ranks.size() > report.topology.gpus.size(); }

Json sweep_json(const Target& target, const Sweep& sweep, const Report& report) {
  Json body;
  body["devices"] = gpus_json(report.topology);
  body["ranks"] = devices_json(sweep.devices);
  body["mode"] = mode_name(sweep.mode);
  body["source"] = target.simulated() ? "simulated" : shares_gpus(report) ? "shared_gpu" : "real";
  body["warmups"] = sweep.warmups;
  body["iterations"] = sweep.iterations;
  body["verified"] = sweep.checked && !sweep.failed;
  if (sweep.failed) body["error"] = "a transport failed; see unavailable";
  body["results"] = Json::array();
  body["unavailable"] = Json::object();
  for (const SweepColumn& column : sweep.columns) {
    const std::string name(to_string(column.transport));
    if (!column.problem.empty()) body["unavailable"][name] = column.problem;
    for (std::size_t i = 0; i < column.cells.size(); ++i) {
      const Measurement& cell = column.cells[i];
      Json& entry = body["results"].emplace_back();
      entry["operation"] = name_of(sweep.rows[i].operation);
      entry["transport"] = name;
      entry["bytes"] = sweep.rows[i].bytes;
      entry["time_us"] = cell.seconds * 1e6;
      if (cell.host_seconds) entry["host_us"] = *cell.host_seconds * 1e6;
      entry["algbw_gbps"] = cell.algorithm_rate / 1e9;
      entry["busbw_gbps"] = cell.bus_rate / 1e9;
      entry["wrong_bytes"] = cell.wrong_bytes ? Json(*cell.wrong_bytes) : Json();
      entry["fell_back"] = cell.fell_back;
      entry["route"] = cell.route;
      entry["carried_bytes"] = transports_json(cell.carried);
      entry["fallbacks"] = Json::array();
      for (const Fallback::Cause cause : cell.fallbacks)
        entry["fallbacks"].push_back(to_string(cause));
    }
  }
  body["fallbacks"] = fallbacks_json(sweep.fallbacks);
  return body;
}

std::string row_text(const SweepRow& row) {
  const std::string operation(name_of(row.operation));
  return operation + padded(bytes_text(row.bytes), 24 - operation.size());
}

std::string figures_text(const Measurement& cell) {
  const auto rate = [](double value) {
    return padded(decimal(value / 1e9, value < 1e11 ? 2 : 0), 7);
  };
  return padded(decimal(cell.seconds * 1e6, 1), 10) +
         (cell.wrong_bytes > 0U ? padded("WRONG BYTES", 14)
                                : rate(cell.algorithm_rate) + rate(cell.bus_rate));
}

/// "p2p 67%, staged 33%", and then the fallbacks.
std::string carriers_text(const Measurement& cell) {
  const double total = std::accumulate(cell.carried.begin(), cell.carried.end(), 0.0);
  std::vector<std::string> carriers;
  for (std::size_t i = 0; i < all_transports.size(); ++i) {
    if (cell.carried[i] == 0) continue;
    const double share = static_cast<double>(cell.carried[i]) / total;
    carriers.push_back(std::string(to_string(all_transports[i])) +
                       (share < 1 ? " " + decimal(100 * share, 0) + "%" : ""));
  }
  std::vector<std::string> causes;
  for (const Fallback::Cause cause : cell.fallbacks) {
    if (causes.empty() || causes.back() != to_string(cause)) causes.emplace_back(to_string(cause));
  }
  return (carriers.empty() ? "-" : joined(carriers)) +
         (causes.empty() ? "" : "; fallback: " + joined(causes));
}

/// A table for each transport, since the routes would not fit side by side.
void print_stream_tables(const Sweep& sweep) {
  for (const SweepColumn& column : sweep.columns) {
    if (column.cells.empty()) continue;
    std::string name = std::string(to_string(column.transport)) + " ";
    name.resize(48, '-');
    std::cout << '\n'
              << name
              << "\noperation           size   time us  algbw  busbw    route  carried by\n";
    for (std::size_t i = 0; i < column.cells.size(); ++i) {
      const Measurement& cell = column.cells[i];
      std::cout << row_text(sweep.rows[i]) << figures_text(cell) << padded(cell.route, 9) << "  "
                << carriers_text(cell) << '\n';
    }
    const auto tried_nccl = [](const Measurement& cell) {
      return cell.route == "nccl" || !cell.fallbacks.empty();
    };
    if (column.transport == Transport::nccl &&
        std::none_of(column.cells.begin(), column.cells.end(), tried_nccl)) {
      std::cout << "No call went to NCCL, which takes only sizes above half of DP_BUCKET_BYTES.\n";
    }
  }
  std::cout << '\n';
}

void print_table(const Sweep& sweep) {
  std::string names(24, ' ');
  std::string units = "operation           size";
  std::vector<std::string> lines;
  for (const SweepRow& row : sweep.rows) lines.push_back(row_text(row));
  bool fell_back = false;
  for (const SweepColumn& column : sweep.columns) {
    if (column.cells.empty()) continue;
    std::string name = "  " + std::string(to_string(column.transport)) + " ";
    name.resize(24, '-');
    names += name + ' ';
    units += "   time us  algbw  busbw ";
    for (std::size_t i = 0; i < column.cells.size(); ++i) {
      const Measurement& cell = column.cells[i];
      lines[i] += figures_text(cell) + (cell.fell_back ? '*' : ' ');
      fell_back = fell_back || cell.fell_back;
    }
    for (std::size_t i = column.cells.size(); i < lines.size(); ++i) lines[i] += padded("- ", 25);
  }
  lines.insert(lines.begin(), {"", names, units});
  for (const std::string& line : lines) {
    std::cout << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
  }
  std::cout << '\n' << (fell_back ? "* some or all of the bytes went through the host\n" : "");
}

const char* basis_of_times(const Target& target, const Sweep& sweep, const Report& report) {
  if (sweep.mode == Mode::processes && target.simulated())
    return "Simulated processes run in real time, so the times mean nothing.\n";
  if (sweep.mode == Mode::processes && shares_gpus(report))
    return "Processes take turns on a shared GPU, so the times mean nothing.\n";
  if (target.simulated()) return "Times are modelled. ";
  if (shares_gpus(report)) return "Ranks that share a GPU use no link. ";
  return report.ranks.size() == 1 ? "One GPU copies only within itself. " : "Times are measured. ";
}

/// Links that were lost in the same way share a line.
void print_fallbacks(const Sweep& sweep) {
  for (const Fallback& fallback : sweep.fallbacks) {
    const auto printed = [&](const SweepColumn& column) {
      return !column.problem.empty() && fallback.reason.rfind(column.problem, 0) == 0;
    };
    bool repeats = std::any_of(sweep.columns.begin(), sweep.columns.end(), printed);
    std::vector<std::string> others;
    for (const Fallback& other : sweep.fallbacks) {
      if (&other == &fallback || other.cause != fallback.cause || other.code != fallback.code ||
          other.cause == Fallback::Cause::retry || other.devices.size() != 2 ||
          fallback.devices.size() != 2) {
        continue;
      }
      repeats = repeats || &other < &fallback;
      if (others.size() < 4) others.push_back(pair_text(other.devices[0], other.devices[1]));
    }
    if (repeats) continue;
    std::cout << wrapped(
        "fallback: ",
        fallback.reason + (others.empty() ? "" : "; so are others, such as " + joined(others)));
  }
}

void print_sweep(const Target& target, const Sweep& sweep, const Report& report) {
  const bool stream = sweep.mode != Mode::blocking;
  std::cout << target.heading(report) << basis_of_times(target, sweep, report) << "Mean of "
            << counted(sweep.iterations, stream ? "queued call" : "run")
            << "; bandwidths in GB/s.\n";
  stream ? print_stream_tables(sweep) : print_table(sweep);
  for (const SweepColumn& column : sweep.columns) {
    if (column.problem.empty()) continue;
    std::cout << wrapped(std::string(to_string(column.transport)) + ": ", column.problem);
  }
  print_fallbacks(sweep);
  std::cout << target.notes_text();
  std::cout << (sweep.failed     ? "FAILED. Run dp doctor.\n"
                : !sweep.checked ? "Not checked: at this size the simulator only keeps time.\n"
                                 : "Every result was checked, and is right.\n");
}

/// All that can be settled before CUDA starts.
Sweep sweep_for(const BenchArguments& arguments, const Target& target) {
  Sweep sweep;
  sweep.mode = arguments.mode;
  if (arguments.model) sweep.model = read_model(*arguments.model);
  sweep.rows = arguments.model ? model_rows(sweep.model, arguments.operations)
                               : size_rows(arguments, target.simulated());
  // A simulated run takes the same time every time.
  sweep.warmups = arguments.warmups.value_or(target.simulated() ? 0 : 5);
  sweep.iterations = arguments.iterations.value_or(target.simulated() ? 1 : 20);
  const std::vector<Transport> named =
      arguments.transports.empty() ? Options().transports : arguments.transports;
  for (const Transport transport : all_transports) {
    if (std::count(named.begin(), named.end(), transport) != 0) {
      sweep.columns.push_back({transport, "", {}});
    }
  }
  return sweep;
}

int measure_and_print(Sweep& sweep, Target& target, const Common& common,
                      const std::optional<OutputFile>& plot) {
  sweep.devices = target.devices();
  if (target.simulated() && sweep.mode != Mode::blocking) {
    refuse_long_simulation(sweep);
  } else if (target.simulated()) {
    sweep.checked = simulator_holds(sweep, !common.faults.empty());
  }
  if (!sweep.checked) {
    if (!common.faults.empty()) {
      throw UsageError("--fault needs real bytes, which the simulator holds for sizes up to " +
                       bytes_text(most_simulated_bytes / 2 / sweep.devices.size()) + " here");
    }
    target.keep_time_only();
  }

  const int rank = sweep.processes != nullptr ? sweep.processes->rank() : 0;
  measure(sweep, target.options(sweep.processes != nullptr ? DeviceList{sweep.devices.at(rank)}
                                                           : sweep.devices));
  if (rank != 0) return 0;
  const Report report = sweep.report.value_or(Report{});
  const auto empty = [](const SweepColumn& column) { return column.cells.empty(); };
  if (std::all_of(sweep.columns.begin(), sweep.columns.end(), empty)) sweep.failed = true;
  if (common.json) {
    target.print_json("bench", sweep_json(target, sweep, report));
  } else {
    print_sweep(target, sweep, report);
  }
  if (plot) {
    plot->write(sweep_svg(sweep, {std::string(trimmed(target.heading(report))),
                                  std::string(trimmed(basis_of_times(target, sweep, report)))}));
  }
  return sweep.failed ? exit_unusable : 0;
}

}  // namespace

int run_bench(Common common, const BenchArguments& arguments) {
  if (arguments.gpus) {
    common.devices.resize(*arguments.gpus);
    std::iota(common.devices.begin(), common.devices.end(), 0);
  }
  Target target(common);
  Sweep sweep = sweep_for(arguments, target);
  std::optional<OutputFile> plot;
  if (arguments.plot) plot.emplace("--plot", *arguments.plot);
  if (sweep.mode != Mode::processes) return measure_and_print(sweep, target, common, plot);

  // Where there is no GPU this gives 1, and that rank then says why.
  const int size = !common.devices.empty()
                       ? static_cast<int>(common.devices.size())
                       : run_in_child([&] { return static_cast<int>(target.devices().size()); });
  if (size > static_cast<int>(protocol::most_ranks)) {
    throw UsageError("--mode processes takes at most " + counted(protocol::most_ranks, "rank"));
  }
  target.use_in_several_processes();
  Options options;
  options.backend = target.backend();
  return run_as_ranks(size, options, [&](ProcessGroup& processes) {
    sweep.processes = &processes;
    return measure_and_print(sweep, target, common, plot);
  });
}

}  // namespace dp::command
