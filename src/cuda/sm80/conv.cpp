#include "cuda/sm80/planners.hpp"

namespace fusium::cuda::sm80 {

Refusal check(const ConvProblem&) { return "it has no convolution"; }
Program plan(const ConvProblem&, const GpuInfo&) { return {}; }
Refusal check(const ElementwiseProblem&) { return "it has no elementwise kernel"; }
Program plan(const ElementwiseProblem&, const GpuInfo&) { return {}; }

}  // namespace fusium::cuda::sm80
