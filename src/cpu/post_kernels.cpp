#include "cpu/post_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/post_kernels.cpp"
#include <hwy/foreach_target.h>

#include "cpu/functions-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {
namespace {

#include "core/portable/post_op_formulas.inc"

/// Goes over the padding between rows too, which is cheaper than stopping at it.
template <PostKind kKind>
HWY_NOINLINE void apply_unary(const PostStep& step, const Strip& strip) {
  constexpr int kCount = 4;
  static_assert(kCount * kLanes <= kStripSlack);
  using Values = Bundle<kCount>;
  const Values a(static_cast<float>(step.a));
  const Values b(static_cast<float>(step.b));
  auto* values = strip.start.as<float>();
  for (const float* const end = values + strip.rows * strip.pitch; values < end; values += kCount * kLanes) {
    const Values x = Values::of([&](int i) FUSIUM_LAMBDA { return load(values + i * kLanes); });
    const Values result = unary_post_op<kKind>(x, a, b);
    FUSIUM_UNROLL
    for (int i = 0; i < kCount; ++i) store(result[i], values + i * kLanes);
  }
}

template <PostKind kKind, bool kReversed, bool kRepeated>
HWY_NOINLINE void apply_binary(const PostStep& step, const Strip strip, const Matrix x, const Matrix other) {
  using Value = Bundle<1>;
  const Value alpha(static_cast<float>(step.a));
  const auto combine = [&](Value value, Value operand) FUSIUM_LAMBDA {
    return (kReversed ? binary_post_op<kKind>(alpha * operand, value)
                      : binary_post_op<kKind>(value, alpha * operand))[0];
  };
  const int whole = strip.columns / kLanes * kLanes;
  const int rest = strip.columns - whole;
  for (i64 row = 0; row < strip.rows; ++row) {
    const float* const values = x.start.as<float>() + row * x.row_stride;
    const float* const operands = other.start.as<float>() + row * other.row_stride;
    float* const target = strip.start.as<float>() + row * strip.pitch;
    const Vec first = splat(*operands);
#pragma GCC unroll 2
    for (int i = 0; i < whole; i += kLanes)
      store(combine(load(values + i), kRepeated ? first : load(operands + i)), target + i);
    if (rest == 0) continue;
    store(combine(hn::LoadN(kF, values + whole, rest), kRepeated ? first : hn::LoadN(kF, operands + whole, rest)),
          target + whole);
  }
}

void apply(const PostStep& step, const Strip& strip, const Matrix& x, const Matrix& other) {
  with_post_kind(step.kind, [&]<PostKind kKind>() HWY_ATTR {
    if constexpr (is_binary(kKind)) {
      constexpr bool kOrdered = kKind == PostKind::sub || kKind == PostKind::div;
      constexpr std::array kVariants{apply_binary<kKind, false, false>, apply_binary<kKind, false, true>,
                                     apply_binary<kKind, kOrdered, false>, apply_binary<kKind, kOrdered, true>};
      kVariants[(step.reversed ? 2 : 0) + (other.column_stride == 0 ? 1 : 0)](step, strip, x, other);
    } else {
      apply_unary<kKind>(step, strip);
    }
  });
}

PostKernels kernels() { return {.lanes = kLanes, .apply = apply}; }

}  // namespace
}  // namespace fusium::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fusium::cpu {

HWY_EXPORT(kernels);
PostKernels post_kernels(DType dtype) {
  return dtype == DType::f64 ? PostKernels{.lanes = 1, .apply = apply_to_f64} : HWY_DYNAMIC_DISPATCH(kernels)();
}

}  // namespace fusium::cpu
#endif
