#include "transfers.hpp"

#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <utility>

namespace dp::detail::libtorch {
namespace {

class TransferNode : public torch::autograd::Node {
 public:
  using Backward = std::function<TensorVector(TensorVector&)>;

  TransferNode(const char* name, StreamList streams, Backward backward,
               std::uint64_t sequence_number)
      : Node(sequence_number),
        name_(name),
        streams_(std::move(streams)),
        backward_(std::move(backward)) {}

  std::string name() const override { return name_; }

 private:
  TensorVector apply(TensorVector&& gradients) override {
    for (const at::Tensor& gradient : gradients) {
      if (gradient.defined() && gradient.layout() != at::kStrided) {
        throw InvalidArgument(name_, "a gradient",
                              "is sparse; dp moves dense tensors only, so turn off the `sparse` "
                              "option of embeddings");
      }
    }
    // The engine restores one device's stream. The gradients were made, and the results will be
    // used, on the forward pass's stream of each.
    const c10::MultiStreamGuard guard(streams_);
    gradients.erase(gradients.begin());
    return backward_(gradients);
  }

  const char* name_;
  StreamList streams_;
  Backward backward_;
};

/// `backward` gets a gradient for each output, and returns one for each edge. If `home` is a GPU,
/// it runs on the engine's thread and stream for that one.
std::shared_ptr<TransferNode> make_node(
    const char* name, const TensorGroup& group, Device home, torch::autograd::edge_list edges,
    TransferNode::Backward backward,
    std::uint64_t sequence_number = at::sequence_number::get_and_increment()) {
  auto node = std::make_shared<TransferNode>(name, group.current_streams(), std::move(backward),
                                             sequence_number);
  node->set_next_edges(std::move(edges));
  // The engine goes by a node's first input, so that is one which never gets a gradient.
  node->add_input_metadata(at::device(torch_device(home)), {}, false, false, std::nullopt);
  return node;
}

void record(const char* name, const TensorGroup& group, Device home, const TensorVector& inputs,
            const TensorVector& outputs, TransferNode::Backward backward) {
  torch::autograd::set_history(
      outputs, make_node(name, group, home, torch::autograd::collect_next_edges(inputs),
                         std::move(backward)));
}

TensorVector rows_of(const TensorVector& list, const std::vector<std::size_t>& rows) {
  TensorVector chosen;
  for (const std::size_t row : rows) chosen.push_back(list[row]);
  return chosen;
}

TensorTable rows_of(const TensorTable& table, const std::vector<std::size_t>& rows) {
  TensorTable chosen;
  for (const TensorVector& list : table) chosen.push_back(rows_of(list, rows));
  return chosen;
}

/// The rows in which some tensor is defined, and with `differentiable` also requires a gradient.
std::vector<std::size_t> live_rows(const TensorTable& table, bool differentiable) {
  std::vector<std::size_t> rows;
  for (std::size_t row = 0; row < table.front().size(); ++row) {
    const auto live = [&](const TensorVector& list) {
      return list[row].defined() && (!differentiable || list[row].requires_grad());
    };
    if (std::any_of(table.begin(), table.end(), live)) rows.push_back(row);
  }
  return rows;
}

/// The other rows stay undefined.
TensorVector allocate_rows(const std::vector<TensorSpec>& specs,
                           const std::vector<std::size_t>& rows, Device device) {
  TensorVector tensors(specs.size());
  for (const std::size_t row : rows) tensors[row] = specs[row].allocate(device);
  return tensors;
}

/// One backward pass's sum of one bucket. It goes from node to node inside a tensor, so that each
/// pass has its own, and a pass that fails leaves none behind.
class BucketSum {
 public:
  /// Takes `rows` gradients of each rank.
  BucketSum(TensorVector& gradients, std::size_t rows) {
    for (auto rank = gradients.begin(); rank != gradients.end(); rank += rows)
      inputs_.emplace_back(std::make_move_iterator(rank), std::make_move_iterator(rank + rows));
  }

  static at::Tensor as_token(std::unique_ptr<BucketSum> sum) {
    float* const value = &sum->token_value_;
    return at::for_blob(value, {})
        .context(sum.release(), [](void* own) { delete static_cast<BucketSum*>(own); })
        .options(at::kFloat)
        .make_tensor();
  }
  static BucketSum& in(const at::Tensor& token) {
    return *static_cast<BucketSum*>(token.storage().data_ptr().get_context());
  }

  void start(const TensorGroup& group, const std::vector<TensorSpec>& specs, Device home) {
    const std::vector<std::size_t> rows = live_rows(inputs_, false);
    if (rows.empty()) return;
    sums_ = allocate_rows(specs, rows, home);
    started_ = group.start_reduce(rows_of(inputs_, rows), rows_of(sums_, rows));
  }

  TensorVector finish(const TensorGroup& group, const std::vector<TensorSpec>& specs, Device home) {
    if (!started_) return reduce_tracked(group, inputs_, specs, home);
    started_->finish();
    return sums_;
  }

