// The number type that post-ops are computed in.
#pragma once

#include "core/portable/post_op_kind.hpp"
#include "cuda/kernels/elements.cuh"

namespace fusium::cuda::math {

/// Enough digits for a result of type Out: f64, f32, or f32 with the hardware's approximations.
template <class Out>
struct Number {
  static constexpr bool kWide = kSame<Out, f64>;
  static constexpr bool kRough = sizeof(Out) == 2;

  Accumulator<Out> value;

  FUSIUM_PORTABLE explicit Number(float x) : value(x) {}
  FUSIUM_PORTABLE explicit Number(double x) : value(static_cast<Accumulator<Out>>(x)) {}
};

#define FUSIUM_FUNCTION(name, ...) \
  template <class T>               \
  FUSIUM_DEVICE Number<T> name(__VA_ARGS__)

FUSIUM_FUNCTION(operator+, Number<T> a, Number<T> b) { return Number<T>(a.value + b.value); }
FUSIUM_FUNCTION(operator-, Number<T> a, Number<T> b) { return Number<T>(a.value - b.value); }
FUSIUM_FUNCTION(operator*, Number<T> a, Number<T> b) { return Number<T>(a.value * b.value); }
FUSIUM_FUNCTION(fma, Number<T> a, Number<T> b, Number<T> c) { return Number<T>(a.value * b.value + c.value); }
FUSIUM_FUNCTION(if_negative, Number<T> x, Number<T> then, Number<T> otherwise) {
  return x.value < 0 ? then : otherwise;
}

#define FUSIUM_IN_PRECISION(name, function)     \
  FUSIUM_FUNCTION(name, Number<T> x) {          \
    if constexpr (Number<T>::kWide) {           \
      return Number<T>(::function(x.value));    \
    } else {                                    \
      return Number<T>(::function##f(x.value)); \
    }                                           \
  }
FUSIUM_IN_PRECISION(abs, fabs)
FUSIUM_IN_PRECISION(expm1, expm1)
FUSIUM_IN_PRECISION(log, log)
FUSIUM_IN_PRECISION(log1p, log1p)
FUSIUM_IN_PRECISION(tanh, tanh)
#undef FUSIUM_IN_PRECISION

FUSIUM_FUNCTION(minimum, Number<T> a, Number<T> b) {
  if constexpr (Number<T>::kWide) {
    return a.value < b.value || a.value != a.value ? a : b;
  } else {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a.value) : "f"(b.value));
    return a;
  }
}

FUSIUM_FUNCTION(maximum, Number<T> a, Number<T> b) {
  if constexpr (Number<T>::kWide) {
    return a.value > b.value || a.value != a.value ? a : b;
  } else {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a.value) : "f"(b.value));
    return a;
  }
}

FUSIUM_FUNCTION(divide, Number<T> a, Number<T> b) {
  if constexpr (Number<T>::kWide) {
    a.value /= b.value;
  } else if constexpr (Number<T>::kRough) {
    a.value *= fast_reciprocal(b.value);
  } else {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a.value) : "f"(b.value));  // Two ulps, and no slow path.
  }
  return a;
}

FUSIUM_FUNCTION(sqrt, Number<T> x) {
  if constexpr (Number<T>::kWide) {
    x.value = ::sqrt(x.value);
  } else {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x.value));
  }
  return x;
}

FUSIUM_FUNCTION(exp, Number<T> x) {
  if constexpr (Number<T>::kWide) {
    return Number<T>(::exp(x.value));
  } else {
    return Number<T>(Number<T>::kRough ? fast_exp2(x.value * kLog2E) : expf(x.value));
  }
}

FUSIUM_FUNCTION(normal_tail, Number<T> x) {
  const auto t = x.value;
  if constexpr (Number<T>::kWide) {
    return Number<T>(normcdf(-t));
  } else if constexpr (Number<T>::kRough) {
    // Its logarithm, fitted to a relative 7e-5 * (1 + t^2) up to 6, and falling from there on.
    return Number<T>(fast_exp2(
        ((((-0.00028081463F * t + 0.00554334276F) * t - 0.0478093621F) * t - 0.463743756F) * t - 1.14988574F) * t - 1));
  } else {
    return Number<T>(normcdff(-t));
  }
}

#undef FUSIUM_FUNCTION

#include "core/portable/post_op_formulas.inc"

}  // namespace fusium::cuda::math
