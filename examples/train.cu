// Trains a two-layer network twice: on one GPU without replicas, and data-parallel on several.
// Exits with 0 if the losses agree at every step, 1 if not, and 77 if there is no GPU.

#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <dp/dp.hpp>
#include <iostream>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

namespace {

constexpr int features = 16;
constexpr int hidden = 64;
constexpr int batch_rows = 509;  // A prime, so that the ranks' shares differ.
constexpr int steps = 200;
constexpr float learning_rate = 0.05F;
constexpr double tolerance = 1e-3;  // Relative. Only the order of additions differs.

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

__device__ int element() { return static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x); }

// y = x w + b, through tanh if asked.
__global__ void forward(int count, const float* x, const float* w, const float* b, float* y, int in,
                        int out, bool squash) {
  const int i = element();
  if (i >= count) return;
  float sum = b[i % out];
  for (int k = 0; k < in; ++k) sum += x[i / out * in + k] * w[k * out + i % out];
  y[i] = squash ? tanhf(sum) : sum;
}

// Divides by the whole batch, so that the ranks' gradients add up to its gradient.
__global__ void squared_error(int count, const float* y, const float* labels, float* losses,
                              float* dy) {
  const int i = element();
  if (i >= count) return;
  const float error = y[i] - labels[i];
  losses[i] = error * error / batch_rows;
  dy[i] = 2 * error / batch_rows;
}

// From the one output back through its weights and the tanh.
__global__ void backward(int count, const float* dy, const float* w, const float* h, float* dh) {
  const int i = element();
  if (i < count) dh[i] = dy[i / hidden] * w[i % hidden] * (1 - h[i] * h[i]);
}

// The bias is treated as one more row of weights, whose input is 1.
__global__ void gradients(int count, const float* x, const float* dy, float* dw, float* db,
                          int rows, int in, int out) {
  const int i = element();
  if (i >= count) return;
  const int k = i / out;
  float sum = 0;
  for (int row = 0; row < rows; ++row) {
    sum += (k < in ? x[row * in + k] : 1) * dy[row * out + i % out];
  }
  (k < in ? dw[i] : db[i % out]) = sum;
}

__global__ void descend(int count, float* w, const float* dw) {
  const int i = element();
  if (i < count) w[i] -= learning_rate * dw[i];
}

/// One thread per element, on the current device's default stream, which dp's calls wait for.
template <class Kernel, class... Arguments>
void launch(Kernel kernel, std::uint64_t count, Arguments... arguments) {
  if (count == 0) return;
  const auto blocks = static_cast<unsigned>((count + 255) / 256);
  kernel<<<blocks, 256>>>(static_cast<int>(count), arguments...);
  check(cudaGetLastError());
}

float* floats(const dp::TensorView& tensor) { return tensor.data<float>(); }

dp::Tensor empty(dp::Device device, const dp::Shape& shape) {
  return dp::Tensor::empty(device, dp::DType::float32, shape);
}

dp::Tensor upload(dp::Device device, const dp::Shape& shape, const std::vector<float>& values) {
  dp::Tensor tensor = empty(device, shape);
  check(cudaSetDevice(device.ordinal()));
  check(cudaMemcpy(tensor.data(), values.data(), tensor.bytes(), cudaMemcpyHostToDevice));
  return tensor;
}

std::vector<float> noise(int count, float spread, unsigned seed) {
  std::mt19937 random(seed);
  std::uniform_real_distribution<float> uniform(-spread, spread);
  std::vector<float> values(count);
  for (float& value : values) value = uniform(random);
  return values;
}

struct Layer {
  dp::Tensor w, b, dw, db;

  Layer(dp::Device device, int in, int out)
      : w(upload(device, {in, out}, noise(in * out, 0.3F, in))),
        b(upload(device, {out}, std::vector<float>(out))),
        dw(empty(device, {in, out})),
        db(empty(device, {out})) {}

  void visit_tensors(dp::Visitor& visit) {
    visit.parameter("weight", w, dw);
    visit.parameter("bias", b, db);
  }
};

struct Network {
  Layer first, second;

  explicit Network(dp::Device device)
      : first(device, features, hidden), second(device, hidden, 1) {}

  void visit_tensors(dp::Visitor& visit) {
    visit.child("first", first);
    visit.child("second", second);
  }
};

/// One device's rows of the batch, and room for their activations.
struct Shard {
  int rows;
  dp::Tensor x, labels, h, dh, y, dy, losses;

  Shard(dp::Device device, std::int64_t count)
      : rows(static_cast<int>(count)),
        x(empty(device, {count, features})),
        labels(empty(device, {count})),
        h(empty(device, {count, hidden})),
        dh(empty(device, {count, hidden})),
        y(empty(device, {count})),
        dy(empty(device, {count})),
        losses(empty(device, {count})) {}
};

struct Batch {
  std::vector<float> x, labels;

