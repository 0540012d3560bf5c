// For each operation: whether the sm80 engine takes a problem, and how it runs one that it took.
#pragma once

#include "cuda/gpu_info.hpp"
#include "cuda/program.hpp"

namespace fusium::cuda::sm80 {

Refusal check(const SdpaProblem& problem);
Program plan(const SdpaProblem& problem, const GpuInfo& gpu);

Refusal check(const SdpaBackwardProblem& problem);
Program plan(const SdpaBackwardProblem& problem, const GpuInfo& gpu);

Refusal check(const ConvProblem& problem);
Program plan(const ConvProblem& problem, const GpuInfo& gpu);
Program plan_depthwise(const ConvProblem& problem, const GpuInfo& gpu);
/// Depthwise on the tensor cores, if that is possible and quicker.
std::optional<Program> plan_banded(const ConvProblem& problem, const GpuInfo& gpu);

Refusal check(const WeightGradientProblem& problem);
Program plan(const WeightGradientProblem& problem, const GpuInfo& gpu);
Program plan_bias_gradient(const ConvProblem& problem, const GpuInfo& gpu);

Refusal check(const ElementwiseProblem& problem);
Program plan(const ElementwiseProblem& problem, const GpuInfo& gpu);

Refusal check(const StoreProblem& problem);
Program plan(const StoreProblem& problem, const GpuInfo& gpu);

Refusal check(const CalibrateProblem& problem);
Program plan(const CalibrateProblem& problem, const GpuInfo& gpu);

Refusal check(const MergeProblem& problem);
Program plan(const MergeProblem& problem, const GpuInfo& gpu);

}  // namespace fusium::cuda::sm80
