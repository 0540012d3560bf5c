#include "cpu/planners.hpp"

namespace fusium::cpu {

Refusal check(const SdpaBackwardProblem&) { return "it has no backward pass for attention"; }
std::unique_ptr<Step> prepare(const SdpaBackwardProblem&, int) { return nullptr; }

}  // namespace fusium::cpu
