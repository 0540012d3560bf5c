// Graphs of many nodes: fusion, views and constants, and the errors of linear and conv.
#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "support/draw.hpp"

namespace fusium::test {
namespace {

constexpr auto kInvalid = ErrorCode::invalid_argument;
using Names = std::vector<std::string>;

TensorDesc f32(const Dims& shape, Layout layout = Layout::contiguous) { return {DType::f32, shape, layout}; }

Names steps_of(const Graph& graph) {
  Names names;
  for (const StepInfo& step : graph.build(Device::cpu()).steps()) names.push_back(step.node);
  return names;
}

/// A graph over x (6, 8) and a weight (8, 8), whose values are known.
class Fusion : public testing::Test {
 protected:
  Fusion() {
    x_data.fill_normal(1);
    w_data.fill_normal(2);
  }

  [[nodiscard]] double product(i64 row, i64 column) const {
    double sum = 0;
    for (i64 k = 0; k < 8; ++k) sum += x_data.at({row, k}) * w_data.at({column, k});
    return sum;
  }

  /// Makes `y` the only output, and checks it on the CPU.
  void expect_values(const Tensor& y, const std::function<double(const Dims&)>& value) {
    graph.output(y);
    HostTensor result(y.desc());
    HostTensor expected({DType::f64, y.desc().shape});
    expected.fill(value);
    ASSERT_TRUE(run(graph, {.device = Device::cpu(), .engine = "simd"}, {{x, &x_data}, {w, &w_data}}, {{y, &result}}));
    EXPECT_LT(relative_error(result.values(), expected.values()), 3e-6);
  }

