// What can be known of the GPU's attention without a GPU.
#include "cuda/sdpa_planning.hpp"

#include <gtest/gtest.h>

#include <map>
#include <set>
#include <tuple>

#include "support/kernels.hpp"
#include "support/sdpa_cases.hpp"

namespace fusium::test {
namespace {

using cuda::kA10;
using cuda::kH100;

SdpaProblem problem_of(const SdpaCase& c) { return c.problem().value_or(SdpaProblem()); }

class SdpaKernels : public testing::TestWithParam<SdpaCase> {};

TEST_P(SdpaKernels, CompileCleanly) {
  const SdpaProblem problem = problem_of(GetParam());
  ASSERT_FALSE(cuda::sm80_engine().check(problem, kH100));
  expect_clean_kernels(cuda::sm80_engine(), problem, kH100);
  if (!cuda::sm90_engine().check(problem, kH100)) expect_clean_kernels(cuda::sm90_engine(), problem, kH100);
}

INSTANTIATE_TEST_SUITE_P(Cases, SdpaKernels, testing::ValuesIn(sdpa_cases()), testing::PrintToStringParamName());

TEST(SdpaPlanning, TheWidestHeadsFitTheSmallestSharedMemory) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    expect_clean_kernels(cuda::sm80_engine(), problem_of({.name = "", .head_dim = 576, .dtype = dtype}), kA10);
  }
}

TEST(SdpaPlanning, EveryHeadSizeFitsSharedMemory) {
  for (i64 head_dim = 8; head_dim <= 576; head_dim += 8) {
    for (i64 v_dim = 8; v_dim <= 576; v_dim += 8) {
      const SdpaProblem problem = problem_of(
          {.name = "", .heads = 64, .q_len = 2048, .head_dim = head_dim, .v_dim = v_dim, .dtype = DType::f16});
      if (std::max(head_dim, v_dim) <= 256 || std::min(head_dim, v_dim) > 32) {
        ASSERT_FALSE(cuda::sm90_engine().check(problem, kH100));
        ASSERT_LE(cuda::sm90_engine().plan(problem, kH100).launches[0].grid.shared_bytes, kH100.shared_bytes)
            << head_dim << ", " << v_dim;
      }
      ASSERT_LE(cuda::sm80_engine().plan(problem, kA10).launches[0].grid.shared_bytes, kA10.shared_bytes)
          << head_dim << ", " << v_dim;
    }
  }
}

/// The kernels that each of three sweeps needs: of both lengths, of the keys in decoding, and of the queries.
std::array<std::set<std::string>, 3> swept_kernels(const cuda::GpuEngine& engine, SdpaCase c) {
  std::array<std::set<std::string>, 3> kernels;
  c.options.causal = Causal::bottom_right;
  for (i64 length = 1; length <= 8192; ++length) {
    for (auto* sweep = kernels.data();
         const auto& lengths : {std::pair<i64, i64>(length, length), {1, length}, {length, 8192}}) {
      std::tie(c.q_len, c.kv_len) = lengths;
      for (const cuda::Launch& launch : engine.plan(problem_of(c), kH100).launches) sweep->insert(launch.kernel.type);
      ++sweep;
    }
  }
  return kernels;
}

TEST(SdpaPlanning, ASweepOfLengthsCompilesAtMostFourKernels) {
  for (const cuda::GpuEngine* engine : {&cuda::sm90_engine(), &cuda::sm80_engine()}) {
    for (const i64 head_dim : {64, 128}) {
      std::set<std::string> all;
      for (std::set<std::string>& kernels :
           swept_kernels(*engine, {.name = "", .heads = 32, .kv_heads = 8, .head_dim = head_dim, .dtype = DType::bf16}))
        all.merge(kernels);
      EXPECT_LE(all.size(), 4U) << engine->name();
    }
    for (const std::set<std::string>& kernels :
         swept_kernels(*engine, {.name = "", .heads = 8, .kv_heads = 8, .dtype = DType::f32}))
      EXPECT_LE(kernels.size(), 4U) << engine->name();
  }
}

