// Trains a small GPT on a text file: with a thread for each GPU, or under mpirun, srun or torchrun
// with a process for each.

#include <ATen/DeviceAccelerator.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <dp/devices.hpp>
#include <future>

#include "gpt_text.hpp"
#include "gpt_train.hpp"

namespace {

/// The ranks of this process.
std::vector<dp::Communicator> connect_ranks(const std::vector<int>& gpus) {
  if (std::getenv("TORCHELASTIC_RUN_ID") != nullptr) return {dp::from_torchrun()};
  for (const char* name :
       {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_NUM_TASKS"}) {
    if (std::getenv(name) != nullptr) return {dp::Communicator::from_environment()};
  }
  return dp::Communicator::all(gpus.empty() ? dp::all_devices() : dp::DeviceList(gpus));
}

void train_gpt(const std::string& text, const gpt::Settings& settings,
               const std::vector<int>& gpus) {
  const auto start = std::chrono::steady_clock::now();
  const auto show = [&](const dp::Communicator& comm, std::uint64_t steps, double loss) {
    if (comm.rank() != 0 || (steps % 10 != 0 && steps != 1 && steps != settings.steps)) return;
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    std::printf("step %5ju of %ju on %d ranks: loss %.4f after %.1f s\n", steps, settings.steps,
                comm.size(), loss, time.count());
    std::fflush(stdout);
  };
  const auto run_rank = [&](const dp::Communicator& comm) {
    try {
      const auto index = static_cast<c10::DeviceIndex>(comm.device().ordinal());
      at::accelerator::setDeviceIndex(index);
      gpt::train(comm, {torch::kCUDA, index}, text, settings, show);
    } catch (const std::exception& error) {
      comm.abort(error.what());
      throw;
    }
  };
  std::vector<std::future<void>> threads;
  for (const dp::Communicator& comm : connect_ranks(gpus))
    threads.push_back(std::async(std::launch::async, run_rank, comm));
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace

int main(int argc, char** argv) try {
  std::string path;
  std::vector<int> gpus;
  gpt::Settings settings;
  CLI::App app("Trains a small GPT on the bytes of a text file.");
  app.option_defaults()->always_capture_default();
  app.add_option("FILE", path, "The text, in UTF-8")->required();
  app.add_option("--steps", settings.steps)->check(CLI::Range(1, 1'000'000'000));
  app.add_option("--batch", settings.batch, "Passages in a step, of all ranks together")
      ->check(CLI::Range(1, 1'000'000));
  app.add_option("--layers", settings.layers)->check(CLI::Range(1, 1000));
  app.add_option("--gpus", gpus, "For threads, such as 0,1; by default all")->delimiter(',');
  app.add_option("--checkpoint", settings.checkpoint, "Go on from this file, and save to it");
  app.add_flag("--shard", settings.replica.shard, "Give each rank a share of the optimizer");
  app.add_flag("--bfloat16", settings.replica.send_bfloat16, "Send gradients as bfloat16");
  CLI11_PARSE(app, argc, argv);
  train_gpt(gpt::read_text(path), settings, gpus);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
