// Each post-op's formula. The file has no guard and no namespace: it is included wherever a number type V has been
// defined, which on the CPU is once for each instruction set.
//
// V is made from a double, and has + - * and these functions:
//   fma(a, b, c), divide(a, b), abs, sqrt, exp, expm1, log, log1p, tanh
//   minimum(a, b), maximum(a, b)      NaN if either is
//   if_negative(x, then, otherwise)
//   normal_tail(t)                    the chance that a standard normal exceeds t, for t in [0, 40]

template <class V>
FUSIUM_PORTABLE V sigmoid_of(V x) {
  return divide(V(1.0), V(1.0) + exp(x * V(-1.0)));
}

template <class V>
FUSIUM_PORTABLE V hard_sigmoid_of(V x) {
  return minimum(maximum(fma(x, V(1.0 / 6), V(0.5)), V(0.0)), V(1.0));
}

template <PostKind kKind, class V>
FUSIUM_PORTABLE V unary_post_op(V x, [[maybe_unused]] V a, [[maybe_unused]] V b) {
  if constexpr (kKind == PostKind::relu) {
    return maximum(x, V(0.0));
  } else if constexpr (kKind == PostKind::leaky_relu) {
    return if_negative(x, x * a, x);
  } else if constexpr (kKind == PostKind::gelu) {
    const V t = minimum(abs(x), V(40.0));  // Written on the tail, it keeps its digits for negative x.
    return maximum(x, V(0.0)) - t * normal_tail(t);
  } else if constexpr (kKind == PostKind::gelu_tanh) {
    constexpr double kScale = 2 * 0.7978845608028654;  // (1 + tanh(u)) / 2 is sigmoid(2 u).
    return x * sigmoid_of(x * fma(x * x, V(kScale * 0.044715), V(kScale)));
  } else if constexpr (kKind == PostKind::silu) {
    return x * sigmoid_of(x);
  } else if constexpr (kKind == PostKind::sigmoid) {
    return sigmoid_of(x);
  } else if constexpr (kKind == PostKind::tanh) {
    return tanh(x);
  } else if constexpr (kKind == PostKind::hardswish) {
    return x * hard_sigmoid_of(x);
  } else if constexpr (kKind == PostKind::hardsigmoid) {
    return hard_sigmoid_of(x);
  } else if constexpr (kKind == PostKind::hardtanh) {
    return minimum(maximum(x, a), b);
  } else if constexpr (kKind == PostKind::elu) {
    return if_negative(x, a * expm1(minimum(x, V(0.0))), x);
  } else if constexpr (kKind == PostKind::mish) {
    const V e = exp(minimum(x, V(20.0)));  // tanh(log(1 + e)) is n / (n + 2).
    const V n = e * (e + V(2.0));
    return x * divide(n, n + V(2.0));
  } else if constexpr (kKind == PostKind::softplus) {
    const V scaled = x * a;
    return divide(maximum(scaled, V(0.0)) + log1p(exp(abs(scaled) * V(-1.0))), a);
  } else if constexpr (kKind == PostKind::exp) {
    return exp(x);
  } else if constexpr (kKind == PostKind::log) {
    return log(x);
  } else if constexpr (kKind == PostKind::abs) {
    return abs(x);
  } else if constexpr (kKind == PostKind::sqrt) {
    return sqrt(x);
  } else if constexpr (kKind == PostKind::square) {
    return x * x;
  } else {
    static_assert(kKind == PostKind::linear);
    return fma(x, a, b);
  }
}

template <PostKind kKind, class V>
FUSIUM_PORTABLE V binary_post_op(V left, V right) {
  if constexpr (kKind == PostKind::add) {
    return left + right;
  } else if constexpr (kKind == PostKind::sub) {
    return left - right;
  } else if constexpr (kKind == PostKind::mul) {
    return left * right;
  } else if constexpr (kKind == PostKind::div) {
    return divide(left, right);
  } else if constexpr (kKind == PostKind::min) {
    return minimum(left, right);
  } else {
    static_assert(kKind == PostKind::max);
    return maximum(left, right);
  }
}
