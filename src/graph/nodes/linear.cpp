#include "core/fail.hpp"
#include "core/tensor.hpp"
#include "graph/nodes/weighted.hpp"

namespace fusium::detail {
namespace {

class LinearNode final : public WeightedNode {
 public:
  LinearNode(std::string node_name, const WeightedInputs& operands, bool tf32)
      : WeightedNode(std::move(node_name), operands, tf32) {
    const auto& [x, weight, bias, post] = operands;
    if (x.desc.rank() < 1) invalid("{}: '{}' has no dimensions; expected (..., K)", name, x.name);
    if (weight.desc.rank() != 2)
      invalid("{}: {} has {} dimension(s); expected 2, (N, K)", name, weight.described(), weight.desc.rank());
    if (weight.desc.shape[1] != x.desc.shape[-1]) {
      invalid("{}: {} has K = {}; expected {}, the last size of {}", name, weight.described(), weight.desc.shape[1],
              x.desc.shape[-1], x.described());
    }
    shape = x.desc.shape;
    shape[-1] = 1;
    check_limit("the number of rows", static_cast<double>(TensorDesc(x.desc.dtype, shape).elements()));
    check_limit("N or K", static_cast<double>(greater(weight.desc.shape[0], weight.desc.shape[1])));
    shape[-1] = weight.desc.shape[0];
    set_links(bias, -1, post, shape);
  }

  void lower_with(const Tail& tail, std::vector<Call>& calls) const override {
    if (tail.result->desc.elements() == 0) return;
    const Value& x = *inputs[0];
    const TensorDesc& w = inputs[1]->desc;
    TailOperands operands(x, broadcast_to(x.desc, x.desc.shape), tail);
    ConvProblem problem;
    problem.weight = {
        w.dtype, {1, w.shape[0], 1, 1, 1, w.shape[1]}, {0, w.strides[0], 0, 0, 0, w.strides[1]}, w.alignment};
    emit(std::move(problem), operands, calls);
  }

  Dims shape;
};

}  // namespace

const Value& add_linear(GraphState& graph, std::string name, const WeightedInputs& inputs, bool tf32) {
  auto node = std::make_unique<LinearNode>(std::move(name), inputs, tf32);
  const TensorDesc result(inputs.x.desc.dtype, node->shape);
  return graph.add_node(std::move(node), result);
}

}  // namespace fusium::detail
