// The elementwise operations, from which fusium::Op, Python's names and the kernels' cases are made.
#pragma once

// clang-format off
/// X(name, how many of the parameters a and b it takes, a's default, b's default). The unary ones come first.
#define FUSIUM_POST_OPS(X) \
  X(relu, 0, 0, 0) \
  X(leaky_relu, 1, 0.01, 0)  /* Has the slope a below zero. */ \
  X(gelu, 0, 0, 0) \
  X(gelu_tanh, 0, 0, 0) \
  X(silu, 0, 0, 0) \
  X(sigmoid, 0, 0, 0) \
  X(tanh, 0, 0, 0) \
  X(hardswish, 0, 0, 0) \
  X(hardsigmoid, 0, 0, 0) \
  X(hardtanh, 2, -1, 1)      /* Clamps to [a, b]. */ \
  X(elu, 1, 1, 0)            /* a * (exp(x) - 1) below zero. */ \
  X(mish, 0, 0, 0) \
  X(softplus, 1, 1, 0)       /* log(1 + exp(a * x)) / a */ \
  X(exp, 0, 0, 0) \
  X(log, 0, 0, 0) \
  X(abs, 0, 0, 0) \
  X(sqrt, 0, 0, 0) \
  X(square, 0, 0, 0) \
  X(linear, 2, 1, 0)         /* a * x + b */ \
  X(add, 1, 1, 0)            /* From here on: x OP a * other, with `other` broadcast. */ \
  X(sub, 1, 1, 0) \
  X(mul, 1, 1, 0) \
  X(div, 1, 1, 0) \
  X(min, 1, 1, 0) \
  X(max, 1, 1, 0)
// clang-format on

#define FUSIUM_ENUMERATOR(name, ...) name,
