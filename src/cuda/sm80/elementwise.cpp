#include "cuda/elementwise_planning.hpp"
#include "cuda/sm80/planners.hpp"

namespace fusium::cuda::sm80 {

Refusal check(const ElementwiseProblem& p) {
  if (p.y.elements() / p.y.shape[4] > ConvProblem::kMaxSize) return "it takes at most 2^30 rows that do not merge";
  return std::nullopt;
}

Program plan(const ElementwiseProblem& problem, const GpuInfo&) { return plan_elementwise(problem); }

}  // namespace fusium::cuda::sm80
