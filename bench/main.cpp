#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <string_view>

#include "rows.hpp"

namespace dp::bench {
namespace {

void print_usage() {
  std::printf(
      "Usage: dp_bench [OPTIONS] [LIST...]\n\n"
      "Times dp beside hand-written baselines. A LIST is a table of a model's tensors, with the\n"
      "columns name, dtype, shape and bytes, or a folder of such .tsv files. The default is\n"
      "%s.\n\n"
      "--rows=real leaves out the rows that need the emulator on this machine, and\n"
      "--rows=emulated leaves out the rest. --rows=stream has the Communicator's rows instead, on\n"
      "--ranks=2, 4 or 8, and --rows=stream-host those that need an NCCL without P2P.\n"
      "The other options are Google Benchmark's:\n\n",
      DP_BENCH_MODELS);
  benchmark::PrintDefaultHelp();
}

Model read_model(const std::filesystem::path& path) {
  Model model{path.stem().string(), formats::read_tensor_list(path.string())};
  model.bytes = formats::total_bytes(model.forms);
  if (model.bytes == 0) throw std::runtime_error(path.string() + " lists only empty tensors");
  return model;
}

/// Smallest first.
std::vector<Model> read_models(std::vector<std::string> paths) {
  if (paths.empty()) paths.emplace_back(DP_BENCH_MODELS);
  std::vector<Model> models;
  for (const std::string& path : paths) {
    if (path.rfind('-', 0) == 0) throw std::runtime_error(path + " is no option; see --help");
    if (!std::filesystem::is_directory(path)) {
      models.push_back(read_model(path));
      continue;
    }
    const std::size_t before = models.size();
    for (const auto& entry : std::filesystem::directory_iterator(path)) {
      if (entry.path().extension() == ".tsv") models.push_back(read_model(entry.path()));
    }
    if (models.size() == before) throw std::runtime_error(path + " holds no .tsv file");
  }
  std::sort(models.begin(), models.end(), [](const Model& a, const Model& b) {
    return std::tie(a.bytes, a.name) < std::tie(b.bytes, b.name);
  });
  return models;
}

/// Removes the flag from the arguments, and says whether it was there.
bool take_flag(std::vector<std::string>& arguments, std::string_view flag) {
  const auto rest = std::remove(arguments.begin(), arguments.end(), flag);
  const bool found = rest != arguments.end();
  arguments.erase(rest, arguments.end());
  return found;
}

int run_all(std::vector<std::string> arguments) {
  const bool only_real = take_flag(arguments, "--rows=real");
  const bool only_emulated = take_flag(arguments, "--rows=emulated");
  const bool host = take_flag(arguments, "--rows=stream-host");
  const bool stream = take_flag(arguments, "--rows=stream") || host;
  int ranks = 4;
  for (const int count : {2, 4, 8}) {
    if (stream && take_flag(arguments, "--ranks=" + std::to_string(count))) ranks = count;
  }
  const std::vector<Model> models = read_models(std::move(arguments));
  Rig rig;
  Table table(rig.describe(ranks));
  if (stream) {
    StreamRig streams(rig, ranks);
    host ? add_stream_host_rows(table, rig, streams) : add_stream_rows(table, rig, streams);
    return table.run();
  }
  if (!only_emulated) {
    add_flatten_rows(table, models);
    add_kernel_rows(table);
    add_host_rows(table, rig, models);
    add_nccl_rows(table, rig, models);
    add_shim_rows(table, rig, models);
    add_operation_rows(table, rig);
    add_safety_rows(table, rig, models);
  }
  // Last, since they drop what the others share.
  if (!only_real || !rig.shares_gpu(Rig::most_ranks)) add_construction_rows(table, rig);
  if (!only_real) add_fallback_rows(table, rig);
  return table.run();
}

}  // namespace
}  // namespace dp::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv, dp::bench::print_usage);
  try {
    return dp::bench::run_all({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "dp_bench: %s\n", error.what());
    return 1;
  }
}
