// Graph -> calls -> engines -> plan.
#pragma once

#include <fusium/graph.hpp>
#include <memory>
#include <vector>

#include "graph/plan_state.hpp"
#include "graph/state.hpp"

namespace fusium::detail {

std::vector<EngineAnswer> explain(const GraphState& graph, const Device& device, const BuildOptions& options);
std::shared_ptr<const PlanState> build(const GraphState& graph, const Device& device, const BuildOptions& options);

}  // namespace fusium::detail
