#pragma once

// One rank's training. It is the same for a thread and for a process.

#include <torch/optim/adamw.h>

#include <dp/torch.hpp>
#include <filesystem>
#include <functional>
#include <mutex>
#include <stdexcept>
#include <string>

#include "gpt_model.hpp"

namespace gpt {

struct Settings {
  std::uint64_t steps = 300;
  std::int64_t batch = 48;  ///< Of all ranks together. It is rounded up to a multiple of them.
  std::int64_t context = 128;
  std::int64_t width = 256;
  int layers = 4;
  std::string checkpoint;  ///< A file, or empty for none.
  std::uint64_t checkpoint_every = 100;
  dp::ReplicaOptions replica;
};

/// Called on every rank after each step, with the loss of the whole batch.
using Progress = std::function<void(const dp::Communicator&, std::uint64_t steps, double loss)>;

/// This rank's rows of a step's batch. Each epoch takes the text's passages in another order.
inline torch::Tensor batch_for(const std::string& text, const Settings& settings,
                               std::uint64_t step, const dp::Communicator& comm) {
  const std::int64_t rows = (settings.batch + comm.size() - 1) / comm.size();
  const std::int64_t length = settings.context + 1;
  const std::int64_t passages = static_cast<std::int64_t>(text.size()) / length;
  const std::uint64_t steps_per_epoch = passages / (rows * comm.size());
  if (steps_per_epoch == 0) {
    throw std::runtime_error("the text has " + std::to_string(text.size()) +
                             " bytes, and one batch takes " +
                             std::to_string(rows * comm.size() * length));
  }
  const std::vector<std::int64_t> share = dp::share_of(passages, comm, step / steps_per_epoch);
  std::string bytes;
  for (std::int64_t row = 0; row < rows; ++row)
    bytes.append(text, share[step % steps_per_epoch * rows + row] * length, length);
  return torch::from_blob(bytes.data(), {rows, length}, torch::kByte).to(torch::kLong);
}

inline void save(const std::string& path, std::uint64_t steps, const Model& model,
                 dp::TorchReplica& replica, torch::optim::Optimizer& optimizer) {
  torch::serialize::OutputArchive archive;
  replica.save(optimizer, archive, /*root=*/0);
  if (replica.communicator().rank() != 0) return;
  model.save(archive);
  archive.write("steps", static_cast<std::int64_t>(steps));
  // A rank that dies while it writes leaves the earlier checkpoint whole.
  archive.save_to(path + ".new");
  std::filesystem::rename(path + ".new", path);
}

/// Returns the steps that had been made.
inline std::uint64_t load(const std::string& path, Model& model, dp::TorchReplica& replica,
                          torch::optim::Optimizer& optimizer) {
  torch::serialize::InputArchive archive;
  archive.load_from(path, model.embedding.device());
  model.load(archive);
  replica.sync();
  replica.load(optimizer, archive);
  c10::IValue steps;
  archive.read("steps", steps);
  return steps.toInt();
}

/// The tensors lie on `device`, which is the Communicator's.
inline std::shared_ptr<Model> train(const dp::Communicator& comm, torch::Device device,
                                    const std::string& text, const Settings& settings,
                                    const Progress& progress) {
  // Threads share LibTorch's random numbers.
  static std::mutex seeding;
  std::unique_lock lock(seeding);
  torch::manual_seed(1);
  auto model = std::make_shared<Model>(settings.context, settings.width, settings.layers);
  lock.unlock();
  model->to(device);

  dp::TorchReplica replica = dp::replicate(model, comm, settings.replica);
  torch::optim::AdamW optimizer(replica.parameters(), 1e-3);
  const std::string& path = settings.checkpoint;
  // Rank 0 answers for all, since a slower rank could find the file that it is about to save.
  const bool resumes = comm.host_all_gather(std::filesystem::exists(path) ? 1 : 0)[0] != 0;
  std::uint64_t steps = resumes ? load(path, *model, replica, optimizer) : 0;
  while (steps < settings.steps) {
    const dp::Communicator& ranks = replica.communicator();
    try {
      if (!path.empty() && steps % settings.checkpoint_every == 0)
        save(path, steps, *model, replica, optimizer);
      optimizer.zero_grad();
      const torch::Tensor loss = model->loss(batch_for(text, settings, steps, ranks).to(device));
      loss.backward();
      replica.clip_gradients(1.0);
      replica.step(optimizer);
      ++steps;
      progress(ranks, steps, ranks.host_all_reduce(loss.item<double>(), dp::Reduction::mean));
    } catch (const dp::RankLost&) {
      const std::optional<std::uint64_t> made = replica.shrink(steps, {&optimizer});
      if (!made && !std::filesystem::exists(path)) throw;
      steps = made ? *made : load(path, *model, replica, optimizer);
    }
  }
  replica.check_drift();
  if (!path.empty()) save(path, steps, *model, replica, optimizer);
  return model;
}

}  // namespace gpt