  HostTensor x_data{f32({6, 8})};
  HostTensor w_data{f32({8, 8})};
  Graph graph;
  Tensor x = graph.input("x", x_data.desc());
  Tensor w = graph.input("w", w_data.desc());
};

TEST_F(Fusion, TakesElementwiseNodesIntoTheirProducerFromEitherSide) {
  const Tensor y = graph.unary(Op::abs, graph.binary(Op::sub, x, graph.unary(Op::square, graph.linear(x, w)), 3));
  expect_values(y, [&](const Dims& i) { return std::abs(x_data.at(i) - 3 * std::pow(product(i[0], i[1]), 2)); });
  EXPECT_EQ(steps_of(graph), Names{"linear + square_1 + sub_2 + abs_3"});
}

TEST_F(Fusion, WaitsForAnOperandThatIsMadeLater) {
  const Tensor first = graph.linear(x, w, {.name = "first"});
  const Tensor second = graph.unary(Op::tanh, graph.linear(x, w, {.name = "second"}));
  expect_values(graph.binary(Op::mul, first, second),
                [&](const Dims& i) { return product(i[0], i[1]) * std::tanh(product(i[0], i[1])); });
  EXPECT_EQ(steps_of(graph), (Names{"second + tanh_2", "first + mul_3"}));
}

TEST_F(Fusion, LeavesAValueThatIsReadTwice) {
  const Tensor h = graph.linear(x, w);
  expect_values(graph.binary(Op::add, graph.unary(Op::relu, h), h),
                [&](const Dims& i) { return std::max(product(i[0], i[1]), 0.0) + product(i[0], i[1]); });
  EXPECT_EQ(steps_of(graph), (Names{"linear", "relu_1 + add_2"}));
}

TEST_F(Fusion, LeavesAValueThatIsBroadcast) {
  const Tensor h = graph.linear(x, w);
  graph.output(graph.binary(Op::add, h, graph.reshape(x, {6, 1, 8})));
  EXPECT_EQ(steps_of(graph), (Names{"linear", "add_2"}));
}

TEST_F(Fusion, KeepsAValueThatALaterNodeReads) {
  const Tensor h = graph.linear(x, w);
  const Tensor gate = graph.slice(graph.unary(Op::abs, graph.unary(Op::tanh, h)), 0, 0, 1);
  expect_values(graph.binary(Op::mul, h, gate),
                [&](const Dims& i) { return product(i[0], i[1]) * std::abs(std::tanh(product(0, i[1]))); });
  EXPECT_EQ(steps_of(graph), (Names{"linear + tanh_1 + abs_2", "mul_4"}));
}

TEST_F(Fusion, EndsAChainBeforeAKeptValueIsRead) {
  const Tensor h = graph.linear(x, w);
  const Tensor square = graph.unary(Op::square, h);
  const Tensor sum = graph.binary(Op::add, square, h);
  expect_values(graph.binary(Op::sub, sum, square), [&](const Dims& i) { return product(i[0], i[1]); });
  EXPECT_EQ(steps_of(graph), (Names{"linear + square_1", "add_2 + sub_3"}));
}

TEST_F(Fusion, KeepsOutputsUnlessThatCostsABetterFusion) {
  const Tensor h = graph.linear(x, w);
  const Tensor y = graph.unary(Op::relu, h);
  for (const Tensor& output : {h, y, graph.binary(Op::add, y, graph.linear(x, w))}) graph.output(output);
  EXPECT_EQ(steps_of(graph), (Names{"linear + relu_1", "linear_2 + add_3"}));
}

TEST_F(Fusion, CutsAChainThatIsTooLong) {
  Tensor y = graph.linear(x, w);
  for (int i = 0; i < 40; ++i) y = graph.unary(Op::linear, y, 1, 1);
  expect_values(y, [&](const Dims& i) { return product(i[0], i[1]) + 40; });
  EXPECT_EQ(steps_of(graph).size(), 2U);
}

TEST_F(Fusion, ViewsCostNothing) {
  const Tensor view = graph.slice(graph.permute(graph.reshape(graph.linear(x, w), {3, -1, 4}), {2, 0, 1}), -1, 1, 4, 2);
  EXPECT_EQ(view.desc().shape, (Dims{4, 3, 2}));
  expect_values(graph.unary(Op::abs, view),
                [&](const Dims& i) { return std::abs(product(2 * i[1] + i[2], 4 + i[0])); });
  EXPECT_EQ(steps_of(graph), (Names{"linear", "abs_4"}));
}

TEST_F(Fusion, AReshapeCopiesWhereStridesCannotDoIt) {
  expect_values(graph.unary(Op::abs, graph.reshape(graph.permute(x, {1, 0}), {48})),
                [&](const Dims& i) { return std::abs(x_data.at({i[0] % 6, i[0] / 6})); });
  EXPECT_EQ(steps_of(graph), (Names{"copy_1", "abs_3"}));
}

TEST_F(Fusion, AViewThatIsAnOutputIsCopiedOut) {
  expect_values(graph.slice(graph.permute(x, {1, 0}), 0, 3, 8),
                [&](const Dims& i) { return x_data.at({i[1], i[0] + 3}); });
}

TEST_F(Fusion, LinearTakesAnyRankAndViewsOfItsWeight) {
  const Tensor rows = graph.permute(graph.reshape(x, {2, 3, 8}), {1, 0, 2});
  expect_values(graph.linear(rows, graph.slice(w, 0, 1, 8, 3)),
                [&](const Dims& i) { return product(3 * i[1] + i[0], 1 + 3 * i[2]); });
}

TEST_F(Fusion, RefusesBadViewsAndOperations) {
  EXPECT_TRUE(throws([&] { graph.reshape(x, {5, -1}); }, kInvalid, {"48 elements", "(5, -1)"}));
  EXPECT_TRUE(throws([&] { graph.permute(x, {0, 0}); }, kInvalid, {"(0, 0)", "each dimension"}));
  EXPECT_TRUE(throws([&] { graph.slice(x, 2, 0, 1); }, kInvalid, {"no dimension 2"}));
  EXPECT_TRUE(throws([&] { graph.slice(x, 0, 2, 7); }, kInvalid, {"[2, 7)", "[0, 6]"}));
  EXPECT_TRUE(throws([&] { graph.binary(Op::add, x, w); }, kInvalid, {"(6, 8)", "(8, 8)", "broadcast"}));
  EXPECT_TRUE(throws([&] { graph.unary(Op::add, x); }, kInvalid, {"add is given no tensor"}));
  EXPECT_TRUE(throws([&] { graph.unary(Op::relu, x, 1); }, kInvalid, {"relu", "at most 0"}));
  EXPECT_TRUE(throws([&] { graph.unary(Op::hardtanh, x, 2); }, kInvalid, {"lower bound is 2"}));
  EXPECT_TRUE(
      throws([&] { graph.binary(Op::add, x, graph.input("d", {DType::f64, {8}})); }, kInvalid, {"f64 throughout"}));
  EXPECT_TRUE(throws([] { op_named("selu"); }, kInvalid, {"'selu'", "relu, leaky_relu"}));
  EXPECT_TRUE(throws([&] { graph.linear(x, w, {.post = std::vector<PostOp>(33, Op::relu)}); }, ErrorCode::unsupported,
                     {"33", "32"}));

  const Tensor h = graph.linear(x, w, {.post = {Op::accumulate}});
  graph.output(graph.reshape(h, {48}));
  EXPECT_TRUE(throws([&] { graph.output(h, {DType::f32, {6, 8}, {1, 6}}); }, kInvalid, {"after a view"}));
  EXPECT_TRUE(throws([&] { (void)graph.build(Device::cpu()); }, kInvalid, {"accumulate", "not marked"}));
}

/// A random web of layers, elementwise nodes and views. With `apart`, a view after each node prevents all fusion.
Trial draw_web(u64 seed, bool apart) {
  Draw draw(seed, seed, Device::cpu());
  Dice& dice = draw.kind;
  Graph& graph = draw.trial.graph;
  const TensorDesc desc(DType::f64, {3, 3});
  std::vector<Tensor> values{draw.normal("a", desc), draw.normal("b", desc)};
  const auto recent = [&] {
    return values[values.size() - lesser<std::size_t>(dice.pick({1, 1, 1, 2, 3, 5}), values.size())];
  };
  for (i64 left = dice.between(2, 12); left > 0; --left) {
    const Tensor x = recent();
    const Tensor other = recent();
    const std::array choices{graph.linear(x, other),
                             graph.unary(Op::tanh, x),
                             graph.unary(Op::linear, x, 2, -1),
                             graph.binary(Op::sub, x, other, 2),
                             graph.unary_backward(Op::tanh, x, other),
                             graph.unary(Op::abs, graph.permute(x, {1, 0}))};
    const Tensor& value = choices[dice.between(0, std::ssize(choices) - 1)];
    if (left == 1 || dice.percent(30)) draw.trial.output(value);
    values.push_back(apart ? graph.reshape(value, desc.shape) : value);
  }
  return std::move(draw.trial);
}

TEST(RandomFusion, ChangesNoResult) {
  for (u64 seed = 0; seed < 2000; ++seed) {
    const Target target{.device = Device::cpu({.threads = 1}), .engine = "reference"};
    ASSERT_EQ(draw_web(seed, false).run_on(target), draw_web(seed, true).run_on(target)) << "seed " << seed;
  }
}

TEST(ConvNode, InfersShapesAndFollowsTheInputsLayout) {
  Graph graph;
  const Tensor x = graph.input("x", f32({2, 6, 9, 10}, Layout::channels_last));
  EXPECT_EQ(graph
                .conv(x, graph.input("w", f32({4, 3, 3, 3})),
                      {.stride = {2, 1}, .padding = 1, .padding_after = 0, .groups = 2})
                .desc(),
            f32({2, 4, 4, 9}, Layout::channels_last));
  const Tensor line = graph.input("line", f32({6, 5}));
  EXPECT_EQ(graph
                .conv(line, graph.input("t", f32({6, 2, 4})),
                      {.stride = 3, .padding = 1, .transposed = true, .output_padding = 2})
                .desc(),
            f32({2, 16}));
}

TEST(ConvNode, ErrorsNameTheArgumentAndBothSizes) {
  Graph graph;
  const Tensor x = graph.input("x", f32({1, 6, 8, 8}));
  const auto refuses = [&](const Dims& weight, const ConvOptions& options, const Names& parts) {
    return throws([&] { graph.conv(x, graph.input("w", f32(weight)), options); }, kInvalid, parts);
  };
  const Dims good{4, 6, 3, 3};
  EXPECT_TRUE(refuses({4, 6}, {}, {"'w'", "2 dimension", "3, 4 or 5"}));
  EXPECT_TRUE(refuses({4, 6, 3}, {}, {"'x'", "4 dimension", "expected 3"}));
  EXPECT_TRUE(refuses(good, {.groups = 2}, {"6 channels", "expected 12", "groups = 2"}));
  EXPECT_TRUE(refuses({4, 2, 3, 3}, {.groups = 3}, {"4 output channels", "multiple of groups, 3"}));
  EXPECT_TRUE(refuses(good, {.bias = graph.input("b", f32({5}))}, {"'b' (5)", "expected (4)"}));
  EXPECT_TRUE(refuses(good, {.padding = 1, .dilation = 5}, {"spans 11", "at most 10"}));
  EXPECT_TRUE(refuses(good, {.padding = -1}, {"padding is -1", "at least 0"}));
  EXPECT_TRUE(refuses(good, {.stride = {1, 0}}, {"stride is 0", "at least 1"}));
  EXPECT_TRUE(refuses(good, {.stride = {1, 1, 1}}, {"stride is (1, 1, 1)", "or 2"}));
  EXPECT_TRUE(refuses(good, {.dilation = 0}, {"dilation is 0"}));
  EXPECT_TRUE(refuses(good, {.groups = 0}, {"groups is 0"}));
  EXPECT_TRUE(refuses({6, 4, 3, 3}, {.stride = 2, .transposed = true, .output_padding = 2},
                      {"output_padding is 2", "less than 2"}));
  EXPECT_TRUE(refuses({6, 4, 3, 3}, {.padding = 5, .transposed = true}, {"removes 10", "less than 10"}));
  EXPECT_TRUE(refuses(good, {.post = {{Op::add, x}}}, {"'x' (1, 6, 8, 8)", "(1, 4, 6, 6)"}));
  EXPECT_TRUE(throws([&] { graph.linear(x, graph.input("w", f32({4, 7}))); }, kInvalid, {"K = 7", "expected 8"}));
  EXPECT_TRUE(throws([&] { graph.linear(x, graph.input("w", {DType::f16, {4, 8}})); }, kInvalid,
                     {"'w' is f16", "expected f32"}));
}

void check_packed_once(const Device& device) {
  const TensorDesc desc = f32({64, 32, 3, 3});
  const Constant weight(desc, Buffer(device, desc.bytes()));
  const auto build = [&](i64 batch) {
    Graph graph;
    graph.output(graph.conv(graph.input("x", f32({batch, 32, 40, 40})), graph.constant("w", weight)));
    return graph.build(device);
  };
  const Plan first = build(8);
  const std::size_t bytes = weight.packed_bytes();
  const Plan second = build(9);
  EXPECT_GE(bytes, desc.bytes());
  EXPECT_EQ(weight.packed_bytes(), bytes);
}

TEST(Constant, IsPackedOnceForAllPlans) { check_packed_once(Device::cpu()); }

TEST(GpuConstant, IsPackedOnceForAllPlans) {
  REQUIRE_GPU();
  check_packed_once(Device::cuda());
}

TEST(Constant, ChecksItsMemory) {
  EXPECT_TRUE(throws([] { Constant(f32({4}), Buffer(Device::cpu(), 8)); }, kInvalid, {"8 bytes", "16"}));
  EXPECT_TRUE(throws([] { Constant(f32({4}), Device::cpu(), nullptr); }, kInvalid, {"nonzero"}));
}

}  // namespace
}  // namespace fusium::test
