#include <dp/dp.hpp>
#include <iostream>

struct Model {
  dp::TensorView weight;
  void visit_tensors(dp::Visitor& visit) { visit.parameter("weight", weight); }
};

int main() try {
  std::vector<float> values(1024, 0.5F);
  Model model{{values.data(), dp::Device::host(), {32, 32}}};
  auto replicas = dp::replicate(model, dp::all_devices());  // replicas[i] is a Model on GPU i
  values[0] = 1;                                            // an optimizer step
  replicas.sync();
  std::cout << replicas.report();
} catch (const dp::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
