// A training step on dp::Replica over the host route, with a thread for each rank.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <future>

#include "dp/replica.hpp"
#include "matrix_products.hpp"
#include "rows.hpp"

namespace dp::bench {
namespace {

constexpr int step_layers = 16;
constexpr std::uint64_t layer_floats = 4 * mib;  // 256 MiB in all.

/// The byte that fills a rank's gradients.
int gradient_byte(int rank) { return 0x3c + rank % 4; }

/// One rank's model. Its backward pass is matrix products, and a fill of each gradient.
struct StepModel {
  StepModel(Device gpu, Stream own) : stream(own), products(gpu, own) {
    for (int layer = 0; layer < step_layers; ++layer) {
      values.push_back(Tensor::empty(gpu, DType::float32, {layer_floats}));
      gradients.push_back(Tensor::empty(gpu, DType::float32, {layer_floats}));
    }
  }
  void visit_tensors(Visitor& visit) {
    for (int layer = 0; layer < step_layers; ++layer)
      visit.parameter(std::to_string(layer), values[layer], gradients[layer]);
  }

  Stream stream;
  MatrixProducts products;
  std::vector<Tensor> values;
  std::vector<Tensor> gradients;
  std::optional<Replica> replica;
};

class Steps {
 public:
  Steps(StreamRig& rig, const ReplicaOptions& how) {
    Options options;
    options.transports = {Transport::staged};
    options.caller_timeout = std::chrono::seconds(20);
    ranks_ = Communicator::all(rig.devices(), options);
    for (int rank = 0; rank < rig.ranks(); ++rank)
      models_.emplace_back(rig.devices()[rank], rig.streams()[rank]);
    on_threads([&](StepModel& model, const Communicator& comm) {
      model.replica = replicate(model, comm, how, model.stream);
    });
    // This loads the kernels, and gives dp the order of the buckets.
    run(1, true);
  }

  /// The median time of a step with that many products in each layer.
  double time(int products, bool reducing) {
    std::vector<double> samples(9);
    for (double& sample : samples) sample = time_of([&] { run(products, reducing); });
    return median(samples);
  }

  /// The largest relative error of the latest step's mean. Throws if it is above `most`.
  double error(double most) const {
    double mean = 0;
    for (const Communicator& comm : ranks_) {
      float value = 0;
      std::memset(&value, gradient_byte(comm.rank()), sizeof value);
      mean += value / static_cast<double>(comm.size());
    }
    double largest = 0;
    std::vector<float> floats(layer_floats);
    for (const StepModel& model : models_) {
      for (const Tensor& gradient : model.gradients) {
        must(cudaMemcpy(floats.data(), gradient.data(), gradient.bytes(), cudaMemcpyDeviceToHost),
             "cudaMemcpy");
        for (const float value : floats) {
          if (!(std::abs(value / mean - 1) <= most)) throw std::runtime_error("a mean is wrong");
          largest = std::max(largest, std::abs(value / mean - 1));
        }
      }
    }
    return largest;
  }

 private:
  void run(int products, bool reducing) {
    on_threads([&](StepModel& model, const Communicator& comm) {
      Replica& replica = model.replica.value();
      replica.set_accumulating(!reducing);
      for (int layer = step_layers; layer-- > 0;) {
        model.products.enqueue(products);
        const Tensor& gradient = model.gradients[layer];
        must(cudaMemsetAsync(gradient.data(), gradient_byte(comm.rank()), gradient.bytes(),
                             model.stream),
             "cudaMemsetAsync");
        replica.ready(gradient, model.stream);
      }
      replica.reduce_gradients(model.stream);
      comm.synchronize(model.stream);
    });
  }

  void on_threads(const std::function<void(StepModel&, const Communicator&)>& body) {
    const auto run_rank = [&](const Communicator& comm) {
      try {
        body(models_[comm.rank()], comm);
      } catch (const std::exception& failure) {
        comm.abort(failure.what());
        throw;
      }
    };
    std::vector<std::future<void>> threads;
    for (const Communicator& comm : ranks_)
      threads.push_back(std::async(std::launch::async, run_rank, comm));
    for (std::future<void>& thread : threads) thread.get();
  }

  std::vector<Communicator> ranks_;
  std::deque<StepModel> models_;
};

ReplicaOptions without_overlap() {
  ReplicaOptions options;
  options.overlap = false;
  return options;
}

Result overlapped_step(StreamRig& rig) {
  int products = 0;
  double alone = 0;
  double blocking = 0;
  {
    Steps steps(rig, without_overlap());
    // The backward pass is to take about twice as long as the reduction.
    const double fills = steps.time(0, false);
    const double reduction = steps.time(0, true) - fills;
    const double product = (steps.time(8, false) - fills) / 8;
    products = std::max(1, static_cast<int>(std::lround(2 * reduction / product)));
    alone = steps.time(products, false);
    blocking = steps.time(products, true);
    steps.error(1e-6);
  }
  Steps steps(rig, {});
  const double overlapped = steps.time(products, true);
  steps.error(1e-6);
  return {
      overlapped,
      {{"blocking", blocking}, {"no_reduction", alone}},
      {{"a step on the host route, us: overlap hides 70% of a blocking reduction (no reduction)",
        "256 MiB", overlapped, blocking, alone + 0.3 * (blocking - alone), figure(alone)}}};
}

Result bfloat16_step(StreamRig& rig) {
  const auto reduction_time = [&](bool narrow, double& error) {
    ReplicaOptions options = without_overlap();
    options.send_bfloat16 = narrow;
    Steps steps(rig, options);
    const double fills = steps.time(0, false);
    const double time = steps.time(0, true) - fills;
    error = steps.error(narrow ? 0x1p-7 : 1e-6);
    return time;
  };
  double error = 0;
  const double full = reduction_time(false, error);
  const double half = reduction_time(true, error);
  return {half,
          {{"float32", full}, {"relative_error", error}},
          {{"gradients as bfloat16 on the host route, us: 1.7 x as fast as float32 (error)",
            "256 MiB", half, full, full / 1.7, figure(error)}}};
}

}  // namespace

void add_training_rows(Table& table, StreamRig& rig) {
  table.add(rig.row_name("training/overlap"), [&] { return overlapped_step(rig); });
  table.add(rig.row_name("training/bfloat16"), [&] { return bfloat16_step(rig); });
}

}  // namespace dp::bench
