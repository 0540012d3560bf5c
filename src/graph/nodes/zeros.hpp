// Gradients that are sums of nothing.
#pragma once

#include "graph/state.hpp"

namespace fusium::detail {

/// Adds the node that makes zeros. It computes in the type of `unread`.
const Value& add_zeros(GraphState& graph, std::string name, const Value& unread, const TensorDesc& result);

/// Appends the calls that fill a floating-point value with zeros.
void lower_zeros(const Value& value, std::vector<Call>& calls);

}  // namespace fusium::detail
