#include "graph/nodes/weighted.hpp"

#include "core/fail.hpp"
#include "core/tensor.hpp"

namespace fusium::detail {
namespace {

/// Where depth, height or width is in a tensor whose spatial dimensions begin at `first`; negative if it has none.
int spatial_index(int spatial, int axis, int first) { return axis < 3 - spatial ? -1 : first + axis - (3 - spatial); }

/// With a stride of 1, a transposed convolution is an ordinary one with its taps reversed, for which engines have more
/// methods. Makes it so, and returns by how many bytes the weight's start moves.
i64 reverse_taps(ConvProblem& problem) {
  const auto reversible = [](const ConvAxis& axis) { return axis.stride == 1 && axis.before < axis.span(1); };
  if (!problem.transposed || problem.x.elements() == 0 || !std::ranges::all_of(problem.axes, reversible)) return 0;
  problem.transposed = false;
  TensorDesc& weight = problem.weight;
  i64 start = 0;
  for (int d = 2; ConvAxis& axis : problem.axes) {
    axis.before = axis.span(1) - 1 - axis.before;
    start += byte_offset_of((axis.taps - 1) * weight.strides[d], weight.dtype);
    weight.strides[d++] *= -1;
  }
  weight.alignment = alignment_after(weight.alignment, start);
  return start;
}

class WeightedNode final : public ChainNode {
 public:
  explicit WeightedNode(const WeightedGeometry& geometry) : geometry_(geometry) {}

  void lower_with(const Tail& tail, std::vector<Call>& calls) const override {
    if (tail.result->desc.elements() == 0) return;
    const Value& x = *inputs[0];
    TailOperands operands(x, broadcast_to(x.desc, x.desc.shape), tail);
    for (TensorDesc& desc : operands.descs) desc = geometry_.arrange(desc);
    ConvProblem problem = geometry_.problem(inputs[1]->desc);
    const OuterLoop loop = place_operands(problem, operands.descs);
    problem.post = operands.chain();

    const OperandRef weight = inputs[1]->locate(reverse_taps(problem));
    problem.constant = weight.value->constant;
    problem.constant_offset = weight.offset;
    operands.emit(problem, loop, {&weight, 1}, calls);
  }

 private:
  WeightedGeometry geometry_;
};

}  // namespace

TensorDesc WeightedGeometry::arrange(const TensorDesc& desc) const {
  if (spatial == 0) return desc;
  const int channel = desc.rank() + channel_axis();
  const auto at = [&](int axis) { return spatial_index(spatial, axis, channel + 1); };
  return permuted(desc, std::array{channel - 1, at(0), at(1), at(2), channel});
}

ConvProblem WeightedGeometry::problem(const TensorDesc& weight) const {
  const auto at = [&](int axis) { return spatial_index(spatial, axis, 2); };
  TensorDesc w = permuted(weight, std::array{-1, transposed ? 1 : 0, at(0), at(1), at(2), transposed ? 0 : 1});
  // The groups divide the weight's first dimension.
  w.shape[ConvProblem::kGroup] = groups;
  w.strides[ConvProblem::kGroup] = weight.shape[0] / groups * weight.strides[0];
  w.shape[transposed ? ConvProblem::kIn : ConvProblem::kOut] /= groups;
  return {.x = {}, .y = {}, .weight = broadcast_to(w, w.shape), .axes = axes, .transposed = transposed, .tf32 = tf32};
}

WeightedGeometry WeightedGeometry::adjoint() const {
  WeightedGeometry result = *this;
  result.transposed = !transposed;
  std::swap(result.x_shape, result.y_shape);
  for (ConvAxis& axis : result.axes) std::swap(axis.in, axis.out);
  return result;
}

void check_conv_limit(std::string_view node, std::string_view what, double size) {
  if (size > ConvProblem::kMaxSize)
    fail(ErrorCode::unsupported, "{}: {} is {}; the limit is {}", node, what, size, ConvProblem::kMaxSize);
}

void check_same_type(std::string_view node, const Value& value, const Value& first) {
  if (value.desc.dtype == first.desc.dtype) return;
  invalid("{}: '{}' is {}; expected {}, the type of '{}'", node, value.name, to_string(value.desc.dtype),
          to_string(first.desc.dtype), first.name);
}

OuterLoop place_operands(ConvProblem& problem, std::span<TensorDesc> descs) {
  const bool pointwise = problem.pointwise();
  OuterLoop loop(descs, pointwise ? descs[0].rank() - 1 : 0, pointwise ? 4 : 0);
  problem.x = descs[0];
  problem.y = descs[1];
  for (int axis = 0; axis < 3 && pointwise; ++axis) {
    const auto size = static_cast<int>(problem.y.shape[ConvProblem::kDepth + axis]);
    problem.axes[axis] = {.in = size, .out = size};
  }
  problem.transposed = problem.transposed && !pointwise;
  problem.tf32 = problem.tf32 && problem.dtype() == DType::f32;
  return loop;
}

const Value& add_weighted(GraphState& graph, std::string name, const WeightedInputs& inputs,
                          const WeightedGeometry& geometry, const TensorDesc& result) {
  check_same_type(name, inputs.weight, inputs.x);
  auto node = std::make_unique<WeightedNode>(geometry);
  node->name = std::move(name);
  node->inputs = {&inputs.x, &inputs.weight};
  node->set_links(inputs.bias, geometry.channel_axis(), inputs.post, result.shape);
  return graph.add_node(std::move(node), result);
}

}  // namespace fusium::detail
