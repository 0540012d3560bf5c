#include "graph/nodes/weighted_backward.hpp"

#include "core/fail.hpp"
#include "core/tensor.hpp"
#include "graph/nodes/view.hpp"
#include "graph/nodes/zeros.hpp"

namespace fusium::detail {
namespace {

/// The gradient of a weight, or of a bias if the only input is dy. The geometry is not transposed.
class SumOverPixelsNode final : public Node {
 public:
  explicit SumOverPixelsNode(const WeightedGeometry& geometry) : geometry_(geometry) {}

  void lower(const Needed&, std::vector<Call>& calls) const override {
    const Value& x = *inputs.front();
    const Value& dy = *inputs.back();
    const Value& result = *outputs[0];
    if (result.desc.elements() == 0) return;
    check_same_precision(name, result, dy);
    const auto arranged = [&](const Value& value) {
      return geometry_.arrange(broadcast_to(value.desc, value.desc.shape));
    };
    std::array descs{arranged(x), arranged(dy)};
    const bool bias = inputs.size() == 1;
    WeightGradientProblem problem{.conv = bias ? WeightedGeometry{.groups = result.desc.shape[0]}.problem(
                                                     permuted(result.desc, std::array{0, -1}))
                                               : geometry_.problem(result.desc),
                                  .bias = bias};
    place_operands(problem.conv, descs);
    calls.push_back({.node = name,
                     .problem = problem,
                     .operands = {bias ? OperandRef() : x.locate(), dy.locate(), result.locate()}});
  }

 private:
  WeightedGeometry geometry_;
};

const Value& add_sum_over_pixels(GraphState& graph, std::string name, const WeightedGeometry& geometry,
                                 std::vector<const Value*> inputs, const TensorDesc& result) {
  if (std::ranges::any_of(inputs, [](const Value* input) { return input->desc.elements() == 0; }))
    return add_zeros(graph, std::move(name), *inputs.back(), result);
  for (const Value*& input : inputs) {
    // A problem has five dimensions, and one sum cannot be spread over several calls.
    if (input->desc.rank() > 5) input = &add_reshape(graph, *input, {-1, input->desc.shape[-1]});
  }
  auto node = std::make_unique<SumOverPixelsNode>(geometry);
  node->name = std::move(name);
  node->inputs = std::move(inputs);
  return graph.add_node(std::move(node), result);
}

TensorDesc dense_like(const TensorDesc& desc) { return {desc.dtype, desc.shape, dense_strides_like(desc.shape, desc)}; }

GradientValues add_backward(GraphState& graph, const std::string& name, const Value& dy, const WeightedInputs& inputs,
                            const WeightedGeometry& forward) {
  const auto& [x, weight, bias, post] = inputs;
  if (!post.empty())
    invalid("{}: there are post-ops; expected none: unary_backward and binary_backward take dy through them", name);
  check_same_type(name, weight, x);
  check_same_type(name, dy, x);
  if (dy.desc.shape != forward.y_shape)
    invalid("{}: {} is not shaped like the result; expected {}", name, dy.described(), to_string(forward.y_shape));

  const WeightedGeometry adjoint = forward.adjoint();
  const Value& dx = dy.desc.elements() == 0
                        ? add_zeros(graph, name + ".x", dy, dense_like(x.desc))
                        : add_weighted(graph, name + ".x", {.x = dy, .weight = weight, .bias = nullptr, .post = {}},
                                       adjoint, dense_like(x.desc));
  const Value& dweight =
      add_sum_over_pixels(graph, name + ".weight", forward.transposed ? adjoint : forward,
                          forward.transposed ? std::vector{&dy, &x} : std::vector{&x, &dy}, dense_like(weight.desc));
  const TensorDesc channels((bias != nullptr ? *bias : x).desc.dtype, {dy.desc.shape[forward.channel_axis()]});
  return {&dx, &dweight, &add_sum_over_pixels(graph, name + ".bias", forward, {&dy}, channels)};
}

}  // namespace

GradientValues add_linear_backward(GraphState& graph, const std::string& name, const Value& dy,
                                   const WeightedInputs& inputs, bool tf32) {
  return add_backward(graph, name, dy, inputs, linear_geometry(name, inputs.x, inputs.weight, tf32));
}

GradientValues add_conv_backward(GraphState& graph, const std::string& name, const Value& dy,
                                 const WeightedInputs& inputs, const ConvOptions& options) {
  return add_backward(graph, name, dy, inputs, conv_geometry(name, inputs.x, inputs.weight, options));
}

}  // namespace fusium::detail
