#include "graph/nodes/weighted.hpp"
#include "core/fail.hpp"
#include "core/tensor.hpp"

namespace fusium::detail {

WeightedNode::WeightedNode(std::string node_name, const WeightedInputs& operands, bool tf32) : tf32_(tf32) {
  name = std::move(node_name);
  const auto& [x, weight, bias, post] = operands;
  inputs = {&x, &weight};
  if (weight.desc.dtype != x.desc.dtype) {
    invalid("{}: '{}' is {}; expected {}, the type of '{}'", name, weight.name, to_string(weight.desc.dtype),
            to_string(x.desc.dtype), x.name);
  }
}

void WeightedNode::check_limit(std::string_view what, double size) const {
  if (size > ConvProblem::kMaxSize)
    fail(ErrorCode::unsupported, "{}: {} is {}; the limit is {}", name, what, size, ConvProblem::kMaxSize);
}

void WeightedNode::emit(ConvProblem problem, TailOperands& operands, std::vector<Call>& calls) const {
  const bool pointwise = problem.pointwise();
  const OuterLoop loop(operands.descs, pointwise ? operands.descs[0].rank() - 1 : 0, pointwise ? 4 : 0);
  problem.x = operands.descs[0];
  problem.y = operands.descs[1];
  for (int axis = 0; axis < 3 && pointwise; ++axis) {
    const auto size = static_cast<int>(problem.y.shape[ConvProblem::kDepth + axis]);
    problem.axes[axis] = {.in = size, .out = size};
  }
  problem.transposed = problem.transposed && !pointwise;
  problem.weight = broadcast_to(problem.weight, problem.weight.shape);
  problem.tf32 = tf32_ && problem.dtype() == DType::f32;
  problem.post = operands.chain();

  const OperandRef weight = inputs[1]->locate();
  problem.constant = weight.value->constant;
  problem.constant_offset = weight.offset;
  operands.emit(problem, loop, {&weight, 1}, calls);
}

}  // namespace fusium::detail