 private:
  float token_value_ = 0;
  TensorTable inputs_;
  TensorVector sums_;
  std::optional<TensorGroup::Sum> started_;
};

}  // namespace

bool tracked(const TensorVector& inputs) {
  return c10::GradMode::is_enabled() && torch::autograd::any_variable_requires_grad(inputs);
}

TensorTable broadcast_tracked(const TensorGroup& group, const TensorVector& sources) {
  const std::vector<std::size_t> rows = live_rows({sources}, false);
  TensorTable copies(group.size(), TensorVector(sources.size()));
  if (rows.empty()) return copies;
  for (const std::size_t row : rows) {
    const TensorSpec spec(sources[row]);
    for (std::size_t rank = 0; rank < copies.size(); ++rank) {
      copies[rank][row] = spec.allocate(group.device(rank));
    }
  }
  group.broadcast(rows_of(sources, rows), rows_of(copies, rows));
  if (tracked(sources)) link_copies(group, sources, copies, 0);
  return copies;
}

void link_copies(const TensorGroup& group, const TensorVector& sources, const TensorTable& copies,
                 std::uint64_t bucket_bytes) {
  const std::vector<std::size_t> rows = live_rows({sources}, true);
  if (rows.empty()) return;
  const TensorVector with_gradient = rows_of(sources, rows);
  const TensorTable linked = rows_of(copies, rows);
  const Device home = location_of(with_gradient.front());
  const std::vector<TensorSpec> specs(with_gradient.begin(), with_gradient.end());
  const auto runs = buckets_of(with_gradient, bucket_bytes);
  const auto overlaps = std::make_shared<std::atomic<bool>>(false);

  // Each bucket has a node that starts its sum, and one node behind them all waits for the sums.
  const auto finish = [group, home, specs, runs, overlaps](TensorVector& tokens) {
    TensorTable sums;
    for (std::size_t i = 0; i < runs.size(); ++i) {
      // Moved out, so that each bucket's memory is free for the next one's sums.
      const at::Tensor token = std::move(tokens[i]);
      sums.push_back(token.defined()
                         ? BucketSum::in(token).finish(group, slice(specs, runs[i]), home)
                         : TensorVector(runs[i].second - runs[i].first));
    }
    *overlaps = runs.size() > 1;
    return flattened(sums);
  };
  const auto last = make_node("dp::BroadcastBackward", group, home,
                              torch::autograd::collect_next_edges(with_gradient), finish);
  for (const auto& run : runs) {
    const auto start = [group, home, own = slice(specs, run), overlaps](TensorVector& gradients) {
      auto sum = std::make_unique<BucketSum>(gradients, own.size());
      if (*overlaps && !c10::GradMode::is_enabled()) sum->start(group, own, home);
      return TensorVector{BucketSum::as_token(std::move(sum))};
    };
    const std::uint32_t input =
        last->add_input_metadata(at::dtype(at::kFloat), {}, false, false, std::nullopt);
    TensorTable bucket;
    for (const TensorVector& list : linked) bucket.push_back(slice(list, run));
    // The engine runs the ready node with the highest number first.
    torch::autograd::set_history(flattened(bucket), make_node("dp::BroadcastBackward", group, home,
                                                              {{last, input}}, start, UINT64_MAX));
  }
}

TensorVector reduce_tracked(const TensorGroup& group, const TensorTable& inputs,
                            const std::vector<TensorSpec>& specs, Device destination) {
  std::vector<std::size_t> rows = live_rows(inputs, false);
  TensorVector sums = allocate_rows(specs, rows, destination);
  if (rows.empty()) return sums;
  group.reduce(rows_of(inputs, rows), rows_of(sums, rows));

  if (!c10::GradMode::is_enabled()) return sums;
  rows = live_rows(inputs, true);
  if (rows.empty()) return sums;
  record("dp::ReduceAddBackward", group, destination, flattened(rows_of(inputs, rows)),
         rows_of(sums, rows), [group](TensorVector& gradients) {
           return flattened(broadcast_tracked(group, gradients));
         });
  return sums;
}

TensorVector scatter_tracked(const TensorGroup& group, const at::Tensor& source,
                             const std::vector<std::int64_t>& sizes, std::int64_t dim) {
  TensorVector parts;
  for (const std::int64_t size : sizes) {
    parts.push_back(TensorSpec(source, dim, size).allocate(group.device(parts.size())));
  }
  group.scatter(source, parts, dim);

  if (!tracked({source})) return parts;
  const Device home = location_of(source);
  record("dp::ScatterBackward", group, home, {source}, parts,
         [group, specs = std::vector<TensorSpec>(parts.begin(), parts.end()), dim,
          home](TensorVector& gradients) -> TensorVector {
           if (live_rows({gradients}, false).empty()) return {at::Tensor()};
           for (std::size_t rank = 0; rank < specs.size(); ++rank) {
             if (gradients[rank].defined()) continue;
             gradients[rank] = specs[rank].allocate(group.device(rank)).zero_();
           }
           return {gather_tracked(group, gradients, dim, home)};
         });
  return parts;
}

at::Tensor gather_tracked(const TensorGroup& group, const TensorVector& parts, std::int64_t dim,
                          Device destination) {
  std::vector<std::int64_t> sizes;
  std::int64_t extent = 0;
  const at::Tensor* largest = &parts.front();
  for (const at::Tensor& part : parts) {
    extent += sizes.emplace_back(part.size(dim));
    if (part.numel() > largest->numel()) largest = &part;
  }
  at::Tensor whole = TensorSpec(*largest, dim, extent).allocate(destination);
  group.gather(parts, whole, dim);

  if (!tracked(parts)) return whole;
  record("dp::GatherBackward", group, destination, parts, {whole},
         [group, sizes, dim](TensorVector& gradients) {
           if (!gradients.front().defined()) return TensorVector(sizes.size());
           return scatter_tracked(group, gradients.front(), sizes, dim);
         });
  return whole;
}

std::vector<std::int64_t> chunk_sizes(std::int64_t extent, std::size_t parts, Chunking chunking) {
  const auto count = static_cast<int>(parts);
  if (chunking == Chunking::balanced || extent == 0) return balanced_split(extent, count);
  const std::int64_t chunk = (extent + count - 1) / count;
  std::vector<std::int64_t> sizes;
  for (std::int64_t left = extent; left > 0; left -= chunk) sizes.push_back(std::min(left, chunk));
  return sizes;
}

}  // namespace dp::detail::libtorch
