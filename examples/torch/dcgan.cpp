// Trains a DCGAN on every GPU, on generated pictures of coloured discs.

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include <dp/devices.hpp>
#include <dp/torch.hpp>
#include <iostream>

namespace {

namespace nn = torch::nn;

constexpr int steps = 60;
constexpr std::int64_t batch = 128;
constexpr std::int64_t noise_size = 100;

nn::Sequential make_generator() {
  nn::Sequential net;
  std::int64_t in = noise_size;
  for (const std::int64_t out : {512, 256, 128, 64, 3}) {
    auto options = nn::ConvTranspose2dOptions(in, out, 4).bias(false);
    if (in != noise_size) options.stride(2).padding(1);
    net->push_back(nn::ConvTranspose2d(options));
    if (out != 3) net->extend(*nn::Sequential(nn::BatchNorm2d(out), nn::ReLU()));
    in = out;
  }
  net->push_back(nn::Tanh());
  return net;
}

nn::Sequential make_discriminator() {
  nn::Sequential net;
  std::int64_t in = 3;
  for (const std::int64_t out : {64, 128, 256, 512}) {
    net->push_back(nn::Conv2d(nn::Conv2dOptions(in, out, 4).stride(2).padding(1).bias(false)));
    if (in != 3) net->push_back(nn::BatchNorm2d(out));
    net->push_back(nn::LeakyReLU(nn::LeakyReLUOptions().negative_slope(0.2)));
    in = out;
  }
  net->push_back(nn::Conv2d(nn::Conv2dOptions(in, 1, 4).bias(false)));
  net->push_back(nn::Flatten());
  return net;
}

nn::Sequential initialised(nn::Sequential net, torch::Device device) {
  const torch::NoGradGuard no_grad;
  for (const torch::Tensor& weight : net->parameters()) {
    if (weight.dim() == 4) weight.normal_(0, 0.02);
  }
  net->to(device);
  return net;
}

/// [batch, 3, 64, 64], from -1 to 1.
torch::Tensor draw_discs(torch::Device device) {
  const torch::Tensor axis = torch::linspace(-1, 1, 64, device);
  const torch::Tensor centre = torch::rand({2, batch, 1, 1, 1}, device) - 0.5;
  const torch::Tensor distance = torch::hypot(axis - centre[0], axis.unsqueeze(1) - centre[1]);
  return torch::sigmoid((0.4 - distance) * 30) * torch::rand({batch, 3, 1, 1}, device) * 2 - 1;
}

torch::Tensor loss_against(const torch::Tensor& logits, double label) {
  return torch::binary_cross_entropy_with_logits(logits, torch::full_like(logits, label));
}

void train() {
  const dp::DeviceList gpus = dp::all_devices();
  const torch::Device device(torch::kCUDA, 0);
  torch::manual_seed(1);

  // On one GPU these two lines would say nn::Sequential. Nothing else would change.
  dp::DataParallel generator(initialised(make_generator(), device), gpus);
  dp::DataParallel discriminator(initialised(make_discriminator(), device), gpus);

  const auto settings = torch::optim::AdamOptions(2e-4).betas({0.5, 0.999});
  torch::optim::Adam generator_optimizer(generator->parameters(), settings);
  torch::optim::Adam discriminator_optimizer(discriminator->parameters(), settings);

  for (int step = 1; step <= steps; ++step) {
    const torch::Tensor fake = generator->forward(torch::randn({batch, noise_size, 1, 1}, device));

    discriminator_optimizer.zero_grad();
    const torch::Tensor discriminator_loss =
        loss_against(discriminator->forward(draw_discs(device)), 1) +
        loss_against(discriminator->forward(fake.detach()), 0);
    discriminator_loss.backward();
    discriminator_optimizer.step();

    generator_optimizer.zero_grad();
    const torch::Tensor generator_loss = loss_against(discriminator->forward(fake), 1);
    generator_loss.backward();
    generator_optimizer.step();

    if (step % 10 != 0) continue;
    std::cout << "step " << step << ": discriminator loss " << discriminator_loss.item<float>()
              << ", generator loss " << generator_loss.item<float>() << '\n';
  }
  std::cout << "\nThe generator's transfers:\n" << generator->report();
}

}  // namespace

int main() {
  try {
    train();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
