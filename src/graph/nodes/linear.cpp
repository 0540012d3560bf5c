#include "core/fail.hpp"
#include "core/tensor.hpp"
#include "graph/nodes/weighted.hpp"

namespace fusium::detail {

WeightedGeometry linear_geometry(std::string_view node, const Value& x, const Value& weight, bool tf32) {
  if (x.desc.rank() < 1) invalid("{}: '{}' has no dimensions; expected (..., K)", node, x.name);
  if (weight.desc.rank() != 2)
    invalid("{}: {} has {} dimension(s); expected 2, (N, K)", node, weight.described(), weight.desc.rank());
  if (weight.desc.shape[1] != x.desc.shape[-1]) {
    invalid("{}: {} has K = {}; expected {}, the last size of {}", node, weight.described(), weight.desc.shape[1],
            x.desc.shape[-1], x.described());
  }
  Dims shape = x.desc.shape;
  shape[-1] = 1;
  check_conv_limit(node, "the number of rows", static_cast<double>(TensorDesc(x.desc.dtype, shape).elements()));
  check_conv_limit(node, "N or K", static_cast<double>(greater(weight.desc.shape[0], weight.desc.shape[1])));
  shape[-1] = weight.desc.shape[0];
  return {.tf32 = tf32, .x_shape = x.desc.shape, .y_shape = shape};
}

const Value& add_linear(GraphState& graph, std::string name, const WeightedInputs& inputs, bool tf32) {
  const WeightedGeometry geometry = linear_geometry(name, inputs.x, inputs.weight, tf32);
  return add_weighted(graph, std::move(name), inputs, geometry, {inputs.x.desc.dtype, geometry.y_shape});
}

}  // namespace fusium::detail
