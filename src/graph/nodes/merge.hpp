#pragma once

#include <span>

#include "graph/state.hpp"

namespace fusium::detail {

/// A result of attention.
struct Attended {
  const Value* o;
  const Value* lse;
};

Attended add_merge(GraphState& graph, const std::string& name, std::span<const Attended> parts);

}  // namespace fusium::detail