  explicit Batch(int step) : x(noise(batch_rows * features, 1, 1000 + step)), labels(batch_rows) {
    for (int row = 0; row < batch_rows; ++row) {
      const float* in = &x[row * features];
      labels[row] = std::sin(2 * in[0]) + in[1] - 0.5F * in[2];
    }
  }
};

void compute_gradients(const Network& network, const Shard& s) {
  const Layer& one = network.first;
  const Layer& two = network.second;
  check(cudaSetDevice(s.x.device().ordinal()));
  launch(forward, s.h.elements(), floats(s.x), floats(one.w), floats(one.b), floats(s.h), features,
         hidden, true);
  launch(forward, s.rows, floats(s.h), floats(two.w), floats(two.b), floats(s.y), hidden, 1, false);
  launch(squared_error, s.rows, floats(s.y), floats(s.labels), floats(s.losses), floats(s.dy));
  launch(backward, s.h.elements(), floats(s.dy), floats(two.w), floats(s.h), floats(s.dh));
  launch(gradients, hidden + 1, floats(s.h), floats(s.dy), floats(two.dw), floats(two.db), s.rows,
         hidden, 1);
  launch(gradients, (features + 1) * hidden, floats(s.x), floats(s.dh), floats(one.dw),
         floats(one.db), s.rows, features, hidden);
}

void update(const Network& network) {
  check(cudaSetDevice(network.first.w.device().ordinal()));
  for (const Layer* layer : {&network.first, &network.second}) {
    launch(descend, layer->w.elements(), floats(layer->w), floats(layer->dw));
    launch(descend, layer->b.elements(), floats(layer->b), floats(layer->db));
  }
}

std::vector<double> train_alone(dp::Device device) {
  const Network network(device);
  const Shard shard(device, batch_rows);
  std::vector<float> losses(batch_rows);
  std::vector<double> history;
  for (int step = 0; step < steps; ++step) {
    const Batch batch(step);
    check(cudaMemcpy(shard.x.data(), batch.x.data(), shard.x.bytes(), cudaMemcpyDefault));
    check(cudaMemcpy(shard.labels.data(), batch.labels.data(), shard.labels.bytes(),
                     cudaMemcpyDefault));
    compute_gradients(network, shard);
    update(network);
    check(cudaMemcpy(losses.data(), shard.losses.data(), shard.losses.bytes(), cudaMemcpyDefault));
    history.push_back(std::accumulate(losses.begin(), losses.end(), 0.0));
  }
  return history;
}

std::vector<double> train_in_parallel(const dp::DeviceList& devices) {
  Network network(devices.front());
  auto replicas = dp::replicate(network, devices);
  dp::Replicator& replicator = replicas.replicator();

  std::vector<Shard> shards;
  dp::TensorList xs, labels, shard_losses;
  for (const std::int64_t rows : dp::balanced_split(batch_rows, replicas.size())) {
    const Shard& shard = shards.emplace_back(devices[shards.size()], rows);
    xs.push_back(shard.x);
    labels.push_back(shard.labels);
    shard_losses.push_back(shard.losses);
  }

  const dp::Device host = dp::Device::host();
  std::vector<float> losses(batch_rows);
  std::vector<double> history;
  for (int step = 0; step < steps; ++step) {
    const Batch batch(step);
    replicator.scatter(dp::TensorView(batch.x.data(), host, {batch_rows, features}), xs);
    replicator.scatter(dp::TensorView(batch.labels.data(), host, {batch_rows}), labels);
    for (int rank = 0; rank < replicas.size(); ++rank) {
      compute_gradients(replicas[rank], shards[rank]);
    }
    replicas.reduce_gradients(dp::Reduction::sum);
    update(network);
    replicas.sync();
    replicator.gather(shard_losses, dp::TensorView(losses.data(), host, {batch_rows}));
    history.push_back(std::accumulate(losses.begin(), losses.end(), 0.0));
  }
  std::cout << replicas.report() << '\n';
  return history;
}

}  // namespace

int main() try {
  dp::DeviceList devices = dp::all_devices();
  if (devices.size() == 1) {
    devices.assign(4, dp::Device(0));
    std::cout << "One GPU, shared by four ranks\n";
  }
  const std::vector<double> parallel = train_in_parallel(devices);
  const std::vector<double> alone = train_alone(devices.front());

  int differing = 0;
  std::printf("step  one device  %2zu ranks\n", devices.size());
  for (int step = 0; step < steps; ++step) {
    // Written so that a NaN differs.
    if (!(std::abs(parallel[step] - alone[step]) <= tolerance * alone[step])) ++differing;
    if (step % 40 == 0 || step == steps - 1) {
      std::printf("%4d  %10.6f  %8.6f\n", step, alone[step], parallel[step]);
    }
  }
  const bool learned = parallel.back() < parallel.front() / 4;
  std::printf("The losses differ by more than %g%% at %d of %d steps, and the network %s\n",
              100 * tolerance, differing, steps, learned ? "learned" : "did not learn");
  return differing == 0 && learned ? 0 : 1;
} catch (const dp::NoDevice& error) {
  std::cerr << "This example needs a GPU. " << error.what() << '\n';
  return 77;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
