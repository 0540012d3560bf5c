// Each post-op's formula on every engine, and elementwise nodes that run alone.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "support/kernels.hpp"
#include "support/run.hpp"

namespace fusium::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct OpGraph {
  OpGraph(Op op, const TensorDesc& x_desc, const TensorDesc& other_desc)
      : x(graph.input("x", x_desc)), other(graph.input("other", other_desc)) {
    y = op >= Op::add      ? graph.binary(op, x, other, -1.5)
        : op == Op::linear ? graph.unary(op, x, 3, -2)
                           : graph.unary(op, x);
    graph.output(y);
  }

  Graph graph;
  Tensor x, other, y;
};

std::optional<std::vector<double>> apply(Op op, HostTensor& x, HostTensor& other, const Target& target) {
  const OpGraph g(op, x.desc(), other.desc());
  HostTensor y(g.y.desc());
  return run(g.graph, target, {{g.x, &x}, {g.other, &other}}, {{g.y, &y}}) ? std::optional(y.values()) : std::nullopt;
}

HostTensor widened(const HostTensor& tensor) {
  HostTensor wide({DType::f64, tensor.desc().shape});
  wide.fill([&](const Dims& index) { return tensor.at(index); });
  return wide;
}

/// Holds the result to twice the error of rounding the exact one. Returns whether the engine accepted.
bool check(Op op, HostTensor& x, HostTensor& other, const Target& target) {
  HostTensor wide_x = widened(x);
  HostTensor wide_other = widened(other);
  const std::vector<double> none;
  std::vector<double> expected = apply(op, wide_x, wide_other, reference()).value_or(none);
  const std::vector<double> rounded = apply(op, x, other, reference()).value_or(none);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (std::isinf(rounded[i]) || rounded[i] == 0) expected[i] = rounded[i];  // Out of the type's range.
  }
  const std::optional<std::vector<double>> values = apply(op, x, other, target);
  if (values) {
    EXPECT_LE(relative_error(*values, expected), allowed_error(relative_error(rounded, expected), x.desc().dtype));
  }
  return values.has_value();
}

void check_formula(Op op, const Target& target) {
  for (const DType dtype : {DType::f16, DType::f32, DType::f64}) {
    HostTensor x({dtype, {999}});
    HostTensor other({dtype, {999}});
    other.fill_normal(1);
    // Each range alone, so that small results count too.
    for (const auto& [centre, deviation] : {std::pair(0.0, 2.0), {0, 1e-2}, {-3, 0.2}, {30, 10}}) {
      SCOPED_TRACE(testing::Message() << to_string(dtype) << " around " << centre << " +- " << deviation);
      x.fill_normal(2, deviation);
      x.transform([&, mean = centre](const Dims&, double value) { return value + mean; });
      if (!check(op, x, other, target)) return;
    }
    for (const double special : {std::nan(""), kInfinity, 0.0, 6e4, -6e4}) {
      SCOPED_TRACE(testing::Message() << to_string(dtype) << " at " << special);
      x.fill([&](const Dims& i) { return i[0] % 2 == 0 ? special : 1 + static_cast<double>(i[0]) / 512; });
      check(op, x, other, target);
      if (op >= Op::add) check(op, other, x, target);
    }
  }
}

class Elementwise : public testing::TestWithParam<Op> {};

TEST_P(Elementwise, OnCpu) {
  for_each_cpu_target([&](const Target& target) { check_formula(GetParam(), target); });
}

TEST_P(Elementwise, OnGpu) {
  REQUIRE_GPU();
  for_each_gpu_target([&](const Target& target) { check_formula(GetParam(), target); });
}

TEST_P(Elementwise, KernelsCompileCleanly) {
  for (const DType dtype : {DType::f16, DType::f32})
    expect_clean_kernels(OpGraph(GetParam(), {dtype, {999}}, {dtype, {999}}).graph);
}

std::vector<Op> all_ops() {
  std::vector<Op> ops(static_cast<std::size_t>(Op::accumulate));
  for (std::size_t i = 0; i < ops.size(); ++i) ops[i] = static_cast<Op>(i);
  return ops;
}

INSTANTIATE_TEST_SUITE_P(Ops, Elementwise, testing::ValuesIn(all_ops()),
                         [](const auto& op) { return std::string(to_string(op.param)); });

void check_layouts(const Target& target) {
  const std::vector<std::pair<TensorDesc, TensorDesc>> pairs{
      {{DType::bf16, {3, 40, 5, 8}, Layout::channels_last}, {DType::f32, {3, 40, 5, 8}}},
      {{DType::bf16, {33, 1}}, {DType::bf16, {2, 1, 70}}},
      {{DType::f32, {9, 31}, {67, 2}, 4}, {DType::f32, {}}},
      {{DType::f32, {}}, {DType::f32, {}}},
      {{DType::f16, {2, 3, 2, 3, 2, 3, 4}}, {DType::f16, {2, 1, 2, 1, 2, 1, 4}}},
      {{DType::f16, {70000, 3}}, {DType::f16, {3}}},
      {{DType::f32, {0, 3}}, {DType::f32, {3}}},
  };
  for (const auto& [x_desc, other_desc] : pairs) {
    SCOPED_TRACE(to_string(x_desc.shape));
    HostTensor x(x_desc);
    HostTensor other(other_desc);
    x.fill_normal(1);
    other.fill_normal(2);
    EXPECT_TRUE(check(Op::sub, x, other, target) || target.engine == "sm90");
  }
}

TEST(ElementwiseLayouts, OnCpu) { for_each_cpu_target(check_layouts); }

TEST(ElementwiseLayouts, OnGpu) {
  REQUIRE_GPU();
  for_each_gpu_target(check_layouts);
}

}  // namespace
}  // namespace fusium::test
