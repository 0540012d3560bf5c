#pragma once

#include <gtest/gtest.h>

#include <fusium/graph.hpp>

#include "cuda/engines.hpp"

namespace fusium::test {

/// Plans a problem for a described GPU and compiles its kernels. Fails on a launch that the GPU would refuse, and on a
/// kernel that spills or whose matrix instructions the assembler had to serialize. FUSIUM_TEST_PLANS_ONLY leaves out
/// the compilation, which is the same for every copy of the library.
void expect_clean_kernels(const cuda::GpuEngine& engine, const Problem& problem, const cuda::GpuInfo& gpu);

/// The same for each step of a graph, on each engine that accepts it on an H100.
void expect_clean_kernels(const Graph& graph);

}  // namespace fusium::test
