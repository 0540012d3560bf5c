#pragma once

#include "graph/chain.hpp"

namespace fusium::detail {

/// A weighted node's operands, with the options' tensors resolved.
struct WeightedInputs {
  const Value& x;
  const Value& weight;
  const Value* bias;
  std::vector<Link> post;
};

/// How a linear or conv node's tensors map onto a ConvProblem's.
struct WeightedGeometry {
  /// x, y or a post-op's operand, as (batch..., channel). A convolution's has four dimensions before the channel.
  [[nodiscard]] TensorDesc arrange(const TensorDesc& desc) const;
  /// The problem with only its axes and its weight filled in.
  [[nodiscard]] ConvProblem problem(const TensorDesc& weight) const;
  /// That of the product which takes the result's gradient to x's, with the same weight.
  [[nodiscard]] WeightedGeometry adjoint() const;
  [[nodiscard]] int channel_axis() const { return -spatial - 1; }

  int spatial = 0;  ///< None for a linear layer.
  i64 groups = 1;
  bool transposed = false;
  bool tf32 = false;
  std::array<ConvAxis, 3> axes{};
  Dims x_shape{};
  Dims y_shape{};
};

/// These check the operands' shapes and the options.
WeightedGeometry linear_geometry(std::string_view node, const Value& x, const Value& weight, bool tf32);
WeightedGeometry conv_geometry(std::string_view node, const Value& x, const Value& weight, const ConvOptions& options);

void check_conv_limit(std::string_view node, std::string_view what, double size);
void check_same_type(std::string_view node, const Value& value, const Value& first);

/// Sets the problem's x and y from the first two of the arranged `descs`. If it is pointwise, their leading dimensions
/// are first merged into four, and any that remain are left to the loop.
OuterLoop place_operands(ConvProblem& problem, std::span<TensorDesc> descs);

/// Adds the node that computes `result`, whose shape is the geometry's.
const Value& add_weighted(GraphState& graph, std::string name, const WeightedInputs& inputs,
                          const WeightedGeometry& geometry, const TensorDesc& result);

const Value& add_linear(GraphState& graph, std::string name, const WeightedInputs& inputs, bool tf32);
const Value& add_conv(GraphState& graph, std::string name, const WeightedInputs& inputs, const ConvOptions& options);

}  // namespace fusium::detail
