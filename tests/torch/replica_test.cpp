// dp::replicate(module, communicator), with a thread for each rank.

#include <torch/csrc/autograd/custom_function.h>
#include <torch/optim.h>

#include <catch2/generators/catch_generators.hpp>
#include <sstream>

#include "../support/waiting.hpp"
#include "networks.hpp"
#include "torch_ranks.hpp"

namespace dp::test {
namespace {

/// It has tied, frozen, complex and float64 parameters, one in another order in memory, one that
/// only row 1 uses and one that nothing does.
struct Mixed : nn::Module {
  Mixed() { frozen->weight.requires_grad_(false); }

  /// Of the rows `first`, `first + stride` and so on of 12.
  at::Tensor loss(int step, int first, int stride) {
    at::Tensor sum;
    for (int row = first; row < 12; row += stride) {
      const at::Tensor input = (torch::arange(9.0) * (row + 1) + step).sin().to(turned.device());
      at::Tensor x = again(frozen(tied(input)).tanh()).matmul(turned);
      if (row == 1) x = rare(x);
      const at::Tensor own =
          (x.to(at::kDouble) * wide).square().mean() + (phase * x[0]).abs().sum();
      sum = sum.defined() ? sum + own : own;
    }
    return sum * stride / 12;
  }

  nn::Linear tied = register_module("tied", nn::Linear(9, 9));
  nn::Linear again = register_module("again", tied);
  nn::Linear frozen = register_module("frozen", nn::Linear(9, 9));
  at::Tensor turned = register_parameter("turned", torch::randn({30, 9}).t());
  nn::Linear rare = register_module("rare", nn::Linear(30, 30));
  nn::Linear unused = register_module("unused", nn::Linear(2, 2));
  at::Tensor wide = register_parameter("wide", torch::randn({30}, at::kDouble));
  at::Tensor phase = register_parameter("phase", torch::randn({3}, at::kComplexFloat));
  at::Tensor count = register_buffer("count", torch::randn({1}));
};

/// One for each rank, with values of its own, and then a copy of the first for one device.
std::vector<std::shared_ptr<Mixed>> mixed_modules(const TorchRig& rig) {
  std::vector<std::shared_ptr<Mixed>> all;
  const int ranks = static_cast<int>(rig.gpus().size());
  for (int rank = 0; rank <= ranks; ++rank) {
    torch::manual_seed(rank % ranks);
    all.push_back(std::make_shared<Mixed>());
    all.back()->to(rig.gpu(rank % ranks));
  }
  return all;
}

/// Each once, as the replica gives them.
Tensors distinct_parameters(const nn::Module& module) {
  Tensors all;
  for (const at::Tensor& each : module.parameters()) {
    if (std::none_of(all.begin(), all.end(), [&](const at::Tensor& a) { return a.is_same(each); }))
      all.push_back(each);
  }
  return all;
}

/// Its decay would move a parameter that got zeros in place of no gradient.
torch::optim::SGD decaying(const Tensors& parameters) {
  return torch::optim::SGD(parameters,
                           torch::optim::SGDOptions(0.02).momentum(0.9).weight_decay(0.1));
}

double clip_alone(const Tensors& parameters, double most) {
  double squares = 0;
  for (const at::Tensor& each : parameters)
    squares += each.grad().defined() ? each.grad().abs().square().sum().item<double>() : 0;
  for (const at::Tensor& each : parameters) {
    if (each.grad().defined()) each.grad().mul_(std::min(1.0, most / std::sqrt(squares)));
  }
  return std::sqrt(squares);
}

TEST_CASE("Ranks train as one device does, however they reduce", "[replica]") {
  const int mode = GENERATE(0, 1, 2, 3);
  const std::string fault = GENERATE("", "peer-corrupt:0-1");
  CAPTURE(mode, fault);
  TorchRig rig;
  if (!fault.empty() && !rig.machine()) SKIP("On a GPU, the plain trainer has the faults.");
  const int steps = rig.machine() ? 4 : 50;
  const auto modules = mixed_modules(rig);
  std::vector<std::vector<double>> norms(5);
  std::uint64_t fallbacks = 0;
  on_ranks(rig, [&](const Communicator& comm, c10::Device) {
    Mixed& module = *modules[comm.rank()];
    TorchReplica replica = replicate(module, comm, {512, mode % 2 == 0, mode >= 2});
    torch::optim::SGD optimizer = decaying(replica.parameters());
    for (int step = 0; step < steps; ++step) {
      // Each way of clearing gradients takes a turn.
      step % 4 == 2 ? module.zero_grad() : optimizer.zero_grad(step % 4 != 3);
      if (step == 2 && comm.rank() == 0 && !fault.empty())
        module.turned.register_hook([&](const at::Tensor&) { rig.start_fault(fault.c_str()); });
      module.loss(step, comm.rank(), 4).backward();
      norms[comm.rank()].push_back(replica.clip_gradients(1));
      replica.step(optimizer);
    }
    replica.check_drift();
    if (comm.rank() == 0) fallbacks = comm.report().fallback_count;
  });
  Mixed& alone = *modules.back();
  torch::optim::SGD optimizer = decaying(distinct_parameters(alone));
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    alone.loss(step, 0, 1).backward();
    CHECK(std::abs(clip_alone(distinct_parameters(alone), 1) / norms[0].at(step) - 1) < 1e-3);
    optimizer.step();
  }
  CHECK(norms[0][0] > 1);
  CHECK((fallbacks != 0) == !fault.empty());
  for (int rank = 0; rank < 4; ++rank) {
    CHECK(norms[rank] == norms[0]);
    CHECK((mode >= 2 ? value_differences(*modules[rank], alone, 1e-4)
                     : differences(*modules[rank], alone, 1e-4)) == "");
    CHECK(alike(modules[rank]->count, alone.count, 0));
  }
}

TEST_CASE("Backward passes accumulate, and a rank may have none", "[replica]") {
  const bool shard = GENERATE(false, true);
  const int clearing = GENERATE(0, 1, 2);
  CAPTURE(shard, clearing);
  const auto clear = [&](nn::Module& module, torch::optim::Optimizer& optimizer) {
    if (clearing < 2) return clearing == 0 ? optimizer.zero_grad() : module.zero_grad();
    for (const at::Tensor& each : optimizer.param_groups()[0].params()) {
      if (each.grad().defined()) each.grad().data().zero_();
    }
  };
  TorchRig rig(2);
  const auto modules = mixed_modules(rig);
  std::uint64_t while_accumulating = 1;
  on_ranks(rig, [&](const Communicator& comm, c10::Device) {
    Mixed& module = *modules[comm.rank()];
    TorchReplica replica = replicate(module, comm, {512, true, shard});
    torch::optim::SGD optimizer = decaying(replica.parameters());
    for (int step = 0; step < 4; ++step) {
      clear(module, optimizer);
      // Steps 0 and 1 have two passes on each rank. In 2 rank 1 has only the first, and in 3 none.
      const bool idle = comm.rank() == 1 && step >= 2;
      const std::uint64_t before = comm.report().operations;
      replica.set_accumulating(step != 1);
      if (!idle || step == 2) module.loss(step, comm.rank(), 4).backward();
      if (step == 0 && comm.rank() == 0) while_accumulating = comm.report().operations - before;
      replica.set_accumulating(false);
      if (!idle) module.loss(step, comm.rank() + 2, 4).backward();
      replica.step(optimizer);
    }
  });
  CHECK(while_accumulating == 0);
  Mixed& alone = *modules.back();
  torch::optim::SGD optimizer = decaying(distinct_parameters(alone));
  const std::vector<std::vector<int>> passes{{0, 1, 2, 3}, {0, 1, 2, 3}, {0, 1, 2}, {0, 2}};
  for (int step = 0; step < 4; ++step) {
    clear(alone, optimizer);
    // With sharding, a step drops the gradients.
    if (shard) optimizer.zero_grad();
    for (const int first : passes[step]) (alone.loss(step, first, 4) / 2).backward();
    optimizer.step();
  }
  for (int rank = 0; rank < 2; ++rank) CHECK(value_differences(*modules[rank], alone, 1e-4) == "");
}

struct WithoutGradient : torch::autograd::Function<WithoutGradient> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& x) {
    return x.sum();
  }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/, const Tensors& /*given*/) {
    return {at::Tensor()};
  }
};

