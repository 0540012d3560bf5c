#include "graph/nodes/zeros.hpp"

#include "core/tensor.hpp"
#include "graph/nodes/weighted.hpp"

namespace fusium::detail {
namespace {

/// A linear layer with no input channels, so that engines need no problem of their own for it.
class ZerosNode final : public ChainNode {
 public:
  void lower_with(const Tail& tail, std::vector<Call>& calls) const override {
    const TensorDesc& y = tail.result->desc;
    if (y.elements() == 0) return;
    const DType dtype = inputs[0]->desc.dtype;
    TensorDesc nothing = broadcast_to({dtype, {}}, y.shape);
    nothing.shape[-1] = 0;
    TailOperands operands(*inputs[0], nothing, tail);
    ConvProblem problem = WeightedGeometry().problem({dtype, {y.shape[-1], 0}});
    const OuterLoop loop = place_operands(problem, operands.descs);
    problem.post = operands.chain();
    const OperandRef unread = inputs[0]->locate();
    operands.emit(problem, loop, {&unread, 1}, calls);
  }
};

}  // namespace

const Value& add_zeros(GraphState& graph, std::string name, const Value& unread, const TensorDesc& result) {
  auto node = std::make_unique<ZerosNode>();
  node->name = std::move(name);
  node->inputs = {&unread};
  return graph.add_node(std::move(node), result);
}

void lower_zeros(const Value& value, std::vector<Call>& calls) {
  const Value view{.name = value.name,
                   .desc = value.desc.rank() > 0 ? value.desc : broadcast_to(value.desc, {1}),
                   .viewed = value.locate()};
  ZerosNode node;
  node.inputs = {&view};
  node.lower_with({.name = value.name, .links = {}, .result = &view}, calls);
}

}  // namespace fusium::detail
