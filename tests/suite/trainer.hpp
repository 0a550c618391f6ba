#pragma once

// A small trainer on dp::Replica, for any rig. The host does its arithmetic: each sample pulls
// every weight towards a target of its own, and the optimizer is SGD with momentum.

#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "dp/replicate.hpp"
#include "support/platform.hpp"

namespace dp::test {

using Numbers = std::vector<double>;
/// By layer.
using Weights = std::vector<Numbers>;

struct TrainedLayer {
  const char* name;
  DType dtype;
  std::int64_t rows;
  std::int64_t columns;

  std::size_t elements() const { return rows * columns; }
};

/// With buckets of 2 KiB, the first is cut and others share one. Only sample 1 uses "rare".
inline constexpr std::array<TrainedLayer, 6> trained_layers{{{"embedding", DType::float32, 37, 41},
                                                             {"bias", DType::float32, 1, 3},
                                                             {"wide", DType::float64, 9, 11},
                                                             {"rare", DType::float32, 20, 21},
                                                             {"inner", DType::float32, 10, 13},
                                                             {"outer", DType::float32, 7, 29}}};
inline constexpr std::size_t rare_layer = 3;
inline constexpr int global_batch = 12;
inline constexpr double max_gradient_norm = 20;

inline Numbers initial_weights(std::size_t layer, int rank) {
  Numbers numbers(trained_layers.at(layer).elements());
  for (std::size_t i = 0; i < numbers.size(); ++i)
    numbers[i] = static_cast<double>((i * 7 + layer) % 16) / 4 - 2 + rank;
  return numbers;
}

/// One rank's gradient, scaled so that the mean over the ranks is that of the global batch.
inline Numbers gradient_of(std::size_t layer, const Numbers& weights, std::uint64_t step, int rank,
                           int ranks) {
  Numbers gradient(weights.size());
  for (std::uint64_t sample = rank; sample < global_batch; sample += ranks) {
    if (layer == rare_layer && sample != 1) continue;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const double target = static_cast<double>((i + 3 * sample + 5 * step) % 11) / 10;
      gradient[i] += (weights[i] - target) * ranks / global_batch;
    }
  }
  return gradient;
}

inline void update(Numbers& weights, Numbers& momentum, const Numbers& gradient) {
  for (std::size_t i = 0; i < weights.size(); ++i) {
    momentum[i] = 0.5 * momentum[i] + gradient[i];
    weights[i] -= 0.1 * momentum[i];
  }
}

/// The same training on one device and without dp. The first steps are clipped.
inline Weights trained_alone(std::uint64_t steps) {
  Weights weights;
  Weights momenta;
  for (std::size_t layer = 0; layer < trained_layers.size(); ++layer)
    momenta.emplace_back(weights.emplace_back(initial_weights(layer, 0)).size());
  for (std::uint64_t step = 0; step < steps; ++step) {
    Weights gradients;
    double squares = 0;
    for (std::size_t layer = 0; layer < weights.size(); ++layer) {
      for (const double x : gradients.emplace_back(gradient_of(layer, weights[layer], step, 0, 1)))
        squares += x * x;
    }
    for (std::size_t layer = 0; layer < weights.size(); ++layer) {
      for (double& x : gradients[layer]) x *= std::min(1.0, max_gradient_norm / std::sqrt(squares));
      update(weights[layer], momenta[layer], gradients[layer]);
    }
  }
  return weights;
}

/// NaN if either has one.
inline double largest_difference(const Weights& a, const Weights& b) {
  double largest = 0;
  for (std::size_t layer = 0; layer < b.size(); ++layer) {
    for (std::size_t i = 0; i < b[layer].size(); ++i) {
      const double difference = std::abs(a.at(layer).at(i) - b[layer][i]);
      if (difference > largest || std::isnan(difference)) largest = difference;
    }
  }
  return largest;
}

