#pragma once

#include <memory>

#include "cuda/program.hpp"
#include "cuda/runtime/gpu.hpp"

namespace fusium::cuda {

/// Compiles and loads a program's kernels.
std::unique_ptr<Step> load_program(Program program, Gpu& gpu);

/// Enqueues one kernel. The GPU's context must be current.
void enqueue(const Gpu& gpu, CUfunction function, const Grid& grid, void* params, Stream stream);

}  // namespace fusium::cuda