TEST_CASE("A function may give a parameter no gradient", "[replica]") {
  TorchRig rig(1);
  nn::Linear layer = seeded([] { return nn::Linear(2, 2); }, rig.gpu(0));
  on_ranks(rig, [&](const Communicator& comm, c10::Device) {
    const TorchReplica replica = replicate(layer, comm);
    (WithoutGradient::apply(layer->weight) + layer->bias.sum()).backward();
  });
  CHECK_FALSE(layer->weight.grad().defined());
  CHECK(alike(layer->bias.grad(), torch::ones({2})));
}

TEST_CASE("Buckets leave while backward still runs", "[replica]") {
  const bool overlap = GENERATE(false, true);
  TorchRig rig(1);
  nn::Sequential net = seeded(perceptron, rig.gpu(0));
  std::uint64_t early = 0;
  on_ranks(rig, [&](const Communicator& comm, c10::Device device) {
    const TorchReplica replica = replicate(net, comm, {256, overlap});
    for (int step = 0; step < 2; ++step) {
      const std::uint64_t before = comm.report().operations;
      const at::Tensor hidden = net[0]->as<nn::Linear>()->forward(random_on(device, {2, 5}));
      hidden.register_hook([&](const at::Tensor&) {
        comm.synchronize();
        early = comm.report().operations - before;
      });
      net[2]->as<nn::Linear>()->forward(hidden).sum().backward();
    }
  });
  CHECK(early == (overlap ? 2U : 0U));
}

