#pragma once

#include "cuda/program.hpp"

namespace fusium::cuda {

/// One launch. Other operations use it too, to copy and to add.
Program plan_elementwise(const ElementwiseProblem& problem);

}  // namespace fusium::cuda
