#include <torch/nn/modules/linear.h>

#include <dp/dp.hpp>
#include <dp/torch.hpp>
#include <iostream>

int main() {
  try {
    dp::DataParallel model(torch::nn::Linear(4, 2), {0, 0});
    return model(torch::ones({3, 4})).size(0) == 3 ? 0 : 1;
  } catch (const dp::NoDevice& error) {
    std::cout << "The adapter links, and cannot run here: " << error.what() << '\n';
  }
  return 0;
}
