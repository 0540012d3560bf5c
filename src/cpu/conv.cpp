#include "cpu/planners.hpp"

namespace fusium::cpu {

Refusal check(const ConvProblem&) { return "it has no convolution"; }
std::unique_ptr<Step> prepare(const ConvProblem&, int) { return nullptr; }
Refusal check(const ElementwiseProblem&) { return "it has no elementwise kernel"; }
std::unique_ptr<Step> prepare(const ElementwiseProblem&, int) { return nullptr; }

}  // namespace fusium::cpu
