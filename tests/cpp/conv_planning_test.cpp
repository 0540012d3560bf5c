// What can be known of the GPU's convolution without a GPU.
#include "cuda/conv_planning.hpp"

#include <gtest/gtest.h>

#include <map>
#include <random>

#include "graph/lower.hpp"
#include "support/conv_cases.hpp"
#include "support/kernels.hpp"

namespace fusium::test {
namespace {

ConvProblem problem_of(const ConvCase& c) {
  return std::get<ConvProblem>(detail::lower(detail::state_of(ConvGraph(c).graph)).at(0).problem);
}

TEST(Divisor, IsExact) {
  for (const int divisor : {1, 2, 3, 7, 641, 65537, (1 << 30) - 1, 1 << 30}) {
    for (const int n : {0, 1, divisor - 1, divisor, 0x7ffffffe, 0x7fffffff, 0x7fffffff / divisor * divisor - 1}) {
      EXPECT_EQ(cuda::Divisor(divisor).divide(n), n / divisor) << n << " / " << divisor;
    }
  }
}

/// For each output of a line, the inputs that it reads and the taps that it reads them with.
using Reads = std::vector<std::map<int, int>>;

Reads reads_by_definition(const ConvAxis& axis, bool transposed) {
  Reads reads(axis.out);
  for (int output = 0; output < axis.out; ++output) {
    for (int tap = 0; tap < axis.taps; ++tap) {
      for (int input = 0; input < axis.in; ++input) {
        const auto [from, to] = transposed ? std::pair(input, output) : std::pair(output, input);
        if (from * axis.stride + tap * axis.dilation - axis.before == to) reads[output][input] = tap;
      }
    }
  }
  return reads;
}

Reads reads_of_form(const cuda::ConvForm& form) {
  const ConvAxis& real = form.real[2];
  const ConvAxis& axis = form.axes[2];
  const int fold = form.fold[2].value;
  Reads reads(real.out);
  for (int i = 0; i < axis.out * form.phases[2].value; ++i) {
    const int row = i % axis.out;
    const int output = form.output_of(2, row, i / axis.out);
    for (int j = 0; j < axis.taps * fold && output >= 0 && output < real.out; ++j) {
      const int position = axis.source(row, j / fold);
      const int input = fold > 1 ? real.source(position, j % fold) : position;
      const int tap = form.tap_of(2, j / fold, j % fold, i / axis.out);
      if (tap >= 0 && axis.has(position) && real.has(input)) {
        EXPECT_TRUE(reads[output].emplace(input, tap).second);
      }
    }
  }
  return reads;
}

TEST(ConvForm, ReadsWhatTheDefinitionDoes) {
  for (int i = 0; i < 2 * 5 * 4 * 3 * 4; ++i) {
    const bool transposed = i % 2 == 1;
    const i64 stride = i / 10 % 4 + 1;
    const ConvCase c{.name = "",
                     .in = 1,
                     .size = {14},
                     .kernel = i / 2 % 5 + 1,
                     .options = {.stride = stride,
                                 .padding = i / 120,
                                 .dilation = i / 40 % 3 + 1,
                                 .transposed = transposed,
                                 .output_padding = transposed ? stride - 1 : 0}};
    const ConvProblem p = problem_of(c);
    ASSERT_EQ(reads_of_form(cuda::make_form(p)), reads_by_definition(p.axes[2], p.transposed)) << i;
  }
}

TEST(ConvPlanning, AnyShapeFitsTheDeviceAndNeedsNoUnfoldedInput) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test repeats.
  const auto pick = [&](std::initializer_list<i64> values) { return values.begin()[random() % values.size()]; };
  for (int i = 0; i < 3000; ++i) {
    const i64 groups = pick({1, 1, 1, 2, 32});
    ConvCase c{.name = "",
               .batch = pick({1, 3, 128}),
               .in = groups * pick({1, 3, 16, 40, 64, 320}),
               .out = groups * pick({1, 3, 16, 96, 512}),
               .kernel = pick({1, 2, 3, 7, 16}),
               .layout = static_cast<Channels>(pick({0, 1, 3})),
               .dtype = static_cast<DType>(pick({0, 2}))};
    for (i64 d = pick({0, 1, 2, 2, 3}); d > 0; --d)
      c.size.push_back(c.size.empty() ? pick({1, 7, 56, 300, 5000}) : pick({1, 7, 28}));
    const i64 dilation = pick({1, 1, 1, 3});
    if (!c.size.empty())
      c.options = {
          .stride = pick({1, 1, 2, 8}), .padding = c.kernel[0] / 2 * dilation, .dilation = dilation, .groups = groups};
    const ConvProblem p = problem_of(c);
    for (const auto& [engine, gpu] :
         {std::pair(&cuda::sm90_engine(), cuda::kH100), {&cuda::sm80_engine(), cuda::kA10}}) {
      if (engine->check(p, gpu)) continue;
      const cuda::Program program = engine->plan(p, gpu);
      for (const cuda::Launch& launch : program.launches) {
        ASSERT_TRUE(launch.grid.blocks > 0 && launch.grid.shared_bytes <= gpu.shared_bytes &&
                    launch.grid.threads >= (launch.kernel.name == "conv_sm90" ? 256 : 32))
            << i << ": " << launch.kernel.type;
      }
      if (c.in >= 16 * groups) {
        ASSERT_LE(program.workspace_size, 2 * (p.x.bytes() + 2 * p.weight.bytes()) + (40U << 20)) << i;
      }
    }
  }
}

TEST(ConvPlanning, KernelsCompileForOlderDevices) {
  for (const DType dtype : {DType::bf16, DType::f32, DType::f64}) {
    const ConvCase c{.name = "", .size = {9, 9}, .layout = Channels::first, .post = {{Op::gelu}}, .dtype = dtype};
    expect_clean_kernels(cuda::sm80_engine(), problem_of(c), cuda::kA100);
  }
}

}  // namespace
}  // namespace fusium::test