TEST_CASE("A sharded optimizer's checkpoint loads on other ranks, and without dp", "[replica]") {
  namespace optim = torch::optim;
  using Make = std::function<std::unique_ptr<optim::Optimizer>(const Tensors&)>;
  const std::vector<Make> makers{
      [](const Tensors& all) {
        return std::make_unique<optim::SGD>(all, optim::SGDOptions(0.01).momentum(0.9));
      },
      [](const Tensors& all) {
        return std::make_unique<optim::Adam>(all, optim::AdamOptions().amsgrad(true));
      },
      [](const Tensors& all) { return std::make_unique<optim::AdamW>(all); },
      [](const Tensors& all) {
        return std::make_unique<optim::RMSprop>(
            all, optim::RMSpropOptions(1e-3).centered(true).momentum(0.5));
      },
      [](const Tensors& all) { return std::make_unique<optim::Adagrad>(all); }};
  const Make& make = makers[GENERATE(0, 1, 2, 3, 4)];
  const auto without_complex = [](const TorchRig& rig) {
    auto modules = mixed_modules(rig);
    for (const auto& module : modules) module->phase.requires_grad_(false);
    return modules;
  };
  std::string saved;
  const auto open = [&](c10::Device device) {
    torch::serialize::InputArchive archive;
    archive.load_from(saved.data(), saved.size(), device);
    return archive;
  };
  // Trains from step `from` to step `to`, and gives rank 0's module.
  const auto train = [&](int ranks, bool shard, int from, int to) {
    const TorchRig rig(ranks);
    const auto modules = without_complex(rig);
    on_ranks(rig, [&](const Communicator& comm, c10::Device device) {
      Mixed& module = *modules[comm.rank()];
      TorchReplica replica = replicate(module, comm, {2048, true, shard});
      const auto optimizer = make(replica.parameters());
      if (from != 0) {
        torch::serialize::InputArchive archive = open(device);
        if (comm.rank() == 1) module.load(archive);
        replica.sync(1);
        replica.load(*optimizer, archive);
      }
      for (int step = from; step < to; ++step) {
        optimizer->zero_grad();
        module.loss(step, comm.rank(), ranks).backward();
        replica.step(*optimizer);
        if (step != 1) continue;
        torch::serialize::OutputArchive archive;
        replica.save(*optimizer, archive, 0);
        if (comm.rank() != 0) continue;
        module.save(archive);
        std::ostringstream bytes;
        archive.save_to(bytes);
        saved = bytes.str();
      }
    });
    modules[0]->to(at::kCPU);
    return modules[0];
  };
  const auto four = train(4, true, 0, 3);
  CHECK(value_differences(*train(3, true, 2, 3), *four, 1e-5) == "");
  CHECK(value_differences(*train(2, false, 2, 3), *four, 1e-5) == "");

  Mixed alone;
  alone.phase.requires_grad_(false);
  const auto optimizer = make(distinct_parameters(alone));
  torch::serialize::InputArchive archive = open(at::kCPU);
  alone.load(archive);
  optimizer->load(archive);
  alone.loss(2, 0, 1).backward();
  optimizer->step();
  CHECK(value_differences(alone, *four, 1e-5) == "");
}

