// Each post-op's formula and derivative. The file has no guard and no namespace: it is included wherever a number type
// V has been defined, which on the CPU is once for each instruction set.
//
// V is made from a double, and has + - * and these functions:
//   fma(a, b, c), divide(a, b), abs, sqrt, exp, expm1, log, log1p, tanh
//   minimum(a, b), maximum(a, b)      NaN if either is
//   if_negative(x, then, otherwise)
//   normal_tail(t)                    the chance that a standard normal exceeds t, for t in [0, 40]

// gelu_tanh's polynomial, doubled: (1 + tanh(u)) / 2 is sigmoid(2 u).
constexpr double kGeluLinear = 2 * 0.7978845608028654;
constexpr double kGeluCubic = kGeluLinear * 0.044715;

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
    return x * sigmoid_of(x * fma(x * x, V(kGeluCubic), V(kGeluLinear)));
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

/// `positive` above zero, `negative` below it, and `zero` at it.
template <class V>
FUSIUM_PORTABLE V by_sign(V x, V negative, V zero, V positive) {
  return if_negative(x, negative, if_negative(x * V(-1.0), positive, zero));
}

/// `inside` strictly between the bounds, and otherwise zero.
template <class V>
FUSIUM_PORTABLE V between(V x, V low, V high, V inside) {
  return if_negative(maximum(low - x, x - high), inside, V(0.0));
}

/// sigmoid(x) * sigmoid(-x), in a form that keeps its digits on both tails.
template <class V>
FUSIUM_PORTABLE V sigmoid_slope_of(V x) {
  const V e = exp(abs(x) * V(-1.0));
  return divide(e, (e + V(1.0)) * (e + V(1.0)));
}

/// At a corner, it is the one that PyTorch takes.
template <PostKind kKind, class V>
FUSIUM_PORTABLE V unary_slope(V x, [[maybe_unused]] V a, [[maybe_unused]] V b) {
  if constexpr (kKind == PostKind::relu) {
    return if_negative(x * V(-1.0), V(1.0), maximum(x, V(0.0)));  // The maximum passes NaN on.
  } else if constexpr (kKind == PostKind::leaky_relu) {
    return if_negative(x * V(-1.0), V(1.0), a);
  } else if constexpr (kKind == PostKind::gelu) {
    const V t = minimum(abs(x), V(40.0));
    const V on_the_left = normal_tail(t) - t * exp(t * t * V(-0.5)) * V(0.3989422804014327);
    return if_negative(x, on_the_left, V(1.0) - on_the_left);
  } else if constexpr (kKind == PostKind::gelu_tanh) {
    const V t = minimum(maximum(x, V(-40.0)), V(40.0));
    const V u = t * fma(t * t, V(kGeluCubic), V(kGeluLinear));
    return fma(sigmoid_slope_of(u), t * fma(t * t, V(3 * kGeluCubic), V(kGeluLinear)), sigmoid_of(u));
  } else if constexpr (kKind == PostKind::silu) {
    return fma(sigmoid_slope_of(x), x, sigmoid_of(x));
  } else if constexpr (kKind == PostKind::sigmoid) {
    return sigmoid_slope_of(x);
  } else if constexpr (kKind == PostKind::tanh) {
    return sigmoid_slope_of(x + x) * V(4.0);
  } else if constexpr (kKind == PostKind::hardswish) {
    return hard_sigmoid_of(x) + between(x, V(-3.0), V(3.0), x * V(1.0 / 6));
  } else if constexpr (kKind == PostKind::hardsigmoid) {
    return between(x, V(-3.0), V(3.0), V(1.0 / 6));
  } else if constexpr (kKind == PostKind::hardtanh) {
    return between(x, a, b, V(1.0));
  } else if constexpr (kKind == PostKind::elu) {
    return if_negative(x * V(-1.0), V(1.0), a * exp(minimum(x, V(0.0))));
  } else if constexpr (kKind == PostKind::mish) {
    const V t = minimum(x, V(20.0));
    const V e = exp(t);
    const V n = e * (e + V(2.0));
    const V share = divide(V(1.0), n + V(2.0));
    return share * fma(t * V(4.0), (n - e) * share, n);
  } else if constexpr (kKind == PostKind::softplus) {
    return sigmoid_of(x * a);
  } else if constexpr (kKind == PostKind::exp) {
    return exp(x);
  } else if constexpr (kKind == PostKind::log) {
    return divide(V(1.0), x);
  } else if constexpr (kKind == PostKind::abs) {
    return by_sign(x, V(-1.0), x, V(1.0));
  } else if constexpr (kKind == PostKind::sqrt) {
    return divide(V(0.5), sqrt(x));
  } else if constexpr (kKind == PostKind::square) {
    return x + x;
  } else {
    static_assert(kKind == PostKind::linear);
    return a;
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

/// With respect to the left operand, or the right. Equal operands of min and max take half each.
template <PostKind kKind, bool kRight, class V>
FUSIUM_PORTABLE V binary_slope([[maybe_unused]] V left, [[maybe_unused]] V right) {
  if constexpr (kKind == PostKind::add || kKind == PostKind::sub) {
    return V(kKind == PostKind::sub && kRight ? -1.0 : 1.0);
  } else if constexpr (kKind == PostKind::mul) {
    return kRight ? left : right;
  } else if constexpr (kKind == PostKind::div) {
    return divide(kRight ? divide(left, right) * V(-1.0) : V(1.0), right);
  } else {
    return by_sign((kKind == PostKind::max) == kRight ? right - left : left - right, V(0.0), V(0.5), V(1.0));
  }
}

template <PostKind kKind, PostForm kForm, class V>
FUSIUM_PORTABLE V unary_step(V x, V a, V b) {
  if constexpr (kForm == PostForm::value) {
    return unary_post_op<kKind>(x, a, b);
  } else {
    return unary_slope<kKind>(x, a, b);
  }
}

template <PostKind kKind, PostForm kForm, class V>
FUSIUM_PORTABLE V binary_step(V left, V right) {
  if constexpr (kForm == PostForm::value) {
    return binary_post_op<kKind>(left, right);
  } else if constexpr (kForm == PostForm::chain_rule) {
    return by_sign(left, left * right, left, left * right);
  } else {
    return binary_slope<kKind, kForm == PostForm::right_slope>(left, right);
  }
}
