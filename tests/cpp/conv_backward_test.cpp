// The gradients of linear layers and convolutions on every engine against the reference.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "graph/lower.hpp"
#include "support/conv_cases.hpp"
#include "support/kernels.hpp"
#include "support/run.hpp"

namespace fusium::test {
namespace {

constexpr std::array kGradients{&WeightedGradients::x, &WeightedGradients::weight, &WeightedGradients::bias};

/// The forward cases without their post-ops, and some whose sums over the pixels are long.
std::vector<ConvCase> backward_cases() {
  std::vector<ConvCase> cases = conv_cases();
  std::erase_if(cases, [](const ConvCase& c) {
    const bool large = c.name.find("_tiles") != std::string::npos || c.name.starts_with("linear_many_rows");
    return large || c.name.starts_with("keeps_") || (c.values != Values::normal && c.values != Values::positive);
  });
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    const auto add = [&](ConvCase c) {
      c.name = fmt::format("{}_{}", c.name, to_string(dtype));
      c.dtype = dtype;
      cases.push_back(c);
    };
    add({.name = "many_rows", .batch = 300000, .in = 8, .out = 8, .values = Values::positive});
    add({.name = "untouched_inputs",
         .in = 4,
         .out = 8,
         .size = {32, 32},
         .kernel = 5,
         .options = {.stride = 3, .padding = 1}});
  }
  cases.push_back({.name = "wide_bf16", .batch = 70, .in = 520, .out = 1100, .dtype = DType::bf16});
  cases.push_back({.name = "wide_aligned_bf16", .batch = 100, .in = 264, .out = 392, .dtype = DType::bf16});
  // With channels first, in lines that TMA can load.
  for (const bool tf32 : {true, false}) {
    const auto add = [&](ConvCase c) {
      c.name += tf32 ? "_tf32" : "_bf16";
      c.dtype = tf32 ? DType::f32 : DType::bf16;
      c.options.tf32 = tf32;
      c.layout = c.weight_layout = c.out_layout = Channels::first;
      cases.push_back(c);
    };
    add({.name = "lines_strided", .in = 72, .out = 136, .size = {5, 48}, .options = {.stride = 2, .padding = 1}});
    add({.name = "lines_dilated", .in = 24, .size = {200}, .kernel = 7, .options = {.padding = 9, .dilation = 3}});
    add({.name = "lines_volume", .in = 32, .out = 32, .size = {3, 5, 8}, .options = {.padding = 1, .groups = 2}});
  }
  for (ConvCase& c : cases) c.post.clear();
  return cases;
}

/// A case's backward pass. Its inputs are dy, x and the weight.
struct BackwardGraph {
  BackwardGraph(ConvCase c, Tensor WeightedGradients::* which) {
    const bool f32_output = std::exchange(c.f32_output, false);
    inputs = {graph.input("dy", ConvGraph(c).outputs.back().desc()), graph.input("x", c.x()),
              graph.input("weight", c.weight())};
    output = (c.size.empty() ? graph.linear_backward(inputs[0], inputs[1], inputs[2], {.tf32 = c.options.tf32})
                             : graph.conv_backward(inputs[0], inputs[1], inputs[2], c.options)).*
             which;
    TensorDesc desc =
        which == &WeightedGradients::weight && c.weight_layout != Channels::repeated ? c.weight() : output.desc();
    if (f32_output) desc.dtype = DType::f32;
    graph.output(output, desc);
  }

  std::optional<std::vector<double>> evaluate(std::vector<HostTensor>& tensors, const Target& target) const {
    HostBindings bindings;
    for (const Tensor& input : inputs) bindings.emplace_back(input, &tensors[bindings.size()]);
    HostTensor result(output.desc());
    return run(graph, target, bindings, {{output, &result}}) ? std::optional(result.values()) : std::nullopt;
  }

