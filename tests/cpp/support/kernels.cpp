#include "support/kernels.hpp"

#include "cuda/runtime/compiler.hpp"
#include "graph/lower.hpp"

namespace fusium::test {

void expect_clean_kernels(const cuda::GpuEngine& engine, const Problem& problem, const cuda::GpuInfo& gpu) {
  for (const cuda::Launch& launch : engine.plan(problem, gpu).launches) {
    SCOPED_TRACE(launch.kernel.type);
    EXPECT_GT(launch.grid.blocks, 0);
    EXPECT_LE(launch.grid.threads, 1024);
    EXPECT_LE(launch.grid.shared_bytes, gpu.shared_bytes);
    const std::string source = launch.kernel.text();
    if (std::getenv("FUSIUM_TEST_PLANS_ONLY") != nullptr) continue;
    const std::string log = cuda::compile(source, gpu.arch).log;
    EXPECT_NE(log.find(" 0 bytes stack frame, 0 bytes spill stores"), std::string::npos) << log;
    for (const char* complaint : {"warning", "Performance Loss", "serialized", "injected"}) {
      EXPECT_EQ(log.find(complaint), std::string::npos) << log;
    }
  }
}

void expect_clean_kernels(const Graph& graph) {
  for (const detail::Call& call : detail::lower(detail::state_of(graph))) {
    ASSERT_FALSE(cuda::sm80_engine().check(call.problem, cuda::kH100));
    for (const cuda::GpuEngine* engine : {&cuda::sm80_engine(), &cuda::sm90_engine()}) {
      if (!engine->check(call.problem, cuda::kH100)) expect_clean_kernels(*engine, call.problem, cuda::kH100);
    }
  }
}

}  // namespace fusium::test