TEST_CASE("A TorchReplica refuses what would train on wrong bytes", "[replica]") {
  TorchRig rig(1);
  const auto refusal = [&](const std::function<void(Mixed&, const Communicator&)>& body) {
    const auto modules = mixed_modules(rig);
    try {
      on_ranks(rig, [&](const Communicator& comm, c10::Device) { body(*modules[0], comm); });
    } catch (const InvalidArgument& error) {
      // The hooks have gone with the replica.
      modules[0]->to(rig.gpu(0));
      modules[0]->loss(0, 0, 1).backward();
      return std::string(error.what());
    }
    return std::string("no error");
  };
  CHECK_THAT(refusal([](Mixed& module, const Communicator& comm) {
               module.to(at::kCPU);
               static_cast<void>(replicate(module, comm));
             }),
             ContainsSubstring("module.turned is on the host"));
  CHECK_THAT(refusal([](Mixed& module, const Communicator& comm) {
               const TorchReplica first = replicate(module, comm);
               static_cast<void>(replicate(module, comm));
             }),
             ContainsSubstring("Destroy that first"));
  CHECK_THAT(refusal([](Mixed& module, const Communicator& comm) {
               const TorchReplica replica = replicate(module, comm);
               module.frozen->weight.requires_grad_();
               module.loss(0, 0, 1).backward();
             }),
             ContainsSubstring("module.frozen.weight was frozen"));
  CHECK_THAT(refusal([](Mixed& module, const Communicator& comm) {
               const TorchReplica replica = replicate(module, comm);
               module.rare->bias = module.rare->bias.detach().clone().requires_grad_();
               module.loss(0, 0, 1).backward();
             }),
             ContainsSubstring("has other tensors"));
  CHECK_THAT(refusal([](Mixed& module, const Communicator& comm) {
               TorchReplica replica = replicate(module, comm, {512, true, true});
               torch::optim::SGD optimizer = decaying(distinct_parameters(module));
               replica.step(optimizer);
             }),
             ContainsSubstring("Give it the replica's parameters()"));
  CHECK_THAT(refusal([](Mixed& module, const Communicator& comm) {
               TorchReplica replica = replicate(module, comm);
               replica.set_accumulating(true);
               replica.clip_gradients(1);
             }),
             ContainsSubstring("is accumulating"));
  for (const bool skipping : {false, true}) {
    CHECK_THAT(refusal([&](Mixed& module, const Communicator& comm) {
                 TorchReplica replica = replicate(module, comm, {64});
                 module.loss(0, 0, 1).backward();
                 const unsigned hook = module.tied->weight.register_hook(
                     [](const at::Tensor&) { throw std::runtime_error("out of memory"); });
                 try {
                   module.loss(0, 0, 1).backward();
                 } catch (const std::runtime_error&) {
                   module.tied->weight.remove_hook(hook);
                   module.zero_grad();
                 }
                 skipping ? void(replica.clip_gradients(1)) : module.loss(0, 0, 1).backward();
               }),
               ContainsSubstring("earlier backward pass has gradients in flight"));
  }
}

TEST_CASE("DataParallel sums a bucket while backward still runs", "[replica]") {
  TorchRig rig(2);
  rig.options.bucket_bytes = 4 << 10;
  const auto make = [] { return nn::Sequential(nn::Linear(32, 32), nn::Linear(32, 32)); };
  DataParallel model(seeded(make, rig.gpu(0)), rig.gpus(), rig.options);
  nn::Sequential alone = seeded(make, rig.gpu(0));
  const at::Tensor input = random_on(rig.gpu(0), {4, 32});
  for (int step = 0; step < 2; ++step) {
    std::uint64_t before = 0;
    std::atomic<bool> overlapped{false};
    const at::Tensor output = model->run(
        [&](nn::SequentialImpl& net, const at::Tensor& part) {
          const at::Tensor hidden = net[0]->as<nn::Linear>()->forward(part);
          // The gather's backward is one operation, and the last layer's buckets are the next. Only
          // the source's GPU starts them, so it is the other that waits here.
          if (step == 1 && rig.distinct() && part.device() == rig.gpu(1)) {
            hidden.register_hook([&](const at::Tensor&) {
              overlapped = eventually([&] { return model->report().operations > before + 1; });
            });
          }
          return net[1]->as<nn::Linear>()->forward(hidden);
        },
        input);
    before = model->report().operations;
    output.square().sum().backward();
    alone->forward(input).square().sum().backward();
    CHECK(overlapped == (step == 1 && rig.distinct()));
    CHECK(differences(*model, *alone, 1e-4) == "");
  }
}

}  // namespace
}  // namespace dp::test
