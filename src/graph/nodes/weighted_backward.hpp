#pragma once

#include "graph/nodes/weighted.hpp"

namespace fusium::detail {

/// Those of x, the weight and the bias. Each has a node of its own, which runs only if it is needed.
using GradientValues = std::array<const Value*, 3>;

GradientValues add_linear_backward(GraphState& graph, const std::string& name, const Value& dy,
                                   const WeightedInputs& inputs, bool tf32);
GradientValues add_conv_backward(GraphState& graph, const std::string& name, const Value& dy,
                                 const WeightedInputs& inputs, const ConvOptions& options);

}  // namespace fusium::detail
