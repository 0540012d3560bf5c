// For each operation: whether the simd engine takes a problem, and the step that runs one that it took.
#pragma once

#include "core/engine.hpp"

namespace fusium::cpu {

Refusal check(const SdpaProblem& problem);
std::unique_ptr<Step> prepare(const SdpaProblem& problem, int threads);

Refusal check(const SdpaBackwardProblem& problem);
std::unique_ptr<Step> prepare(const SdpaBackwardProblem& problem, int threads);

Refusal check(const ConvProblem& problem);
std::unique_ptr<Step> prepare(const ConvProblem& problem, int threads);

Refusal check(const WeightGradientProblem& problem);
std::unique_ptr<Step> prepare(const WeightGradientProblem& problem, int threads);

Refusal check(const ElementwiseProblem& problem);
std::unique_ptr<Step> prepare(const ElementwiseProblem& problem, int threads);

Refusal check(const StoreProblem& problem);
std::unique_ptr<Step> prepare(const StoreProblem& problem, int threads);

Refusal check(const CalibrateProblem& problem);
std::unique_ptr<Step> prepare(const CalibrateProblem& problem, int threads);

Refusal check(const MergeProblem& problem);
std::unique_ptr<Step> prepare(const MergeProblem& problem, int threads);

}  // namespace fusium::cpu
