// For each operation: whether the sm90 engine takes a problem, and how it runs one that it took.
#pragma once

#include "cuda/gpu_info.hpp"
#include "cuda/kernels/conv_form.hpp"
#include "cuda/program.hpp"

namespace fusium::cuda::sm90 {

Refusal check(const SdpaProblem& problem);
Program plan(const SdpaProblem& problem, const GpuInfo& gpu);

Refusal check(const SdpaBackwardProblem& problem);
Program plan(const SdpaBackwardProblem& problem, const GpuInfo& gpu);

Refusal check(const ConvProblem& problem);
Program plan(const ConvProblem& problem, const GpuInfo& gpu);

/// Whether TMA can step as the form does.
Refusal check_strides(const ConvForm& form);

Refusal check(const WeightGradientProblem& problem);
Program plan(const WeightGradientProblem& problem, const GpuInfo& gpu);

template <class Other>
Refusal check(const Other&) {
  return "work that multiplies no matrices gains nothing from TMA or wgmma";
}

}  // namespace fusium::cuda::sm90
