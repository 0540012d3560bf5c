#pragma once

#include <vector>

#include "graph/state.hpp"

namespace fusium::detail {

/// The calls that compute the graph's outputs, in order, with elementwise nodes fused into their producers.
std::vector<Call> lower(const GraphState& graph);

}  // namespace fusium::detail
