#include "cuda/sm80/planners.hpp"

namespace fusium::cuda::sm80 {

Refusal check(const SdpaBackwardProblem&) { return "it has no backward pass for attention"; }
Program plan(const SdpaBackwardProblem&, const GpuInfo&) { return {}; }

}  // namespace fusium::cuda::sm80
