#pragma once

#include <fusium/plan.hpp>
#include <memory>
#include <vector>

#include "core/engine.hpp"
#include "graph/state.hpp"

namespace fusium::detail {

/// A tensor that the caller binds, or a constant. What `execute` checks is copied, since the graph may change after
/// `build`.
struct Port {
  std::shared_ptr<const Value> value;
  std::size_t bytes = 0;
  std::size_t alignment = 0;
  bool written = false;
};

/// An operand's address: an offset into a port, or into the workspace.
struct Location {
  static constexpr int kWorkspace = -1;
  static constexpr int kAbsent = -2;

  int port = kAbsent;
  i64 offset = 0;
};

struct PlannedStep {
  StepInfo info;
  std::unique_ptr<Step> step;
  std::vector<Location> operands;
  std::size_t scratch_offset = 0;
};

struct PlanState {
  /// `execute` keeps the ports' addresses on the stack.
  static constexpr std::size_t kMaxPorts = 4096;

  Device device;
  std::vector<Port> ports{};
  std::vector<PlannedStep> steps{};
  std::size_t workspace_size = 0;  ///< With room to align its start.
};

}  // namespace fusium::detail
