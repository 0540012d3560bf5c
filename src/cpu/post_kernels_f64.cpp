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

void apply_to_f64(const PostPass& pass) {
  const auto at = [](const Matrix& matrix, i64 row, i64 column) -> double& {
    return matrix.start.as<double>()[row * matrix.row_stride + column * matrix.column_stride];
  };
  with_post_step(pass.step, [&]<PostKind kKind, PostForm kForm>() {
    for (int row = 0; row < pass.rows; ++row) {
      for (int i = 0; i < pass.columns; ++i) {
        const double x = at(pass.x, row, i);
        const double other = pass.alpha * at(pass.other, row, i);
        double& result = at(pass.target, row, i);
        if constexpr (is_binary(kKind)) {
          result = pass.step.reversed ? binary_step<kKind, kForm>(other, x) : binary_step<kKind, kForm>(x, other);
        } else {
          result = unary_step<kKind, kForm>(x + other, pass.step.a, pass.step.b);
        }
      }
    }
  });
}

}  // namespace fusium::cpu
