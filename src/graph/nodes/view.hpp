// Other ways to see a value's memory. They cost nothing, unless one is an output or a reshape needs a copy.
#pragma once

#include "graph/state.hpp"

namespace fusium::detail {

const Value& add_reshape(GraphState& graph, const Value& x, const Dims& shape);
const Value& add_permute(GraphState& graph, const Value& x, const Dims& order);
const Value& add_slice(GraphState& graph, const Value& x, int dimension, i64 begin, i64 end, i64 step);

}  // namespace fusium::detail
