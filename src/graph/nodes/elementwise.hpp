#pragma once

#include "graph/chain.hpp"

namespace fusium::detail {

/// Adds the node that applies `link` to x. The two operands of a binary one broadcast against each other.
const Value& add_elementwise(GraphState& graph, const Value& x, const Link& link);

/// Adds the node that multiplies dy by a slope of `link` at x.
const Value& add_elementwise_gradient(GraphState& graph, const Value& dy, const Value& x, Link link, PostForm slope);

/// Adds the node that copies x into contiguous memory.
const Value& add_copy(GraphState& graph, const Value& x);

/// Appends the calls that run a tail on x.
void lower_elementwise(const Value& x, const Tail& tail, std::vector<Call>& calls);

}  // namespace fusium::detail
