#pragma once

#include "core/engine.hpp"

namespace fusium::reference {

void run(const SdpaProblem& problem, const Arguments& arguments, int threads);

}  // namespace fusium::reference
