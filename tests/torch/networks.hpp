#pragma once

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/transformerlayer.h>

namespace dp::test {

namespace nn = torch::nn;

/// [rows, 5] to [rows, 3].
inline nn::Sequential perceptron() {
  return nn::Sequential(nn::Linear(5, 7), nn::Tanh(), nn::Linear(7, 3));
}

/// [rows, 3, 8, 8] to [rows, 4].
inline nn::Sequential convolutional(bool batch_norm) {
  nn::Sequential net(nn::Conv2d(nn::Conv2dOptions(3, 6, 3).bias(!batch_norm)));
  if (batch_norm) net->push_back(nn::BatchNorm2d(6));
  net->extend(*nn::Sequential(nn::Tanh(), nn::Conv2d(6, 8, 3), nn::Tanh(), nn::Flatten(),
                              nn::Linear(128, 4)));
  return net;
}

/// Tokens [rows, 6] to logits [rows, 11, 6]. Its head is tied to its embedding.
struct LanguageModelImpl : nn::Cloneable<LanguageModelImpl> {
  LanguageModelImpl() { LanguageModelImpl::reset(); }

  void reset() override {
    embedding = register_module("embedding", nn::Embedding(11, 16));
    positions = register_parameter("positions", torch::randn({6, 16}));
    layer = register_module("layer",
                            nn::TransformerEncoderLayer(nn::TransformerEncoderLayerOptions(16, 2)
                                                            .dim_feedforward(32)
                                                            .activation(torch::kGELU)
                                                            .dropout(0)));
    head = register_module("head", nn::Linear(16, 11));
    head->weight = embedding->weight;
  }

  at::Tensor forward(const at::Tensor& tokens, const at::Tensor& mask) {
    return head(layer((embedding(tokens) + positions).transpose(0, 1), mask)).permute({1, 2, 0});
  }

  nn::Embedding embedding = nullptr;
  at::Tensor positions;
  nn::TransformerEncoderLayer layer = nullptr;
  nn::Linear head = nullptr;
};
TORCH_MODULE(LanguageModel);

/// Not Cloneable, and with the parts that make replication hard.
struct OddImpl : nn::Module {
  at::Tensor forward(const at::Tensor& x) { return again(first(x).tanh()) * scale + shift; }

  nn::Linear first = register_module("first", nn::Linear(5, 5));
  nn::Linear again = register_module("again", first);
  nn::Linear spare = register_module("spare", nn::Linear(5, 5));
  at::Tensor scale = register_parameter("scale", torch::randn({5}), /*requires_grad=*/false);
  at::Tensor shift = register_buffer("shift", torch::randn({5}));
  at::Tensor nothing = register_buffer("nothing", torch::empty({0, 3}));
};
TORCH_MODULE(Odd);

inline Odd odd() { return {}; }

}  // namespace dp::test
