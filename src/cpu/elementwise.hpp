#pragma once

#include "core/engine.hpp"

namespace fusium::cpu {

/// The step for a convolution that has nothing to sum: its post-ops, applied to zeros.
std::unique_ptr<Step> prepare_empty_sum(const ConvProblem& problem, int threads);

}  // namespace fusium::cpu
