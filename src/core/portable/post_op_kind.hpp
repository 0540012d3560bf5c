#pragma once

#include "core/portable/prelude.hpp"

// clang-format off
/// X(name, how many of the parameters a and b it takes, a's default, b's default), in the order of fusium::Op.
#define FUSIUM_POST_OPS(X) \
  X(relu, 0, 0, 0) X(leaky_relu, 1, 0.01, 0) X(gelu, 0, 0, 0) X(gelu_tanh, 0, 0, 0) \
  X(silu, 0, 0, 0) X(sigmoid, 0, 0, 0) X(tanh, 0, 0, 0) X(hardswish, 0, 0, 0) \
  X(hardsigmoid, 0, 0, 0) X(hardtanh, 2, -1, 1) X(elu, 1, 1, 0) X(mish, 0, 0, 0) \
  X(softplus, 1, 1, 0) X(exp, 0, 0, 0) X(log, 0, 0, 0) X(abs, 0, 0, 0) \
  X(sqrt, 0, 0, 0) X(square, 0, 0, 0) X(linear, 2, 1, 0) X(add, 1, 1, 0) \
  X(sub, 1, 1, 0) X(mul, 1, 1, 0) X(div, 1, 1, 0) X(min, 1, 1, 0) \
  X(max, 1, 1, 0)
// clang-format on

namespace fusium {

#define FUSIUM_ENUMERATOR(name, ...) name,
enum class PostKind : u8 { FUSIUM_POST_OPS(FUSIUM_ENUMERATOR) };
#undef FUSIUM_ENUMERATOR

/// What a step computes of its operation.
enum class PostForm : u8 {
  value,
  slope,        ///< The derivative with respect to x, or to the left operand.
  right_slope,  ///< That with respect to the right one.
  chain_rule,   ///< Of `mul` only: a slope times a gradient, but zero wherever the slope is.
  kept,         ///< Nothing: x goes on unrounded, and is also written to the operand. The kind is a unary one.
};

FUSIUM_PORTABLE constexpr bool is_binary(PostKind kind) { return kind >= PostKind::add; }

}  // namespace fusium