/// Making one allocates, so make every rank's before any of them calls start().
class Trainer {
 public:
  /// Each rank starts with other values.
  Trainer(Platform& platform, Device device, int rank) : platform_(platform), device_(device) {
    const auto tensor = [&](DType dtype, const Shape& shape, const Numbers& numbers) {
      Tensor made = Tensor::empty(device, dtype, shape, platform.backend());
      write(made, numbers);
      return made;
    };
    for (const TrainedLayer& layer : trained_layers) {
      const Numbers numbers = initial_weights(values.size(), rank);
      values.push_back(tensor(layer.dtype, {layer.rows, layer.columns}, numbers));
      gradients.push_back(tensor(layer.dtype, {layer.rows, layer.columns}, numbers));
    }
    head = values[0];
    head_gradient = gradients[0];
    frozen = tensor(DType::bfloat16, {5}, Numbers(5, rank + 1));
    count = tensor(DType::int64, {}, Numbers(1, rank + 7));
  }
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  void visit_tensors(Visitor& visit) {
    for (std::size_t i = 0; i < values.size(); ++i)
      visit.parameter(trained_layers.at(i).name, values[i], gradients[i]);
    visit.parameter("head", head, head_gradient);
    visit.parameter("frozen", frozen);
    visit.buffer("count", count);
  }

  static ReplicaOptions options(bool overlap = true, bool shard = false) {
    return {2 << 10, overlap, shard};
  }

  void start(const Communicator& comm, const ReplicaOptions& given, Stream own = nullptr) {
    stream = own;
    replica_ = replicate(*this, comm, given, stream);
    momenta = replica().make_state(DType::float64);
  }
  Replica& replica() { return replica_.value(); }

  /// `midway` runs when half of the layers are ready.
  void backward(const std::function<void()>& midway = {}) {
    const Communicator& comm = replica().communicator();
    replica().zero_gradients(stream);
    comm.synchronize(stream);
    for (std::size_t layer = values.size(); layer-- > 0;) {
      if (layer == 2 && midway) midway();
      if (layer == rare_layer && comm.rank() != 1 % comm.size()) continue;
      write(gradients[layer],
            gradient_of(layer, read(values[layer]), steps, comm.rank(), comm.size()));
      replica().ready(gradients[layer], stream);
    }
    replica().reduce_gradients(stream);
  }

  void step(const std::function<void()>& midway = {}) {
    backward(midway);
    replica().clip_gradients(max_gradient_norm, stream);
    replica().communicator().synchronize(stream);
    const std::vector<Shard>& shards = replica().shards();
    for (std::size_t i = 0; i < shards.size(); ++i) {
      Numbers weights = read(shards[i].values);
      Numbers momentum = read(momenta[i]);
      update(weights, momentum, read(shards[i].gradients));
      write(shards[i].values, weights);
      write(momenta[i], momentum);
    }
    ++steps;
    replica().gather_parameters(stream);
    replica().communicator().synchronize(stream);
  }
  void train_until(std::uint64_t end) {
    while (steps < end) step();
  }

  Weights weights() const {
    Weights all;
    for (const Tensor& value : values) all.push_back(read(value));
    return all;
  }
  Numbers read(const TensorView& tensor) const {
    if (tensor.elements() == 0) return {};
    return decode(tensor.dtype(), platform_.download(device_, tensor.data(), tensor.bytes()));
  }
  void write(const TensorView& tensor, const Numbers& numbers) const {
    if (!numbers.empty()) platform_.upload(device_, tensor.data(), encode(tensor.dtype(), numbers));
  }

  std::vector<Tensor> values;
  std::vector<Tensor> gradients;
  Tensor head;  ///< Tied to the first layer.
  Tensor head_gradient;
  Tensor frozen;
  Tensor count;
  std::vector<Tensor> momenta;
  std::uint64_t steps = 0;
  Stream stream = nullptr;

 private:
  Platform& platform_;
  Device device_;
  std::optional<Replica> replica_;
};

}  // namespace dp::test
