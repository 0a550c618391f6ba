// ResNet-50 through the adapter, beside LibTorch's own ways. Times are medians of wall time, with
// every GPU idle before and after.

#include <ATen/DeviceAccelerator.h>
#include <torch/nn/parallel/data_parallel.h>
#include <torch/optim/sgd.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <functional>
#include <iostream>
#include <vector>

#include "dp/devices.hpp"
#include "dp/torch.hpp"
#include "resnet.hpp"

namespace dp::bench {
namespace {

using Action = std::function<void()>;

/// Runs the actions in turn, so that a drift in clocks touches all alike. In milliseconds.
std::vector<double> medians(const std::vector<Action>& actions, int warm_ups, int rounds) {
  std::vector<std::vector<double>> times(actions.size());
  for (int round = -warm_ups; round < rounds; ++round) {
    for (std::size_t i = 0; i < actions.size(); ++i) {
      const auto start = std::chrono::steady_clock::now();
      actions[i]();
      for (c10::DeviceIndex gpu = 0; gpu < at::accelerator::deviceCount(); ++gpu) {
        at::accelerator::synchronizeDevice(gpu);
      }
      const std::chrono::duration<double, std::milli> time =
          std::chrono::steady_clock::now() - start;
      if (round >= 0) times[i].push_back(time.count());
    }
  }
  std::vector<double> middles;
  for (std::vector<double>& samples : times) {
    std::sort(samples.begin(), samples.end());
    middles.push_back(samples[samples.size() / 2]);
  }
  return middles;
}

void print_time(const char* what, double milliseconds) {
  std::printf("%-52s %10.3f ms\n", what, milliseconds);
}

void print_target(const char* what, double value, const char* target, bool met) {
  std::printf("  %-50s %10.3f     target %s: %s\n", what, value, target, met ? "met" : "MISSED");
}

void print_routes(const Report& report) {
  std::cout << "  last route: " << report.last_route << "; fallbacks: " << report.fallback_count
            << "\n\n";
}

class Trainer {
 public:
  Trainer(std::vector<torch::Device> gpus, std::int64_t batch, std::int64_t side, bool shallow)
      : gpus_(std::move(gpus)),
        images_(torch::randn({batch, 3, side, side}, gpus_.front())),
        labels_(torch::randint(1000, {batch}, torch::device(gpus_.front()).dtype(torch::kLong))),
        net_(resnet(shallow)) {
    net_->to(gpus_.front());
  }

  void compare_syncs() const {
    auto replicas = replicate(net_, gpus_);
    const double ours = medians({[&] { replicas.sync(); }}, 20, 200)[0];
    const double theirs = medians({[&] { nn::parallel::replicate(net_, gpus_); }}, 0, 3)[0];
    print_time("sync()", ours);
    print_time("torch::nn::parallel::replicate", theirs);
    print_target("sync() in ms", ours, "< 1", ours < 1);
    print_target("times as fast", theirs / ours, ">= 100", theirs >= 100 * ours);
    print_routes(replicas.report());
  }

  void compare_steps() {
    DataParallel model(net_, gpus_);
    const auto in_turn = [&] {
      std::vector<torch::Tensor> logits;
      for (const torch::Tensor& shard : images_.tensor_split(model->size())) {
        logits.push_back(net_->forward(shard));
      }
      return torch::cat(logits);
    };
    const std::vector<double> times =
        medians({step(in_turn), step([&] { return model(images_); })}, 3, 20);
    print_time("step, the shards in turn on one device", times[0]);
    print_time("step, dp::DataParallel", times[1]);
    print_target("dp over in turn", times[1] / times[0], "<= 1.25", times[1] <= 1.25 * times[0]);
    print_routes(model->report());
  }

  void time_data_parallel() {
    const Action theirs = step([&] { return nn::parallel::data_parallel(net_, images_, gpus_); });
    print_time("step, torch::nn::parallel::data_parallel", medians({theirs}, 0, 3)[0]);
  }

