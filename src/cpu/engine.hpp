#pragma once

#include <string_view>

#include "core/engine.hpp"

namespace fusium::cpu {

/// Highway kernels for the best instruction set that the processor has, on OpenMP's threads.
const Engine& simd_engine();

/// The name of the instruction set in use.
std::string_view instruction_set();

}  // namespace fusium::cpu
