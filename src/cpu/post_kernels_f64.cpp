// Post-ops in f64, one value at a time on the C library's functions.
#include <cmath>
#include <numbers>

#include "cpu/post_kernels.hpp"

namespace fusium::cpu {
namespace {

using std::abs, std::exp, std::expm1, std::log, std::log1p, std::sqrt, std::tanh;

double fma(double a, double b, double c) { return a * b + c; }
double divide(double a, double b) { return a / b; }
double minimum(double a, double b) { return std::isunordered(a, b) ? a + b : lesser(a, b); }
double maximum(double a, double b) { return std::isunordered(a, b) ? a + b : greater(a, b); }
double if_negative(double x, double then, double otherwise) { return x < 0 ? then : otherwise; }
double normal_tail(double t) { return std::erfc(t / std::numbers::sqrt2) / 2; }

#include "core/portable/post_op_formulas.inc"

}  // namespace

void apply_to_f64(const PostStep& step, const Strip& strip, const Matrix& x, const Matrix& other) {
  with_post_kind(step.kind, [&]<PostKind kKind>() {
    for (i64 row = 0; row < strip.rows; ++row) {
      double* const values = strip.start.as<double>() + row * strip.pitch;
      for (int i = 0; i < strip.columns; ++i) {
        if constexpr (is_binary(kKind)) {
          const double value = x.start.as<double>()[row * x.row_stride + i];
          const double operand = step.a * other.start.as<double>()[row * other.row_stride + i * other.column_stride];
          values[i] = step.reversed ? binary_post_op<kKind>(operand, value) : binary_post_op<kKind>(value, operand);
        } else {
          values[i] = unary_post_op<kKind>(values[i], step.a, step.b);
        }
      }
    }
  });
}

}  // namespace fusium::cpu
