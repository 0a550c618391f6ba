#include "enclosure.hpp"

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <mutex>
#include <string>
#include <utility>

namespace dp::detail::libtorch {
namespace {

bool needs_gradient(const at::Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

/// The gradients of `graph` for its inner edges. With grad mode on they have a history, so they
/// come in an enclosure of their own.
Enclosure differentiate(const Enclosure& graph, const TensorVector& gradients) {
  const bool create_graph = c10::GradMode::is_enabled();
  Enclosure result = graph;
  Edges roots;
  TensorVector seeds;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined() || !needs_gradient(graph.outputs[i])) continue;
    roots.push_back(torch::autograd::impl::gradient_edge(graph.outputs[i]));
    seeds.push_back(create_graph ? result.admit(gradients[i]) : gradients[i]);
  }
  result.outputs.assign(graph.inner.size(), {});
  if (roots.empty() || graph.inner.empty()) return result;
  // The engine's own thread for this GPU may be the one that waits for the crew.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  // The graph is kept, since a higher derivative may share it. It goes with its last enclosure.
  result.outputs = torch::autograd::Engine::get_default_engine().execute(
      roots, seeds, /*keep_graph=*/true, create_graph, /*accumulate_grad=*/false, graph.inner);
  return result;
}

class EnclosureNode : public torch::autograd::Node {
 public:
  EnclosureNode(std::shared_ptr<Crew> crew, StreamList streams, std::vector<Enclosure> graphs)
      : crew_(std::move(crew)), streams_(std::move(streams)), graphs_(std::move(graphs)) {}

  std::string name() const override { return "dp::ReplicasBackward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    graphs_.clear();
  }

 private:
  TensorVector apply(TensorVector&& gradients) override {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(!graphs_.empty(), torch::autograd::ERR_BACKWARD_TWICE);
    TensorTable shares;
    std::size_t at = 0;
    for (const Enclosure& graph : graphs_) {
      shares.push_back(slice(gradients, {at, at + graph.outputs.size()}));
      at += graph.outputs.size();
    }
    std::vector<Enclosure> results(graphs_.size(), Enclosure({}));
    crew_->run(graphs_.size(), streams_, [&](std::size_t rank) {
      results[rank] = differentiate(graphs_[rank], shares[rank]);
    });
    TensorVector all;
    for (const TensorVector& list : enclose(crew_, streams_, std::move(results))) {
      all.insert(all.end(), list.begin(), list.end());
    }
    return all;
  }

  std::shared_ptr<Crew> crew_;
  StreamList streams_;
  std::vector<Enclosure> graphs_;
};

}  // namespace

at::Tensor Enclosure::admit(const at::Tensor& tensor) {
  if (!needs_gradient(tensor)) return tensor;
  at::Tensor alias = tensor.detach();
  torch::autograd::set_history(alias, std::make_shared<torch::autograd::Identity>());
  inner.push_back(torch::autograd::impl::gradient_edge(alias));
  outer.push_back(torch::autograd::impl::gradient_edge(tensor));
  return alias;
}

TensorTable enclose(const std::shared_ptr<Crew>& crew, const StreamList& streams,
                    std::vector<Enclosure> enclosures) {
  TensorTable outputs;
  Edges edges;
  for (const Enclosure& enclosure : enclosures) {
    outputs.push_back(enclosure.outputs);
    edges.insert(edges.end(), enclosure.outer.begin(), enclosure.outer.end());
  }
  if (!c10::GradMode::is_enabled()) return outputs;
  const auto node = std::make_shared<EnclosureNode>(crew, streams, std::move(enclosures));
  node->set_next_edges(std::move(edges));
  for (TensorVector& list : outputs) {
    for (at::Tensor& output : list) {
      const bool needy = needs_gradient(output);
      if (needy) output = output.detach();
      torch::autograd::set_history(needy ? output : at::Tensor(), node);
    }
  }
  return outputs;
}

}  // namespace dp::detail::libtorch
