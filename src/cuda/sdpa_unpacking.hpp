// A long prefill reads each key for dozens of tiles of rows. Converting it every time would cost half as much again as
// the products, so there it is converted once, into the workspace, and the rest is a plain problem.
#pragma once

#include <functional>

#include "cuda/program.hpp"

namespace fusium::cuda {

bool should_unpack(const SdpaProblem& problem);
/// What is left to do afterwards.
SdpaProblem unpacked(const SdpaProblem& problem);
Program plan_unpacked(const SdpaProblem& problem, const std::function<Program(const SdpaProblem&)>& plan);

}  // namespace fusium::cuda
