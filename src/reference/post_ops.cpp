#include <cmath>
#include <limits>
#include <numbers>

#include "core/element.hpp"
#include "core/parallel.hpp"
#include "reference/operations.hpp"

namespace fusium::reference {
namespace {

double smaller(double x, double y) { return std::isnan(x) || x < y ? x : y; }
double larger(double x, double y) { return std::isnan(x) || x > y ? x : y; }
double softplus(double x) { return x > 40 ? x : std::log1p(std::exp(x)); }

/// For a binary operation, `a` is the right operand.
double evaluate(PostKind kind, double x, double a, double b) {
  switch (kind) {
    case PostKind::relu: return larger(x, 0);
    case PostKind::leaky_relu: return x < 0 ? a * x : x;
    case PostKind::gelu: return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case PostKind::gelu_tanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    case PostKind::silu: return x / (1 + std::exp(-x));
    case PostKind::sigmoid: return 1 / (1 + std::exp(-x));
    case PostKind::tanh: return std::tanh(x);
    case PostKind::hardswish: return x * smaller(larger(x + 3, 0), 6) / 6;
    case PostKind::hardsigmoid: return smaller(larger(x + 3, 0), 6) / 6;
    case PostKind::hardtanh: return smaller(larger(x, a), b);
    case PostKind::elu: return x < 0 ? a * std::expm1(x) : x;
    case PostKind::mish: return x * std::tanh(softplus(x));
    case PostKind::softplus: return softplus(a * x) / a;
    case PostKind::exp: return std::exp(x);
    case PostKind::log: return std::log(x);
    case PostKind::abs: return std::abs(x);
    case PostKind::sqrt: return std::sqrt(x);
    case PostKind::square: return x * x;
    case PostKind::linear: return a * x + b;
    case PostKind::add: return x + a;
    case PostKind::sub: return x - a;
    case PostKind::mul: return x * a;
    case PostKind::div: return x / a;
    case PostKind::min: return smaller(x, a);
    case PostKind::max: return larger(x, a);
  }
  return std::numeric_limits<double>::quiet_NaN();
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

/// The derivative of `evaluate` with respect to x.
double slope(PostKind kind, double x, double a, double b) {
  switch (kind) {
    case PostKind::relu: return x > 0 ? 1 : larger(x, 0);
    case PostKind::leaky_relu: return x > 0 ? 1 : a;
    case PostKind::gelu:
      return std::erfc(-x / std::numbers::sqrt2) / 2 + x * std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
    case PostKind::gelu_tanh: {
      const double scale = std::sqrt(2 / std::numbers::pi);
      const double t = std::tanh(scale * (x + 0.044715 * x * x * x));
      return (1 + t + x * (1 - t * t) * scale * (1 + 3 * 0.044715 * x * x)) / 2;
    }
    case PostKind::silu: return sigmoid(x) * (1 + x * sigmoid(-x));
    case PostKind::sigmoid: return sigmoid(x) * sigmoid(-x);
    case PostKind::tanh: return std::pow(std::cosh(x), -2);
    case PostKind::hardswish: return x <= -3 ? 0 : x >= 3 ? 1 : x / 3 + 0.5;
    case PostKind::hardsigmoid: return std::abs(x) < 3 ? 1.0 / 6 : 0;
    case PostKind::hardtanh: return x > a && x < b ? 1 : 0;
    case PostKind::elu: return x > 0 ? 1 : a * std::exp(x);
    case PostKind::mish: return std::tanh(softplus(x)) + x * sigmoid(x) * std::pow(std::cosh(softplus(x)), -2);
    case PostKind::softplus: return sigmoid(a * x);
    case PostKind::exp: return std::exp(x);
    case PostKind::log: return 1 / x;
    case PostKind::abs: return x > 0 ? 1 : x < 0 ? -1 : x;
    case PostKind::sqrt: return 0.5 / std::sqrt(x);
    case PostKind::square: return 2 * x;
    case PostKind::linear:
    case PostKind::mul: return a;
    case PostKind::add:
    case PostKind::sub: return 1;
    case PostKind::div: return 1 / a;
    case PostKind::min: return x < a ? 1 : x > a ? 0 : 0.5;
    case PostKind::max: return x > a ? 1 : x < a ? 0 : 0.5;
  }
  return std::numeric_limits<double>::quiet_NaN();
}

double evaluate(const PostStep& step, double x, double a, double b) {
  if (step.form == PostForm::value) return evaluate(step.kind, x, a, b);
  if (step.form == PostForm::slope) return slope(step.kind, x, a, b);
  if (step.form == PostForm::chain_rule) return x == 0 ? 0 : x * a;
  return step.kind == PostKind::sub ? -1 : step.kind == PostKind::div ? -x / a / a : slope(step.kind, a, x, 0);
}

}  // namespace

i64 offset_of(const TensorDesc& desc, const Index& index) {
  i64 offset = 0;
  for (int d = 0; d < desc.rank(); ++d) offset += index[d] * desc.strides[d];
  return offset;
}

void for_each_output(const TensorDesc& y, std::byte* data, const PostChain& post, std::span<std::byte* const> others,
                     int threads, const std::function<double(const Index&)>& value_at) {
  parallel_for(y.elements() / y.shape[4], threads, [&](i64 row, int) {
    Index index{};
    for (int d = 3; d >= 0; row /= y.shape[d--]) index[d] = row % y.shape[d];
    for (; index[4] < y.shape[4]; ++index[4]) {
      double x = value_at(index);
      for (std::size_t i = 0; i < post.size(); ++i) {
        const PostStep& step = post[i];
        if (step.keeps()) {
          store_element(others[i], step.other.dtype, offset_of(step.other, index), x);
          continue;
        }
        if (!is_binary(step.kind)) {
          x = evaluate(step, x, step.a, step.b);
          continue;
        }
        const double other = step.a * load_element(others[i], step.other.dtype, offset_of(step.other, index));
        x = step.reversed ? evaluate(step, other, x, 0) : evaluate(step, x, other, 0);
      }
      store_element(data, y.dtype, offset_of(y, index), x);
    }
  });
}

void run(const ElementwiseProblem& p, const Arguments& arguments, int threads) {
  using enum ElementwiseProblem::Operand;
  for_each_output(
      p.y, arguments.operands[kY], p.post, arguments.operands.subspan(kFirstOther), threads,
      [&](const Index& index) { return load_element(arguments.operands[kX], p.x.dtype, offset_of(p.x, index)); });
}

}  // namespace fusium::reference
