// Where the pixels are one axis and there is one tap, a weight's gradient is a linear layer too: of dy transposed, with
// x transposed as its weight. That needs no transposition of the result, but cannot split the sum among threads.
#include <optional>
#include <utility>

#include "cpu/gradient_method.hpp"
#include "cpu/planners.hpp"

namespace fusium::cpu {
namespace {

using enum ConvProblem::Dimension;
using enum ConvProblem::Operand;

std::optional<ConvProblem> as_linear(const WeightGradientProblem& problem) {
  constexpr i64 kMostPixels = 1 << 16;
  const ConvProblem& p = problem.conv;
  const i64 pixels = p.y.shape[kWidth];
  if (problem.bias || !p.pointwise() || p.groups() > 1 || pixels > kMostPixels ||
      p.y.elements() != pixels * p.out_channels())
    return std::nullopt;
  const i64 rows = p.out_channels();
  const i64 columns = p.in_channels();
  const Dims& dw = p.weight.strides;
  ConvProblem linear{.x = p.y, .y = p.weight, .weight = p.x};
  linear.x.shape = {1, 1, 1, rows, pixels};
  linear.x.strides = {0, 0, 0, p.y.strides[kChannel], p.y.strides[kWidth]};
  linear.y.shape = {1, 1, 1, rows, columns};
  linear.y.strides = {0, 0, 0, dw[ConvProblem::kOut], dw[ConvProblem::kIn]};
  linear.weight.shape = {1, columns, 1, 1, 1, pixels};
  linear.weight.strides = {0, p.x.strides[kChannel], 0, 0, 0, p.x.strides[kWidth]};
  linear.axes[2].in = linear.axes[2].out = p.out_channels();
  return linear;
}

class LinearGradientStep final : public Step {
 public:
  explicit LinearGradientStep(std::unique_ptr<Step> linear) : linear_(std::move(linear)) {}

  [[nodiscard]] std::size_t workspace_size() const override { return linear_->workspace_size(); }

  void run(const Arguments& arguments) const override {
    const std::array operands{arguments.operands[kY], arguments.operands[kWeight], arguments.operands[kX]};
    linear_->run({.operands = operands, .workspace = arguments.workspace});
  }

 private:
  std::unique_ptr<Step> linear_;
};

}  // namespace

std::unique_ptr<Step> prepare_as_linear(const WeightGradientProblem& problem, int threads, double cycles) {
  const std::optional<ConvProblem> linear = as_linear(problem);
  if (!linear || choose_method(*linear, threads).blocking.cycles >= cycles) return nullptr;
  return std::make_unique<LinearGradientStep>(prepare(*linear, threads));
}

}  // namespace fusium::cpu