  void compare_one_device() {
    DataParallel model(net_, {gpus_.front()});
    const torch::Tensor shard = images_.tensor_split(static_cast<std::int64_t>(gpus_.size()))[0];
    const std::vector<double> times = medians(
        {step([&] { return net_->forward(shard); }), step([&] { return model(shard); })}, 3, 40);
    const double percent = 100 * (times[1] / times[0] - 1);
    print_time("step of one shard, the plain module", times[0]);
    print_time("step of one shard, dp::DataParallel on one device", times[1]);
    print_target("the wrapper's cost in %", percent, "<= 2", percent <= 2);
  }

  void watch_memory(int steps) {
    DataParallel model(net_, gpus_);
    const Action train = step([&] { return model(images_); });
    std::printf("%6s %14s %14s %14s %14s\n", "step", "tensors", "cached", "dp scratch", "resident");
    for (int done = 1; done <= steps; ++done) {
      train();
      if (done != 10 && done % 100 != 0) continue;
      long allocated = 0;
      long reserved = 0;
      for (c10::DeviceIndex gpu = 0; gpu < at::accelerator::deviceCount(); ++gpu) {
        const auto statistics = at::accelerator::getDeviceStats(gpu);
        allocated += statistics.requested_bytes[0].current;
        reserved += statistics.reserved_bytes[0].current;
      }
      long pages = 0;
      std::ifstream("/proc/self/statm") >> pages >> pages;
      std::printf("%6d %14ld %14ld %14lu %14ld\n", done, allocated, reserved,
                  model->report().scratch_bytes, pages * sysconf(_SC_PAGESIZE));
      std::fflush(stdout);
    }
    print_routes(model->report());
  }

 private:
  Action step(std::function<torch::Tensor()> forward) {
    return [this, forward = std::move(forward)] {
      optimizer_.zero_grad();
      const torch::Tensor logits = forward();
      at::cross_entropy_loss(logits, labels_.slice(0, 0, logits.size(0))).backward();
      optimizer_.step();
    };
  }

  std::vector<torch::Device> gpus_;
  torch::Tensor images_;
  torch::Tensor labels_;
  nn::Sequential net_;
  torch::optim::SGD optimizer_{net_->parameters(), torch::optim::SGDOptions(1e-3).momentum(0.9)};
};

}  // namespace
}  // namespace dp::bench

int main(int argc, char** argv) {
  CLI::App app("Times ResNet-50 on four devices. With fewer GPUs, they repeat.");
  std::int64_t batch = 128;
  std::int64_t side = 224;
  int memory_steps = 0;
  bool shallow = false;
  app.add_flag("--shallow", shallow, "Keep 4 of the network's 16 blocks");
  app.add_option("--batch", batch, "Images in a step")->check(CLI::Range(8, 65536));
  app.add_option("--side", side, "Pixels along an image's side")->check(CLI::Range(32, 4096));
  app.add_option("--memory", memory_steps, "Watch bytes in use over this many steps instead")
      ->check(CLI::Range(10, 1000000));
  CLI11_PARSE(app, argc, argv);
  try {
    const int count = dp::device_count();
    std::vector<torch::Device> gpus;
    for (int rank = 0; rank < 4; ++rank) gpus.emplace_back(torch::kCUDA, rank % count);
    std::cout << (shallow ? "ResNet-14" : "ResNet-50") << ", 4 replicas on " << std::min(count, 4)
              << " devices, " << batch << " images of " << side << " x " << side << ", float32\n\n";
    dp::bench::Trainer trainer(gpus, batch, side, shallow);
    if (memory_steps != 0) {
      trainer.watch_memory(memory_steps);
      return 0;
    }
    trainer.compare_syncs();
    trainer.compare_steps();
    trainer.compare_one_device();
    trainer.time_data_parallel();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
