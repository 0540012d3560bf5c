#include "cuda/sm90/planners.hpp"

namespace fusium::cuda::sm90 {

Refusal check(const SdpaBackwardProblem&) { return "it has no backward pass for attention"; }
Program plan(const SdpaBackwardProblem&, const GpuInfo&) { return {}; }

}  // namespace fusium::cuda::sm90
