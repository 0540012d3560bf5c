// Arithmetic on several vectors at once. A formula is one long chain of dependent instructions, and a processor looks
// too short a way ahead to overlap one vector's chain with the next; written on a Bundle, the chains are interleaved.
#if defined(FUSIUM_CPU_MATH_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSIUM_CPU_MATH_INL
#undef FUSIUM_CPU_MATH_INL
#else
#define FUSIUM_CPU_MATH_INL
#endif

#include "cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {

template <int kCount>
struct Bundle {
  Vec parts[kCount];

  Bundle() = default;
  HWY_INLINE Bundle(Vec value) {
    FUSIUM_UNROLL
    for (Vec& part : parts) part = value;
  }
  HWY_INLINE Bundle(float value) : Bundle(splat(value)) {}

  /// The bundle of part(0), part(1), ...
  template <class Part>
  static HWY_INLINE Bundle of(const Part& part) {
    Bundle result;
    FUSIUM_UNROLL
    for (int i = 0; i < kCount; ++i) result.parts[i] = part(i);
    return result;
  }

  HWY_INLINE Vec operator[](int i) const { return parts[i]; }
};

template <int kCount>
using BundleArgument = const Same<Bundle<kCount>>&;

#define FUSIUM_LANEWISE(name, parameters, expression)                           \
  template <int kCount>                                                         \
  HWY_INLINE Bundle<kCount> name parameters {                                   \
    return Bundle<kCount>::of([&](int i) FUSIUM_LAMBDA { return expression; }); \
  }
#define FUSIUM_UNARY(name, expression) FUSIUM_LANEWISE(name, (const Bundle<kCount>& a), expression)
#define FUSIUM_BINARY(name, expression) \
  FUSIUM_LANEWISE(name, (const Bundle<kCount>& a, BundleArgument<kCount> b), expression)

FUSIUM_BINARY(operator+, hn::Add(a[i], b[i]))
FUSIUM_BINARY(operator-, hn::Sub(a[i], b[i]))
FUSIUM_BINARY(operator*, hn::Mul(a[i], b[i]))
FUSIUM_LANEWISE(fma, (const Bundle<kCount>& a, BundleArgument<kCount> b, BundleArgument<kCount> c),
                hn::MulAdd(a[i], b[i], c[i]))
FUSIUM_BINARY(divide, hn::Div(a[i], b[i]))
FUSIUM_UNARY(abs, hn::Abs(a[i]))
FUSIUM_UNARY(sqrt, hn::Sqrt(a[i]))
FUSIUM_BINARY(with_sign_of, hn::CopySign(a[i], b[i]))
FUSIUM_LANEWISE(if_negative, (const Bundle<kCount>& a, BundleArgument<kCount> b, BundleArgument<kCount> c),
                hn::IfThenElse(hn::Lt(a[i], hn::Zero(kF)), b[i], c[i]))

// at_least(a, b) and at_most(a, b) are max(a, b) and min(a, b), but NaN where a is.
#if HWY_ARCH_X86
FUSIUM_BINARY(at_least, hn::Max(b[i], a[i]))  // The instruction gives its second operand if either is NaN.
FUSIUM_BINARY(at_most, hn::Min(b[i], a[i]))
#else
FUSIUM_BINARY(at_most, hn::IfThenElse(hn::Gt(a[i], b[i]), b[i], a[i]))
FUSIUM_BINARY(at_least, hn::IfThenElse(hn::Lt(a[i], b[i]), b[i], a[i]))
#endif

// These two are NaN if either operand is: a mask's true is one. Where b is a constant, so is the mask.
FUSIUM_BINARY(or_nan_of, hn::Or(a[i], hn::VecFromMask(kF, hn::IsNaN(b[i]))))
FUSIUM_BINARY(minimum, or_nan_of<1>(at_most<1>(a[i], b[i]), b[i])[0])
FUSIUM_BINARY(maximum, or_nan_of<1>(at_least<1>(a[i], b[i]), b[i])[0])

/// Moves the low bits into the exponent.
FUSIUM_UNARY(low_bits_as_exponent, hn::BitCast(kF, hn::ShiftLeft<23>(hn::BitCast(kU, a[i]))))

#undef FUSIUM_BINARY
#undef FUSIUM_UNARY
#undef FUSIUM_LANEWISE

/// Adding it to x leaves the biased exponent of 2^round(x) in the low bits.
constexpr float kRounder = 0x1.8p23F + 127;

/// 2^x for x below 127, to a relative 2e-7. It is exactly 1 at 0, and exactly 0 from -127 down.
template <int kCount>
HWY_INLINE Bundle<kCount> exp2(const Bundle<kCount>& unbounded) {
  const Bundle<kCount> x = at_least(unbounded, -127.0F);
  const Bundle<kCount> shifted = x + kRounder;
  const Bundle<kCount> fraction = x - (shifted - kRounder);
  Bundle<kCount> power = fma(fraction, 0.00132647272F, 0.00967151281F);
  power = fma(power, fraction, 0.0555073374F);
  power = fma(power, fraction, 0.240222421F);
  power = fma(power, fraction, 0.693146978F);
  return fma(power, fraction, 1.0F) * low_bits_as_exponent(shifted);
}

}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
