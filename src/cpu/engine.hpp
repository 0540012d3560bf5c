#pragma once

#include "core/engine.hpp"

namespace fusium::cpu {

/// Highway kernels for the best instruction set that the processor has, on OpenMP's threads.
const Engine& simd_engine();

}  // namespace fusium::cpu