  Graph graph;
  std::vector<Tensor> inputs;
  Tensor output;
};

class ConvBackward : public testing::TestWithParam<ConvCase> {
 protected:
  /// Holds each gradient, on each target that `for_each_target` names, to the accuracy rule.
  static void check(void (*for_each_target)(const std::function<void(const Target&)>&)) {
    const ConvCase& c = GetParam();
    ConvCase wide = c;
    wide.dtype = DType::f64;
    wide.f32_output = false;
    std::vector<HostTensor> inputs;
    std::vector<HostTensor> wide_inputs;
    for (const Tensor& input : BackwardGraph(c, kGradients[0]).inputs) {
      HostTensor& tensor = inputs.emplace_back(input.desc());
      tensor.fill_normal(static_cast<unsigned>(inputs.size()), 0.25);
      if (c.values == Values::positive) tensor.transform([](const Dims&, double value) { return std::abs(value); });
    }
    for (const Tensor& input : BackwardGraph(wide, kGradients[0]).inputs) {
      const HostTensor& source = inputs[wide_inputs.size()];
      wide_inputs.emplace_back(input.desc()).fill([&](const Dims& index) { return source.at(index); });
    }

    for (const auto which : kGradients) {
      const BackwardGraph backward(c, which);
      SCOPED_TRACE(backward.output.name());
      const BackwardGraph exact(wide, which);
      const auto expected = exact.evaluate(wide_inputs, reference()).value_or(std::vector<double>());
      std::vector<double> plain = expected;
      if (c.options.tf32) {
        std::vector<HostTensor> coarse = wide_inputs;
        for (HostTensor& tensor : coarse) tensor.transform(to_tf32);
        plain = exact.evaluate(coarse, reference()).value_or(std::vector<double>());
      }
      for (double& value : plain) value = rounded(value, backward.output.desc().dtype);
      const double allowed = allowed_error(relative_error(plain, expected), c.f32_output ? DType::f32 : c.dtype);
      for_each_target([&](const Target& target) {
        const auto values = backward.evaluate(inputs, target);
        EXPECT_TRUE(values || target.engine == "sm90");
        if (values) {
          EXPECT_LE(relative_error(*values, expected), allowed);
        }
      });
    }
  }
};

TEST_P(ConvBackward, OnCpu) { check(for_each_cpu_target); }

TEST_P(ConvBackward, OnGpu) {
  REQUIRE_GPU();
  check(for_each_gpu_target);
}

INSTANTIATE_TEST_SUITE_P(Cases, ConvBackward, testing::ValuesIn(backward_cases()), testing::PrintToStringParamName());

/// Each length of a run of taps, on lines shorter and longer than it. The channels end within a vector, fill several
/// tiles, or lie a multiple of 1 KB apart.
std::vector<ConvCase> depthwise_cases() {
  std::vector<ConvCase> cases;
  for (const i64 kernel : {2, 3, 5, 7}) {
    for (const auto& [channels, height, width, stride] :
         {std::array<i64, 4>{53, 9, 70, 1}, {300, 4, 2, 1}, {256, 3, 5, 1}, {35, 11, 14, 2}, {35, 7, 8, 3}}) {
      cases.push_back({.name = fmt::format("{}_taps_{}_channels_{}_wide", kernel, channels, width),
                       .in = channels,
                       .out = channels,
                       .size = {height, width},
                       .kernel = kernel,
                       .options = {.stride = stride, .padding = kernel / 2, .groups = channels},
                       .layout = kernel == 5 ? Channels::misaligned : Channels::last});
    }
  }
  return cases;
}

class DepthwiseGradient : public ConvBackward {};

TEST_P(DepthwiseGradient, OnCpu) { check(for_each_cpu_target); }

INSTANTIATE_TEST_SUITE_P(Cases, DepthwiseGradient, testing::ValuesIn(depthwise_cases()),
                         testing::PrintToStringParamName());

/// Taps along the height shift dy only where there are pixels enough for the multiprocessors.
class ShiftedGradient : public ConvBackward {};

TEST_P(ShiftedGradient, OnGpu) {
  REQUIRE_GPU();
  check(for_each_gpu_target);
}

TEST_P(ShiftedGradient, ReachesItsKernel) {
  const BackwardGraph backward(GetParam(), &WeightedGradients::weight);
  const Problem problem = detail::lower(detail::state_of(backward.graph)).at(0).problem;
  const std::string type = cuda::sm90_engine().plan(problem, cuda::kH100).launches.front().kernel.type;
  EXPECT_NE(type.find(GetParam().name == "narrow" ? ".columns = 16, .shifts = 10," : ".shifts = 3,"), std::string::npos)
      << type;
  expect_clean_kernels(cuda::sm90_engine(), problem, cuda::kH100);
}

INSTANTIATE_TEST_SUITE_P(Cases, ShiftedGradient,
                         testing::Values(ConvCase{.name = "dilated",
                                                  .batch = 150,
                                                  .in = 96,
                                                  .out = 96,
                                                  .size = {29, 20},
                                                  .options = {.padding = {1, 2}, .dilation = 2, .groups = 24},
                                                  .dtype = DType::f16},
                                         ConvCase{.name = "narrow",
                                                  .batch = 60,
                                                  .in = 40,
                                                  .out = 40,
                                                  .size = {30, 21},
                                                  .kernel = {19, 6},
                                                  .options = {.padding = {9, 2}, .groups = 40},
                                                  .dtype = DType::bf16}),
                         testing::PrintToStringParamName());

TEST(ConvBackwardTf32, AddsNoErrorToInputsThatAreTf32OnGpu) {
  REQUIRE_GPU();
  constexpr double kValue = 1 + 0x1p-7 - 0x1p-10;  // Truncating it to bf16 leaves the most.
  const BackwardGraph backward({.name = "", .batch = 16, .options = {.tf32 = true}, .dtype = DType::f32},
                               &WeightedGradients::weight);
  std::vector<HostTensor> inputs;
  for (const Tensor& input : backward.inputs)
    inputs.emplace_back(input.desc()).fill([](const Dims&) { return kValue; });
  for_each_gpu_target([&](const Target& target) {
    const auto values = backward.evaluate(inputs, target).value_or(std::vector{0.0});
    EXPECT_LE(relative_error(values, std::vector(values.size(), 16 * kValue * kValue)), 3e-6);
  });
}

/// A NaN in dy reaches what depends on it, and no other output channel's weights.
void check_nan_in_dy(const Target& target) {
  for (const i64 groups : {1, 16, 64}) {
    const ConvCase c{.name = "", .size = {12, 13}, .options = {.padding = 1, .groups = groups}, .dtype = DType::bf16};
    for (const auto which : kGradients) {
      const BackwardGraph backward(c, which);
      std::vector<HostTensor> inputs;
      for (const Tensor& input : backward.inputs)
        inputs.emplace_back(input.desc()).fill([](const Dims&) { return 0.5; });
      inputs[0].transform([](const Dims& at, double x) { return at == Dims{1, 9, 5, 5} ? std::nan("") : x; });
      const auto expected = backward.evaluate(inputs, reference()).value_or(std::vector<double>());
      ASSERT_TRUE(std::ranges::any_of(expected, [](double x) { return std::isnan(x); }));
      if (const auto values = backward.evaluate(inputs, target)) {
        EXPECT_LE(relative_error(*values, expected), 0x1p-8) << backward.output.name() << ", " << groups << " groups";
      }
    }
  }
}

TEST(ConvBackwardNan, OnCpu) { for_each_cpu_target(check_nan_in_dy); }

TEST(ConvBackwardNan, OnGpu) {
  REQUIRE_GPU();
  for_each_gpu_target(check_nan_in_dy);
}

// The input's gradient runs on the forward pass's kernels.
TEST(ConvBackwardKernels, CompileCleanly) {
  for (const ConvCase& c : backward_cases()) {
    const auto is_one_of = [&](auto... names) { return (c.name.starts_with(names) || ...); };
    if (!is_one_of("dense_first_f", "lines_strided", "depthwise_7", "wide_bf16")) continue;
    SCOPED_TRACE(c.name);
    for (const auto which : std::span(kGradients).last(2)) expect_clean_kernels(BackwardGraph(c, which).graph);
  }
}

TEST(ConvBackwardKernels, EveryDerivativeCompilesCleanly) {
  for (const DType dtype : {DType::bf16, DType::f32}) {
    Graph graph;
    const Tensor dy = graph.input("dy", {dtype, {64}});
    Tensor x = graph.input("x", {dtype, {64}});
    for (int index = 0; index < static_cast<int>(Op::accumulate); ++index) {
      const auto op = static_cast<Op>(index);
      x = op < Op::add ? graph.unary_backward(op, dy, x)
                       : graph.binary_backward(op, dy, graph.binary_backward(op, dy, x, dy).x, dy).other;
    }
    graph.output(x);
    expect_clean_kernels(graph);
  }
}

TEST(ConvBackwardNode, ComputesOnlyWhatIsAskedFor) {
  for (const auto which : kGradients) {
    const BackwardGraph backward({.name = "", .size = {8, 8}}, which);
    const std::vector<StepInfo> steps = backward.graph.build(Device::cpu()).steps();
    ASSERT_EQ(steps.size(), 1);
    EXPECT_EQ(steps[0].node, backward.output.name());
  }
}

TEST(ConvBackwardNode, RefusesWhatDoesNotFit) {
  Graph graph;
  const Tensor x = graph.input("x", {DType::f32, {2, 4, 9}});
  const Tensor w = graph.input("w", {DType::f32, {6, 4, 3}});
  const Tensor dy = graph.input("dy", {DType::f32, {2, 6, 7}});
  const Tensor narrow = graph.input("narrow", {DType::f16, {2, 6, 7}});
  const auto invalid = ErrorCode::invalid_argument;
  EXPECT_TRUE(throws([&] { graph.conv_backward(dy, x, w, {.padding = 1}); }, invalid, {"'dy'", "(2, 6, 9)"}));
  EXPECT_TRUE(throws([&] { graph.conv_backward(narrow, x, w); }, invalid, {"'narrow' is f16", "f32"}));
  EXPECT_TRUE(throws([&] { graph.conv_backward(dy, x, w, {.post = {Op::relu}}); }, invalid, {"post-ops"}));
  EXPECT_TRUE(throws([&] { graph.conv_backward(dy, x, w, {.groups = 0}); }, invalid, {"groups is 0"}));
  EXPECT_TRUE(throws([&] { graph.linear_backward(dy, x, w); }, invalid, {"linear_backward", "expected 2"}));
}

}  // namespace
}  // namespace fusium::test
