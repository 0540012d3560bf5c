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

const Value& add_linear(GraphState& graph, std::string name, const WeightedInputs& inputs, bool tf32);
const Value& add_conv(GraphState& graph, std::string name, const WeightedInputs& inputs, const ConvOptions& options);

/// What linear and conv nodes share: both become a ConvProblem.
class WeightedNode : public ChainNode {
 protected:
  WeightedNode(std::string node_name, const WeightedInputs& operands, bool tf32);

  /// Completes the problem, whose geometry and weight are set, and appends its calls. The `operands` are (batch...,
  /// channel): any number of leading dimensions if the problem is pointwise, and otherwise four.
  void emit(ConvProblem problem, TailOperands& operands, std::vector<Call>& calls) const;
  void check_limit(std::string_view what, double size) const;

 private:
  bool tf32_;
};

}  // namespace fusium::detail
