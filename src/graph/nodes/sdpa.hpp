#pragma once

#include <array>
#include <fusium/options.hpp>

#include "graph/state.hpp"

namespace fusium::detail {

/// Attention's inputs by SdpaProblem::Operand; null where absent.
using SdpaValues = std::array<const Value*, SdpaProblem::kOperands>;

/// Validates attention on these values and adds its node, whose outputs are O and LSE.
const Node& add_sdpa(GraphState& graph, const SdpaValues& values, const SdpaOptions& options);

}  // namespace fusium::detail
