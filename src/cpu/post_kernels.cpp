#include "cpu/post_kernels.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/post_kernels.cpp"
#include <hwy/foreach_target.h>

#include "cpu/functions-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace fusium::cpu::HWY_NAMESPACE {
namespace {

#include "core/portable/post_op_formulas.inc"

template <PostKind kKind, PostForm kForm, bool kReversed>
HWY_NOINLINE void apply_kind(const PostPass& pass) {
  const Vec a = splat(static_cast<float>(pass.step.a));
  const Vec b = splat(static_cast<float>(pass.step.b));
  const Vec alpha = splat(static_cast<float>(pass.alpha));
  const auto formula = [&]<class V>(const V& x, const V& other) FUSIUM_LAMBDA {
    if constexpr (!is_binary(kKind)) {
      return unary_step<kKind, kForm>(fma(other, alpha, x), V(a), V(b));
    } else {
      return kReversed ? binary_step<kKind, kForm>(other * alpha, x) : binary_step<kKind, kForm>(x, other * alpha);
    }
  };
  constexpr int kCount = 4;
  const int columns = pass.columns;
  const int last = greater(columns - kLanes, 0);
  const i64 other_stride = pass.other.column_stride;
  // An operand that a whole row shares is read from here, so that one loop serves both kinds.
  HWY_ALIGN float repeated[kCount * kLanes];
  for (i64 row = 0; row < pass.rows; ++row) {
    const float* const x = pass.x.start.as<float>() + row * pass.x.row_stride;
    const float* other = pass.other.start.as<float>() + row * pass.other.row_stride;
    float* const target = pass.target.start.as<float>() + row * pass.target.row_stride;
    if (other_stride == 0) {
      if (row == 0 || pass.other.row_stride != 0) {
        const Vec value = splat(*other);
        for (int i = 0; i < kCount; ++i) store(value, repeated + i * kLanes);
      }
      other = repeated;
    }
    // The last vector may overlap the one before it, so it is read before anything is written.
    const auto load_last = [&](const float* at) FUSIUM_LAMBDA {
      return Bundle<1>(columns < kLanes ? load_first(at, columns) : load(at));
    };
    const Vec end = formula(load_last(x + last), load_last(other + last * other_stride))[0];
    i64 column = 0;
    const auto apply_here = [&]<int kVectors>() FUSIUM_LAMBDA {
      const auto load_all = [](const float* at) FUSIUM_LAMBDA {
        return Bundle<kVectors>::of([&](int i) FUSIUM_LAMBDA { return load(at + i * kLanes); });
      };
      const Bundle<kVectors> result = formula(load_all(x + column), load_all(other + column * other_stride));
      FUSIUM_UNROLL
      for (int i = 0; i < kVectors; ++i) store(result[i], target + column + i * kLanes);
    };
    for (; column + (kCount - 1) * kLanes < last; column += kCount * kLanes) apply_here.template operator()<kCount>();
#pragma GCC unroll 1
    for (; column < last; column += kLanes) apply_here.template operator()<1>();
    store(end, target + last);
  }
}

void apply(const PostPass& pass) {
  with_post_step(pass.step, [&]<PostKind kKind, PostForm kForm>() HWY_ATTR {
    constexpr bool kOrdered = kForm == PostForm::value && (kKind == PostKind::sub || kKind == PostKind::div);
    (pass.step.reversed ? apply_kind<kKind, kForm, kOrdered> : apply_kind<kKind, kForm, false>)(pass);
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
  return dtype == DType::f64 ? PostKernels{.lanes = 1, .apply = apply_to_f64} : FUSIUM_DISPATCH(kernels)();
}

}  // namespace fusium::cpu
#endif
