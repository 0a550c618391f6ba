#include <dp/replicator.hpp>
#include <future>

#include "model.hpp"

static dp::TensorList views(const Gpu& gpu, float* Layer::*member) {
  dp::TensorList list;
  for (const Layer& l : gpu.layers) list.emplace_back(gsl::span(l.*member, l.count), gpu.device);
  return list;
}

void one_thread_with_dp(const std::vector<Gpu>& gpus, const std::vector<int>& devices, int steps) {
  dp::Replicator r(devices);
  dp::TensorLists weights;
  dp::TensorLists gradients;
  dp::Streams streams;
  for (const Gpu& gpu : gpus) {
    weights.push_back(views(gpu, &Layer::weights));
    gradients.push_back(views(gpu, &Layer::gradients));
    streams.push_back(gpu.stream);
  }

  r.broadcast(weights[0], weights, streams);

  const dp::Operation sum = r.prepare_all_reduce(gradients);
  for (int step = 0; step < steps; ++step) {
    for (int i = 0; i < r.size(); ++i) backward(gpus[i], i, step);
    sum.run(streams);
  }
}

static void train(const dp::Rank& rank, const Gpu& gpu, int steps) {
  rank.broadcast(views(gpu, &Layer::weights), 0, gpu.stream);

  const dp::TensorList gradients = views(gpu, &Layer::gradients);
  for (int step = 0; step < steps; ++step) {
    backward(gpu, rank.index(), step);
    rank.all_reduce(gradients, gpu.stream);
  }
}

void threads_with_dp(const std::vector<Gpu>& gpus, const std::vector<int>& devices, int steps) {
  const dp::Replicator r(devices);
  std::vector<std::future<void>> threads(r.size());
  for (int i = 0; i < r.size(); ++i) {
    threads[i] = std::async(std::launch::async, [&, i] { train(r.rank(i), gpus[i], steps); });
  }
  for (std::future<void>& thread : threads) thread.get();
}
