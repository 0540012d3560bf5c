// The simd engine's cost model gives small problems to few of its methods. Here every method gets all the random
// problems that it can run. The values are small integers, but for one Inf or NaN in some, so that every type holds
// them and the sums are exact.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "core/tensor.hpp"
#include "cpu/conv_method.hpp"
#include "reference/operations.hpp"
#include "support/run.hpp"

namespace fusium::test {
namespace {

class RandomProblem {
 public:
  explicit RandomProblem(unsigned seed) : random_(seed) {
    const DType dtype = pick({DType::f32, DType::f32, DType::bf16, DType::f16, DType::f64});
    const int kind = pick({0, 0, 1, 2});  // Anything, 3x3, or pointwise.
    problem.transposed = kind == 0 && pick({false, true});
    const int spatial = pick({1, 2, 2, 3});
    Dims x{pick({1, 2, 3})};
    Dims y = x;
    const int groups = pick({1, 1, 1, 1, 2, 5, 32, 35});
    const bool depthwise = groups > 1 && pick({false, true});
    const int in = depthwise ? 1 : groups == 1 ? pick({1, 3, 8, 34, 70}) : pick({1, 2, 4, 5, 6});
    const int out = depthwise ? 1 : groups == 1 ? pick({1, 3, 16, 24, 40, 41, 48, 70}) : pick({1, 2, 4, 7});
    Dims weight{groups, out};
    for (int i = 0; i < 3; ++i) {
      ConvAxis& axis = problem.axes[i];
      if (i >= 3 - spatial || (kind == 1 && i > 0)) axis = random_axis(kind == 1 && i == 0 ? 0 : kind, spatial);
      x.push_back(axis.in);
      y.push_back(axis.out);
      weight.push_back(axis.taps);
    }
    x.push_back(groups * in);
    y.push_back(groups * out);
    weight.push_back(in);
    problem.x = laid_out(dtype, x, 4);
    problem.y = laid_out(cpu::sum_type(dtype), y, 4);
    problem.weight = laid_out(dtype, weight, 5);
    Dims operand = y;
    const bool like_bias = pick({false, true});  // Only then may sums be kept in y.
    const bool bias = like_bias && pick({false, true});
    for (int d = 0; d < 5; ++d) operand[d] = like_bias && d < 4 ? 1 : bias ? y[d] : pick({i64{1}, y[d]});
    problem.post = {{.kind = bias ? PostKind::add : PostKind::sub,
                     .a = bias ? 1.0 : 2.0,
                     .reversed = pick({false, true}),
                     .other = broadcast_to(laid_out(dtype, operand, 4), y)}};
    for (const TensorDesc& desc : {problem.x, problem.weight, problem.post[0].other}) {
      inputs.emplace_back(desc).fill([&](const Dims&) { return pick({-2, -1, 1, 2, 3}); });
    }
    using Limits = std::numeric_limits<double>;
    if (const double special = pick({0.0, 0.0, Limits::infinity(), Limits::quiet_NaN()}); special != 0) {
      Dims place = x;
      for (int d = 0; d < 5; ++d) place[d] = static_cast<i64>(random_() % x[d]);
      inputs[0].transform([&](const Dims& index, double value) { return index == place ? special : value; });
    }
    if (pick({false, true})) problem.constant = std::make_shared<ConstantStore>(Device::cpu(), data(inputs[1]));
  }

  [[nodiscard]] double multiply_adds() const {
    return static_cast<double>(problem.y.elements()) * problem.taps() * problem.in_channels();
  }

  template <class Run>
  std::vector<double> result_of(const Run& run, std::size_t workspace_size) {
    HostTensor y(problem.y);
    Buffer workspace(Device::cpu(), workspace_size);
    std::fill_n(static_cast<u8*>(workspace.data()), workspace_size, 0xff);
    const std::array operands{data(inputs[0]), data(y), data(inputs[1]), data(inputs[2])};
    run(Arguments{.operands = operands, .workspace = static_cast<std::byte*>(workspace.data())});
    EXPECT_TRUE(y.surroundings_intact());
    return y.values();
  }

  ConvProblem problem;
  std::vector<HostTensor> inputs;

 private:
  static std::byte* data(HostTensor& tensor) { return tensor.storage().data() + tensor.start(); }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  ConvAxis random_axis(int kind, int spatial) {
    ConvAxis axis{.in = 1 + static_cast<int>(random_() % (spatial == 1 ? 400 : spatial == 2 ? 36 : 9))};
    if (kind == 0) {
      axis.taps = pick({1, 2, 3, 3, 5, 7});
      axis.stride = pick({1, 1, 1, 2, 3, 4});
      axis.dilation = axis.taps == 1 ? 1 : pick({1, 1, 1, 2, 3, 20});
    } else if (kind == 1) {
      axis.taps = 3;
    }
    const int after = kind == 2 ? 0 : pick({0, 1, 4});
    axis.before = kind == 2 ? 0 : pick({0, 1, axis.span(1) / 2});
    const int room = axis.in + axis.before + after - axis.span(1);
    axis.out = greater(problem.transposed ? axis.span(axis.in) - axis.before + after - 1 : room / axis.stride + 1, 1);
    return axis;
  }

  /// Channels last, channels first or any order, and sometimes with gaps.
  TensorDesc laid_out(DType dtype, const Dims& shape, int channel) {
    std::vector<int> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    const int layout = pick({0, 0, 1, 1, 2});
    if (layout == 1) std::rotate(order.begin() + channel - 3, order.end() - 1, order.end());
    if (layout == 2) std::ranges::shuffle(order, random_);
    Dims strides = shape;
    i64 stride = layout == 2 ? pick({1, 2}) : 1;
    for (auto d = order.rbegin(); d != order.rend(); ++d) {
      strides[*d] = shape[*d] == 1 ? 0 : stride;
      stride = stride * shape[*d] + (layout == 2 ? pick({0, 1}) : 0);
    }
    return {dtype, shape, strides, size_of(dtype)};
  }

  std::mt19937 random_;
};

TEST(ConvMethods, AgreeWithTheReferenceOnCpu) {
  const auto& algorithms = cpu::kConvAlgorithms;
  std::array<int, cpu::kConvAlgorithms.size()> runs{};
  for (unsigned seed = 0; seed < 600; ++seed) {
    RandomProblem c(seed);
    if (c.multiply_adds() > 1e7) continue;
    const auto expected = c.result_of([&](const Arguments& arguments) { reference::run(c.problem, arguments, 1); }, 0);
    for_each_cpu_target([&](const Target& target) {
      for (std::size_t i = 0; i < algorithms.size(); ++i) {
        const int threads = target.device.threads();
        const cpu::Blocking blocking = algorithms[i]->plan(c.problem, threads);
        if (std::isinf(blocking.cycles)) continue;
        ++runs[i];
        const auto step = cpu::make_step(c.problem, *algorithms[i], blocking, threads);
        const auto values =
            c.result_of([&](const Arguments& arguments) { step->run(arguments); }, step->workspace_size());
        const bool rounds = algorithms[i] == &cpu::kWinogradSquares || algorithms[i] == &cpu::kWinogradLines;
        EXPECT_LE(relative_error(values, expected), rounds ? 3e-6 : 0) << "method " << i << ", seed " << seed;
      }
    });
  }
  EXPECT_GT(std::ranges::min(runs), 20);
}

}  // namespace
}  // namespace fusium::test
