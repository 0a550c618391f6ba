#pragma once

// A small GPT whose tokens are bytes. Nothing here knows of dp.

#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <cstdint>
#include <vector>

namespace gpt {

namespace nn = torch::nn;

struct Block : nn::Module {
  static constexpr std::int64_t head_width = 16;

  explicit Block(std::int64_t width)
      : first_norm(register_module("first_norm", nn::LayerNorm(std::vector{width}))),
        attend(
            register_module("attend", nn::Linear(nn::LinearOptions(width, 3 * width).bias(false)))),
        mix(register_module("mix", nn::Linear(width, width))),
        second_norm(register_module("second_norm", nn::LayerNorm(std::vector{width}))),
        up(register_module("up", nn::Linear(width, 4 * width))),
        down(register_module("down", nn::Linear(4 * width, width))) {}

  /// Takes and gives [rows, tokens, width].
  torch::Tensor forward(torch::Tensor x) {
    const std::vector<torch::Tensor> heads = attend(first_norm(x))
                                                 .view({x.size(0), x.size(1), -1, head_width})
                                                 .transpose(1, 2)
                                                 .chunk(3, 1);
    const torch::Tensor seen = torch::scaled_dot_product_attention(heads[0], heads[1], heads[2], {},
                                                                   0, /*is_causal=*/true);
    x = x + mix(seen.transpose(1, 2).flatten(2));
    return x + down(torch::gelu(up(second_norm(x))));
  }

  nn::LayerNorm first_norm;
  nn::Linear attend;
  nn::Linear mix;
  nn::LayerNorm second_norm;
  nn::Linear up;
  nn::Linear down;
};

struct Model : nn::Module {
  /// The width is a multiple of Block::head_width.
  Model(std::int64_t context, std::int64_t width, int layers)
      : embedding(register_parameter("embedding", 0.02 * torch::randn({256, width}))),
        positions(register_parameter("positions", 0.02 * torch::randn({context, width}))),
        blocks(register_module("blocks", nn::Sequential())) {
    for (int layer = 0; layer < layers; ++layer) blocks->push_back(Block(width));
    blocks->push_back(nn::LayerNorm(std::vector{width}));
  }

  /// The mean loss of predicting each token of [rows, context + 1] from those before it.
  torch::Tensor loss(const torch::Tensor& tokens) {
    const torch::Tensor x = torch::embedding(embedding, tokens.slice(1, 0, -1)) + positions;
    const torch::Tensor logits = torch::linear(blocks->forward(x), embedding);
    return torch::cross_entropy_loss(logits.flatten(0, 1), tokens.slice(1, 1).flatten());
  }

  torch::Tensor embedding;  ///< Also the output's weights.
  torch::Tensor positions;
  nn::Sequential blocks;
};

}  // namespace gpt
