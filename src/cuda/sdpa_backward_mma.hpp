// The tiles of attention's backward pass on mma.sync, which every GPU has.
#pragma once

#include <string>

#include "cuda/kernels/sdpa_backward_sm80_config.hpp"
#include "cuda/sdpa_backward_planning.hpp"

namespace fusium::cuda {

/// If even this does not fit the GPU's shared memory, nothing does.
SdpaBackwardSm80Config mma_config(const SdpaBackwardProblem& problem, Kept kept, bool adds_dq, const GpuInfo& gpu);
std::string source_of(const SdpaBackwardSm80Config& config);

}  // namespace fusium::cuda
