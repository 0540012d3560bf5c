// Rows that do not start on 16 bytes, as with heads of 36, can be loaded only element by element. Unless each is read
// just once, they are copied into the workspace first, and the rest is an ordinary problem.
#pragma once

#include <functional>

#include "cuda/program.hpp"

namespace fusium::cuda {

bool should_align(const SdpaProblem& problem);
/// What is left to do afterwards.
SdpaProblem aligned(const SdpaProblem& problem);
Program plan_aligned(const SdpaProblem& problem, const std::function<Program(const SdpaProblem&)>& plan);

}  // namespace fusium::cuda
