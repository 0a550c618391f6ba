#pragma once

// The names that the snippets of the LibTorch page leave to the reader.

#include <torch/data/example.h>
#include <torch/nn/cloneable.h>
#include <torch/optim/sgd.h>

#include <memory>
#include <vector>

namespace manual {

struct NetImpl : torch::nn::Cloneable<NetImpl> {
  void reset() override {}
  torch::Tensor forward(torch::Tensor input) { return input; }
};
TORCH_MODULE(Net);

struct PlainImpl : torch::nn::Module {
  explicit PlainImpl(int /*width*/) {}
};
TORCH_MODULE(Plain);

extern std::unique_ptr<std::vector<torch::data::Example<>>> loader;
extern torch::Tensor part;
extern std::int64_t samples;

torch::Tensor loss_of(const Net& model, std::int64_t sample);

// Apart, since a snippet also declares one of its own.
inline namespace given {
extern Net net;
extern Plain plain;
}  // namespace given

}  // namespace manual
