#pragma once

#include <gtest/gtest.h>

#include "cuda/engines.hpp"

namespace fusium::test {

/// Plans a problem for a described GPU and compiles its kernels. Fails on a launch that the GPU would refuse, and on a
/// kernel that spills or whose matrix instructions the assembler had to serialize.
void expect_clean_kernels(const cuda::GpuEngine& engine, const Problem& problem, const cuda::GpuInfo& gpu);

}  // namespace fusium::test
