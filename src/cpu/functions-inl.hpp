// The elementary functions that post-ops are made of, each to a few units in the last place, and NaN for NaN.
#if defined(FUSIUM_CPU_FUNCTIONS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_FUNCTIONS_INL
#undef FUSIUM_CPU_FUNCTIONS_INL
#else
#define FUSIUM_CPU_FUNCTIONS_INL
#endif

#include <hwy/contrib/math/math-inl.h>

#include "cpu/math-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

/// The coefficients go from the highest power down.
template <int kCount, class... Rest>
HWY_INLINE Bundle<kCount> polynomial(const Bundle<kCount>& x, float first, Rest... rest) {
  Bundle<kCount> sum = first;
  ((sum = fma(sum, x, rest)), ...);
  return sum;
}

/// e^x / 2^n - 1, where n is the whole number nearest to x / ln 2.
template <int kCount>
HWY_INLINE Bundle<kCount> reduced_expm1(const Bundle<kCount>& x, const Bundle<kCount>& n) {
  const Bundle<kCount> r = fma(n, 2.12194440e-4F, fma(n, -0.693359375F, x));  // The first product is exact.
  return fma(polynomial(r, 0.00138558047F, 0.00836366024F, 0.0416674877F, 0.166665658F, 0.499999976F), r * r, r);
}

template <int kCount>
HWY_INLINE Bundle<kCount> exp(const Bundle<kCount>& unbounded) {
  const Bundle<kCount> x = at_most(at_least(unbounded, -104.0F), 89.0F);
  const Bundle<kCount> shifted = fma(x, kLog2E, kRounder);
  const Bundle<kCount> n = shifted - kRounder;
  // 2^n comes as two factors, since it alone may be out of range.
  const Bundle<kCount> half = fma(n, 0.5F, kRounder);
  const Bundle<kCount> first = low_bits_as_exponent(half);
  return fma(reduced_expm1(x, n), first, first) * low_bits_as_exponent(shifted - (half - kRounder));
}

/// For x up to 88.
template <int kCount>
HWY_INLINE Bundle<kCount> expm1(const Bundle<kCount>& unbounded) {
  const Bundle<kCount> x = at_least(unbounded, -30.0F);
  const Bundle<kCount> shifted = fma(x, kLog2E, kRounder);
  const Bundle<kCount> power = low_bits_as_exponent(shifted);
  return fma(reduced_expm1(x, shifted - kRounder), power, power - 1.0F);
}

template <int kCount>
HWY_INLINE Bundle<kCount> tanh(const Bundle<kCount>& x) {
  const Bundle<kCount> e = expm1(abs(x) * -2.0F);
  return with_sign_of(divide(e, e + 2.0F), x);
}

template <int kCount>
HWY_INLINE Bundle<kCount> log(const Bundle<kCount>& x) {
  return Bundle<kCount>::of([&](int i) FUSIUM_LAMBDA {
    // Highway's is for positive, finite numbers. Of the others, the root is right for all but zero.
    const auto ordinary = hn::And(hn::Gt(x[i], hn::Zero(kF)), hn::Lt(x[i], splat(kInfinity)));
    const Vec special = hn::IfThenElse(hn::Eq(x[i], hn::Zero(kF)), splat(-kInfinity), hn::Sqrt(x[i]));
    return hn::IfThenElse(ordinary, hn::Log(kF, x[i]), special);
  });
}

/// For x in [0, 1].
template <int kCount>
HWY_INLINE Bundle<kCount> log1p(const Bundle<kCount>& x) {
  const Bundle<kCount> sum = x + 1.0F;
  return log(sum) + divide(x - (sum - 1.0F), sum);  // The second term restores what the sum rounded away.
}

/// The density's exponential times a polynomial in 1 / (t + 4.25), which is fitted to a relative 1.3e-7.
template <int kCount>
HWY_INLINE Bundle<kCount> normal_tail(const Bundle<kCount>& t) {
  const Bundle<kCount> u = divide(Bundle<kCount>(1.0F), t + 4.25F);
  const Bundle<kCount> ratio = polynomial(u, -6751.02919F, 5167.18456F, -825.080254F, 242.838504F, 12.3283131F,
                                          7.48095758F, 1.67665612F, 0.399163646F);
  return ratio * u * exp2(t * t * (-0.5F * kLog2E));
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
