#pragma once

#include <fusium/options.hpp>

#include "graph/state.hpp"

namespace fusium::detail {

/// Validates attention on these values and adds its node, whose outputs are O and LSE.
const Node& add_sdpa(GraphState& graph, const Value& q, const Value& k, const Value& v, const SdpaOptions& options);

}  // namespace fusium::detail
