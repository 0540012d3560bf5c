#include "graph/build.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "graph/engines.hpp"
#include "graph/lower.hpp"
#include "graph/workspace.hpp"

namespace fusium::detail {
namespace {

/// Makes a port of each input, constant and output. Returns each value's port, or kWorkspace.
std::vector<int> add_ports(const GraphState& graph, PlanState& plan) {
  std::vector<int> port_of(graph.values.size(), Location::kWorkspace);
  plan.ports.reserve(graph.values.size());
  for (const auto& value : graph.values) {
    if (value->role == Role::intermediate) continue;
    if (value->constant && value->constant->device() != plan.device) {
      invalid("constant '{}' is on {}; expected {}, the plan's device", value->name, value->constant->device().name(),
              plan.device.name());
    }
    const bool written = value->role == Role::output || value->stored_into;
    // A CPU reads from any address, and weights that are mapped from a file may lie at any.
    if (const TensorDesc& desc = value->desc;
        desc.alignment < size_of(desc.dtype) && (written || plan.device.kind() != DeviceKind::cpu)) {
      invalid("'{}' has alignment {}; expected at least {} bytes, the size of {}", value->name, desc.alignment,
              size_of(desc.dtype), to_string(desc.dtype));
    }
    port_of[value->index] = static_cast<int>(plan.ports.size());
    plan.ports.push_back(
        {.value = value, .bytes = value->desc.bytes(), .alignment = value->desc.alignment, .written = written});
  }
  if (plan.ports.size() > PlanState::kMaxPorts) {
    fail(ErrorCode::unsupported, "the graph has {} inputs and outputs; the limit is {}", plan.ports.size(),
         PlanState::kMaxPorts);
  }
  return port_of;
}

/// Gives every operand and every step's scratch its place.
void place_memory(const GraphState& graph, const std::vector<Call>& calls, const std::vector<int>& port_of,
                  PlanState& plan) {
  const std::size_t values = graph.values.size();
  const auto steps = static_cast<int>(calls.size());

  std::vector<Lifetime> lifetimes(values + steps);  // One for each value, then one for each step's scratch.
  for (int i = 0; i < steps; ++i) {
    lifetimes[values + i] = {.bytes = plan.steps[i].step->workspace_size(), .first = i, .last = i};
    for (const auto& [value, offset] : calls[i].operands) {
      if (value == nullptr || value->role != Role::intermediate) continue;
      Lifetime& lifetime = lifetimes[value->index];
      lifetime = {.bytes = value->desc.bytes(), .first = lifetime.bytes > 0 ? lifetime.first : i, .last = i};
    }
  }
  const std::size_t total = place_in_workspace(lifetimes);
  plan.workspace_size = total > 0 ? total + kWorkspaceAlignment - 1 : 0;

  for (int i = 0; i < steps; ++i) {
    PlannedStep& step = plan.steps[i];
    step.scratch_offset = lifetimes[values + i].offset;
    step.operands.reserve(calls[i].operands.size());
    for (const auto& [value, offset] : calls[i].operands) {
      Location& location = step.operands.emplace_back();
      if (value == nullptr) continue;
      location = {.port = port_of[value->index], .offset = static_cast<i64>(lifetimes[value->index].offset) + offset};
    }
  }
}

}  // namespace

std::vector<EngineAnswer> explain(const GraphState& graph, const Device& device, const BuildOptions& options) {
  const EngineOrder order(device, options);
  std::vector<EngineAnswer> answers;
  for (const Call& call : lower(graph)) std::ranges::move(order.answers(call), std::back_inserter(answers));
  return answers;
}

std::shared_ptr<const PlanState> build(const GraphState& graph, const Device& device, const BuildOptions& options) {
  const EngineOrder order(device, options);
  const std::vector<Call> calls = lower(graph);
  auto plan = std::make_shared<PlanState>(PlanState{.device = device});
  const std::vector<int> port_of = add_ports(graph, *plan);
  for (const Call& call : calls) {
    const Engine& engine = order.choose(call);
    plan->steps.push_back({.info = {.node = call.node, .engine = engine.name()},
                           .step = engine.prepare(call.problem, device),
                           .operands = {}});
  }
  place_memory(graph, calls, port_of, *plan);
  return plan;
}

}  // namespace fusium::detail
