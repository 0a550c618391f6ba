// Replicates a model, scatters a batch and gathers it, and checks every byte on the way.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include "common/resnet50.hpp"
#include "common/safetensors.hpp"
#include "demo/machine.hpp"
#include "dp/dp.hpp"
#include "dp/sim.hpp"

namespace dp::demo {
namespace {

struct Model {
  struct Parameter {
    std::string name;
    Tensor value;
  };
  std::vector<Parameter> parameters;

  void visit_tensors(Visitor& visit) {
    for (Parameter& parameter : parameters) visit.parameter(parameter.name, parameter.value);
  }
};

void print_step(const std::string& step, const Replicator& replicator) {
  const std::string route = replicator.report().last_route;
  std::cout << step << ": every byte right\n  route: " << (route.empty() ? "none" : route) << '\n';
}

void load(const Machine& machine, const examples::Weights& weights, Model& model) {
  for (std::size_t i = 0; i < weights.tensors.size(); ++i) {
    machine.upload(model.parameters[i].value, weights.tensors[i].view);
  }
}

void check_replicas(const Machine& machine, const examples::Weights& weights,
                    const Replicas<Model>& replicas) {
  for (const Model& replica : replicas) {
    for (std::size_t i = 0; i < weights.tensors.size(); ++i) {
      machine.check(weights.tensors[i].name, replica.parameters[i].value, weights.tensors[i].view);
    }
  }
}

void scatter_and_gather(const Machine& machine, Replicator& replicator, std::int64_t rows) {
  const Shape shape{rows, 3, 224, 224};
  const Tensor batch = Tensor::empty(Device::host(), DType::float32, shape, machine.backend());
  std::vector<float> pixels(batch.elements());
  const TensorView expected(pixels.data(), Device::host(), shape);
  examples::fill_with_noise(expected.data(), expected.bytes(), 1);
  machine.upload(batch, expected);

  const std::vector<Tensor> parts = replicator.scatter(batch);
  const Shape sizes = balanced_split(rows, replicator.size());
  std::int64_t row = 0;
  for (std::size_t rank = 0; rank < parts.size(); ++rank) {
    machine.check("the batch's part", parts[rank], expected.narrow(0, row, sizes[rank]));
    row += sizes[rank];
  }
  print_step("scatter " + to_string(shape) + " from the host as " + to_string(sizes), replicator);

  const Device first = machine.devices().front();
  machine.check("the gathered batch", replicator.gather(parts, first), expected);
  print_step("gather on " + to_string(first), replicator);
}

void run(const Machine& machine, examples::Weights& weights, std::int64_t rows, Options options) {
  const Device first = machine.devices().front();
  Model model;
  for (const auto& [name, view] : weights.tensors) {
    model.parameters.push_back({name, Tensor::empty_like(view, first, machine.backend())});
  }
  load(machine, weights, model);

  options.backend = machine.backend();
  Replicas<Model> replicas = replicate(model, machine.devices(), options);
  check_replicas(machine, weights, replicas);
  print_step("replicate from " + to_string(first), replicas.replicator());

  // Every byte changes, so none can be right by having been left alone.
  std::for_each(weights.data.get(), weights.data.get() + weights.bytes,
                [](std::byte& byte) { byte = ~byte; });
  load(machine, weights, model);
  replicas.sync();
  check_replicas(machine, weights, replicas);
  print_step("sync after the weights changed", replicas.replicator());

  scatter_and_gather(machine, replicas.replicator(), rows);
  std::cout << '\n' << replicas.report();
}

}  // namespace
}  // namespace dp::demo

int main(int argc, char** argv) try {
  std::string file;
  std::string preset;
  std::vector<std::string> faults;
  std::int64_t rows = 30;

  std::string fault_names;
  for (const dp::sim::FaultKind kind : dp::sim::fault_kinds()) {
    fault_names += (fault_names.empty() ? "" : ", ") + std::string(to_string(kind));
  }
  CLI::App app(
      "Replicates a model, scatters a batch, gathers it and checks every byte, on the GPUs "
      "present or else on a simulated machine. DP_* variables apply, such as "
      "DP_TRANSPORTS=staged.");
  app.add_option("weights", file, "A .safetensors file; by default, random ResNet-50 weights");
  app.add_option("--preset", preset, "Simulate this machine")
      ->transform(CLI::IsMember(dp::sim::preset_names(), CLI::ignore_case));
  app.add_option("--fault", faults,
                 "Simulate NAME[:A[-B]][@N], on GPU A or link A-B, from operation N. May be "
                 "repeated. Names: " +
                     fault_names)
      ->allow_extra_args(false);
  app.add_option("--batch", rows, "Images in the batch")
      ->check(CLI::Range(0, 4096))
      ->capture_default_str();
  CLI11_PARSE(app, argc, argv);

  std::cout << std::unitbuf;  // Keeps these lines in order with dp's warnings on stderr.
  const dp::Options options;
  const bool given = app.count("weights") != 0;
  dp::examples::Weights weights =
      given ? dp::examples::read_safetensors(file) : dp::examples::random_resnet50();
  const dp::demo::Machine machine(preset, faults);
  std::cout << "Model: " << (given ? file : "ResNet-50 with random weights") << ", "
            << weights.tensors.size() << " tensors, " << weights.bytes << " bytes\n";
  dp::demo::run(machine, weights, rows, options);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "dp_demo: " << error.what() << '\n';
  return 1;
}
