#pragma once

#include <array>
#include <fusium/options.hpp>

#include "graph/state.hpp"

namespace fusium::detail {

/// Attention's tensors by SdpaBackwardProblem::Operand, which begins with SdpaProblem's; null where absent.
struct SdpaValues : std::array<const Value*, SdpaBackwardProblem::kOperands> {};

/// Validates attention on these inputs and adds its node. Returns them with O, the LSE and its rest filled in.
SdpaValues add_sdpa(GraphState& graph, const SdpaValues& values, const SdpaOptions& options);

/// The same for the backward pass, which fills in the gradients that there are.
SdpaValues add_sdpa_backward(GraphState& graph, const SdpaValues& values, const SdpaOptions& options);

}  // namespace fusium::detail
