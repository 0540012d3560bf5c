// Each of attention's options refuses what it cannot mean, with a message that says what is allowed.
#include <gtest/gtest.h>

#include <cmath>

#include "support/run.hpp"

namespace fusium::test {
namespace {

using enum DType;

/// Two sequences of 8 queries in 4 heads, against 32 keys in 2, unless a test puts other tensors in their place.
class SdpaValidation : public testing::Test {
 protected:
  Tensor input(DType dtype, const Dims& shape) { return graph_.input("x", {dtype, shape}); }
  Tensor cache(DType dtype, const Dims& shape) { return graph_.input("k", {dtype, shape}); }

  testing::AssertionResult refuses(const SdpaOptions& options, const std::vector<std::string>& parts,
                                   ErrorCode code = ErrorCode::invalid_argument) {
    return throws([&] { graph_.sdpa(q_, k_, v_, options); }, code, parts);
  }

  Graph graph_;
  Tensor q_ = graph_.input("q", {f16, {2, 4, 8, 64}});
  Tensor k_ = cache(f16, {2, 2, 32, 64});
  Tensor v_ = graph_.input("v", {f16, {2, 2, 32, 64}});
};

TEST_F(SdpaValidation, Masks) {
  EXPECT_TRUE(refuses({.mask = input(bf16, {8, 32})}, {"'x', the mask, is bf16", "boolean, f32, f16"}));
  EXPECT_TRUE(refuses({.mask = input(boolean, {8, 31})}, {"(8, 31)", "(2, 4, 8, 32)", "heads, queries, keys"}));
  EXPECT_TRUE(refuses({.mask = input(f32, {2, 8, 32})}, {"(2, 8, 32)", "does not broadcast"}));
  EXPECT_TRUE(refuses({.mask = input(f32, {3, 2, 4, 8, 32})}, {"does not broadcast"}));
  EXPECT_TRUE(refuses({.mask = Graph().input("mask", {boolean, {8, 32}})}, {"'mask'", "another graph"}));
}

TEST_F(SdpaValidation, WindowsAndScores) {
  EXPECT_TRUE(refuses({.window = {.left = -1}}, {"left side is -1", "at least 0"}));
  EXPECT_TRUE(refuses({.window = {.right = -2}}, {"right side is -2", "at least 0"}));
  for (const double cap : {0.0, -1.0, 1e7, std::nan("")})
    EXPECT_TRUE(refuses({.softcap = cap}, {"softcap is", "1e-6 to 1e6"}));
  EXPECT_TRUE(refuses({.alibi = input(f32, {2})}, {"the slopes", "(2, 4)"}));
  EXPECT_TRUE(refuses({.sinks = input(s32, {4})}, {"the sinks, is s32", "f16, bf16, f32"}));
  EXPECT_TRUE(refuses({.scale = 1, .scale_tensor = input(f32, {1})}, {"scale and scale_tensor"}));
  EXPECT_TRUE(refuses({.scale_tensor = input(f32, {2})}, {"(2)", "one element"}));
  EXPECT_TRUE(refuses({.scale_tensor = input(s32, {1})}, {"the scale, is s32"}));
}

TEST_F(SdpaValidation, Lengths) {
  EXPECT_TRUE(refuses({.q_lengths = input(f32, {2})}, {"the lengths, is f32", "s32, s64"}));
  EXPECT_TRUE(refuses({.kv_lengths = input(s32, {3})}, {"the lengths", "(3)", "(2)"}));
  EXPECT_TRUE(refuses({.q_lengths = input(s32, {2}), .q_offsets = input(s32, {3})}, {"q_lengths and q_offsets"}));
  EXPECT_TRUE(refuses({.kv_lengths = input(s32, {2}), .kv_offsets = input(s32, {3})}, {"kv_offsets", "kv_lengths"}));
}

TEST_F(SdpaValidation, PackedSequences) {
  EXPECT_TRUE(refuses({.q_offsets = input(s32, {3})}, {"'q'", "(heads, tokens, head size)"}));
  EXPECT_TRUE(refuses({.kv_offsets = input(s32, {3})}, {"'k'", "(heads, tokens, head size)"}));
  q_ = graph_.input("q", {f16, {4, 16, 64}});
  EXPECT_TRUE(refuses({.q_offsets = input(s32, {1})}, {"sequences + 1"}));
  EXPECT_TRUE(refuses({.q_offsets = input(s32, {1, 3})}, {"sequences + 1"}));
  EXPECT_TRUE(refuses({.q_offsets = input(u8, {3})}, {"the offsets, is u8", "s32, s64"}));
  EXPECT_TRUE(refuses({.q_offsets = input(s32, {4})}, {"(4)", "(2, 2, 32, 64)", "do not broadcast"}));
  EXPECT_TRUE(refuses({.q_offsets = input(s32, {2})}, {"do not broadcast"}));
}

TEST_F(SdpaValidation, Pages) {
  EXPECT_TRUE(refuses({.page_table = input(f32, {2, 5})}, {"the page table, is f32", "s32, s64"}));
  EXPECT_TRUE(refuses({.page_table = input(s32, {})}, {"(batch, pages)"}));
  EXPECT_TRUE(refuses({.page_table = input(s32, {3, 5})}, {"(3, 5)", "do not broadcast"}));
  EXPECT_TRUE(refuses({.kv_offsets = input(s32, {3}), .page_table = input(s32, {2, 5})}, {"kv_offsets", "page_table"}));
  EXPECT_TRUE(refuses({.page_table = input(s32, {2, 1 << 25})}, {"limit"}, ErrorCode::unsupported));
  k_ = cache(f16, {9, 2, 32, 64});
  EXPECT_TRUE(refuses({.page_table = input(s32, {2, 5})}, {"'v'", "as many as"}));
  for (const Dims& pool : {Dims{9, 2, 24, 64}, Dims{0, 2, 16, 64}, Dims{2, 16, 64}}) {
    k_ = v_ = cache(f16, pool);
    EXPECT_TRUE(refuses({.page_table = input(s32, {2, 5})}, {to_string(pool), "at least one page", "power of two"}));
  }
}

TEST_F(SdpaValidation, Quantization) {
  const auto with = [](const Tensor& scales, const std::optional<Tensor>& zero_points = {}) {
    return SdpaOptions{.k_quantization = Quantization{.scales = scales, .zero_points = zero_points}};
  };
  const Tensor scales = input(f16, {2, 2, 32, 2});
  EXPECT_TRUE(refuses(with(scales), {"'k'", "is f16", "s8, u8, s4, u4"}));
  EXPECT_TRUE(refuses({.v_quantization = Quantization{.scales = scales}}, {"'v'", "is f16", "s8, u8, s4, u4"}));
  k_ = cache(u4, {2, 2, 32, 64});
  EXPECT_TRUE(refuses({}, {"'k' is u4", "with scales"}));
  EXPECT_TRUE(refuses(with(input(f64, {1})), {"the scales, is f64", "f16, bf16, f32"}));
  EXPECT_TRUE(refuses(with(input(f16, {2, 2, 32, 3})), {"3 groups", "divisor of 64"}));
  EXPECT_TRUE(refuses(with(input(f16, {2, 2, 32, 0})), {"0 groups", "divisor of 64"}));
  EXPECT_TRUE(refuses(with(input(f16, {2, 2, 31, 2})), {"the scales", "(2, 2, 31, 2)", "(2, 2, 32, 2)"}));
  EXPECT_TRUE(refuses(with(scales, input(f16, {1})), {"the zero points, is f16", "s4, u4, s8, u8, s32"}));
  EXPECT_TRUE(refuses(with(scales, input(u8, {2, 2, 32, 4})), {"the zero points", "(2, 2, 32, 4)", "(2, 2, 32, 2)"}));
  k_ = graph_.input("k", {s4, {2, 2, 32, 64}, {8192, 4096, 65, 1}});
  EXPECT_TRUE(refuses(with(scales), {"'k'", "whole bytes"}));
}

}  // namespace
}  // namespace fusium::test
