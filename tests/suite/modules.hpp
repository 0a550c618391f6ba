#pragma once

// Modules of several kinds, for the tests of dp::replicate.

#include <catch2/catch_test_macros.hpp>
#include <memory>
#include <vector>

#include "dp/replicate.hpp"
#include "support/rig.hpp"

namespace dp::test::replicate_cases {

/// One member of each kind.
struct Flat {
  Device device = Device::host();
  Tensor weight, weight_gradient;
  TensorView steps, absent;
  float* bias = nullptr;
  float* bias_gradient = nullptr;

  TensorView bias_view() const { return {bias, device, {7}}; }
  TensorView bias_gradient_view() const { return {bias_gradient, device, {7}}; }

  void visit_tensors(Visitor& visit) {
    visit.device(device);
    visit.parameter("weight", weight, weight_gradient);
    visit.parameter("bias", {bias, device, {7}}, {bias_gradient, device, {7}});
    visit.buffer("steps", steps);
    visit.buffer("absent", absent);
  }
};

/// Copies share their nodes.
struct Node {
  std::shared_ptr<Tensor> weight = std::make_shared<Tensor>();
};
inline void visit_tensors(Node& node, Visitor& visit) { visit.parameter("weight", *node.weight); }

/// Neither copyable nor movable.
struct Tree {
  Node embedding, head;
  std::unique_ptr<Node> block = std::make_unique<Node>();

  Tree() { head.weight = embedding.weight; }
  Tree(const Tree&) = delete;
  Tree& operator=(const Tree&) = delete;

  void visit_tensors(Visitor& visit) {
    visit.child("embedding", embedding);
    visit.child("block", *block);
    visit.child("head", head);
  }
};

struct Views {
  std::vector<TensorView> tensors;

  void visit_tensors(Visitor& visit) {
    for (std::size_t i = 0; i < tensors.size(); ++i)
      visit.buffer("t" + std::to_string(i), tensors[i]);
  }
};

/// Memory for modules, which lasts as long as this.
class Store {
 public:
  explicit Store(Rig& rig) : rig_(rig) {}

  Tensor tensor(Device device, const Shape& shape, DType dtype = DType::float32,
                const Strides& strides = {}) {
    buffers_.push_back(rig_.buffer(device, dtype, shape, {strides}));
    return {buffers_.back(), nullptr};
  }

  Flat flat(Device device) {
    Flat module;
    module.device = device;
    module.weight = tensor(device, {8, 16, 5, 5}, DType::float32, {400, 1, 80, 16});
    module.weight_gradient = tensor(device, {8, 16, 5, 5});
    module.steps = tensor(device, {}, DType::int64);
    module.bias = tensor(device, {7}).data<float>();
    module.bias_gradient = tensor(device, {7}).data<float>();
    return module;
  }

  void scramble() {
    for (const Buffer& buffer : buffers_)
      buffer.write(random_bytes(buffer.bytes(), rig_.next_seed()));
  }

  std::string damage() const {
    std::string all;
    for (const Buffer& buffer : buffers_) all += buffer.damage();
    return all;
  }

 private:
  Rig& rig_;
  std::vector<Buffer> buffers_;
};

inline std::string differ(Rig& rig, const TensorView& a, const TensorView& b) {
  return difference(rig.read(a), rig.read(b));
}

inline void check_synced(Rig& rig, const Flat& source, const Replicas<Flat>& replicas) {
  for (const Flat& replica : replicas) {
    CHECK(differ(rig, replica.weight, source.weight) == "");
    CHECK(differ(rig, replica.steps, source.steps) == "");
    CHECK(differ(rig, replica.bias_view(), source.bias_view()) == "");
  }
}

inline void check_gradients(Rig& rig, const Flat& source, Replicas<Flat>& replicas) {
  const DType dtype = DType::float32;
  for (const Reduction reduction :
       {Reduction::mean, Reduction::sum, Reduction::min, Reduction::product, Reduction::mean}) {
    CAPTURE(to_string(reduction));
    const auto inputs = [&](std::uint64_t elements) {
      return exact_inputs(dtype, reduction, elements, replicas.size(), rig.next_seed());
    };
    const std::vector<Bytes> weights = inputs(source.weight.elements());
    const std::vector<Bytes> biases = inputs(7);
    for (int rank = 0; rank < replicas.size(); ++rank) {
      rig.write(replicas[rank].weight_gradient, weights[rank]);
      rig.write(replicas[rank].bias_gradient_view(), biases[rank]);
    }
    replicas.reduce_gradients(reduction);
    // NCCL scales each term of a mean before it adds it, which rounds once per replica.
    const double roundings = reduction == Reduction::mean ? replicas.size() : 0;
    CHECK(difference(rig.read(source.weight_gradient), reduce(weights, dtype, reduction), dtype,
                     roundings) == "");
    CHECK(difference(rig.read(source.bias_gradient_view()), reduce(biases, dtype, reduction), dtype,
                     roundings) == "");
  }
}

}  // namespace dp::test::replicate_cases
