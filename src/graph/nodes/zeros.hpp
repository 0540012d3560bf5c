#pragma once

#include "graph/state.hpp"

namespace fusium::detail {

/// Appends the calls that fill a floating-point value with zeros.
void lower_zeros(const Value& value, std::vector<Call>& calls);

}  // namespace fusium::detail