TEST(SdpaPlanning, OnlyALongPrefillUnpacksAQuantizedCache) {
  for (const i64 q_len : {1, 16, 4096}) {
    const SdpaProblem problem = problem_of({.name = "",
                                            .heads = 32,
                                            .kv_heads = 8,
                                            .q_len = q_len,
                                            .kv_len = 32768,
                                            .head_dim = 128,
                                            .dtype = DType::f16,
                                            .k_quantization = QuantizationCase{.dtype = DType::u4},
                                            .v_quantization = QuantizationCase{.dtype = DType::u4}});
    const std::size_t unpacked = std::size_t{8} * 32768 * 128 * 2 * 2;
    EXPECT_EQ(cuda::sm80_engine().plan(problem, kH100).workspace_size >= unpacked / 4, q_len == 4096);
  }
}

TEST(SdpaPlanning, TheWorkspaceIsSmallAtAnyLength) {
  for (const i64 q_len : {1, 512, 131072}) {
    const SdpaProblem problem =
        problem_of({.name = "", .heads = 1, .q_len = q_len, .kv_len = 131072, .head_dim = 128, .dtype = DType::bf16});
    EXPECT_LE(cuda::sm90_engine().plan(problem, kH100).workspace_size, 64U << 20);
    EXPECT_LE(cuda::sm80_engine().plan(problem, kH100).workspace_size, 64U << 20);
  }
}

TEST(SdpaPlanning, Sm90SaysWhyItRefuses) {
  const auto reason = [](const SdpaCase& c, const cuda::GpuInfo& gpu = kH100) {
    return cuda::sm90_engine().check(problem_of(c), gpu).value_or("");
  };
  EXPECT_EQ(reason({.name = "", .dtype = DType::f16}), "");
  EXPECT_EQ(reason({.name = "", .head_dim = 256, .dtype = DType::f32}),
            "the head size is 256, and its limit in f32 is 128");
  EXPECT_EQ(reason({.name = "", .dtype = DType::f16}, kA10), "the GPU has compute capability 8.6, and it needs 9.0");
  EXPECT_NE(
      reason({.name = "", .q_len = 8, .arrangement = Arrangement::misaligned, .dtype = DType::f16}).find("16 bytes"),
      std::string::npos);
}

TEST(SdpaSchedule, CoversEachRowsVisibleKeysOnce) {
  for (const SdpaCase& c : sdpa_cases()) {
    if (c.dtype != DType::f16 || !c.problem() || cuda::features_of(problem_of(c)).ranged) continue;
    const SdpaProblem p = problem_of(c);
    const cuda::SdpaSchedule s =
        cuda::cut_work(p, {.rows = 192, .row_unit = 64, .keys = 128, .blocks = 132, .overhead = 96}).schedule;

    std::map<std::tuple<int, int, int>, std::pair<int, int>> seen;  // Row -> pieces, keys.
    for (int index = 0; index < s.count; ++index) {
      const cuda::SdpaWork work = s.at(index);
      for (int row = work.row; row < work.row + s.tile_rows; ++row) {
        const cuda::QueryRow query = s.query(work, row, s.visibility.rows, s.visibility.rows);
        if (!query.exists) continue;
        ASSERT_TRUE(work.batch < p.batch && query.head < p.heads && query.head / p.group() == work.kv_head) << c;
        auto& [pieces, keys] = seen[{work.batch, query.head, query.position}];
        ++pieces;
        keys += greater(lesser(work.key_end, s.key_end_of(row)) - work.key_begin, 0);
      }
    }
    ASSERT_EQ(std::ssize(seen), c.batch * c.heads * c.q_len) << c;
    for (const auto& [row, counts] : seen)
      ASSERT_EQ(counts, std::pair(s.splits, p.visibility().end(std::get<2>(row)))) << c;
  }
}

}  // namespace
}  // namespace fusium::test
