// Plans the kernel for few rows. It belongs to the sm80 engine; sm90 only asks whether to leave a problem to it.
#pragma once

#include "cuda/gpu_info.hpp"
#include "cuda/program.hpp"

namespace fusium::cuda {

bool suits_decoding(const SdpaProblem& problem, const GpuInfo& gpu);
Program plan_decoding(const SdpaProblem& problem, const GpuInfo& gpu);

}  // namespace fusium::cuda
