// One warp's matrix instructions: a 16 x 8 accumulator, and 32 bytes along the sum.
#pragma once

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/f32_math.hpp"

namespace fusium::cuda {

/// d += a b. With f32 the operands' low 13 bits are ignored, which is TF32.
template <class T>
FUSIUM_DEVICE void mma(float* d, const u32* a, const u32* b) {
#define FUSIUM_MMA(shape_and_types)                                                                              \
  asm("mma.sync.aligned." shape_and_types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kSame<T, f16>) {
    FUSIUM_MMA("m16n8k16.row.col.f32.f16.f16");
  } else if constexpr (kSame<T, bf16>) {
    FUSIUM_MMA("m16n8k16.row.col.f32.bf16.bf16");
  } else {
    FUSIUM_MMA("m16n8k8.row.col.f32.tf32.tf32");
  }
#undef FUSIUM_MMA
}

/// The same in 16 bits with half the sum: two words of `a` and one of b.
template <class T>
FUSIUM_DEVICE void mma_half(float* d, const u32* a, u32 b) {
#define FUSIUM_MMA(types)                                                                                      \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                         \
      : "r"(a[0]), "r"(a[1]), "r"(b))
  if constexpr (kSame<T, f16>) {
    FUSIUM_MMA("f16.f16");
  } else {
    FUSIUM_MMA("bf16.bf16");
  }
#undef FUSIUM_MMA
}

/// d += a b for 8 x 8 results and a sum of 4: one of a strip's two halves.
FUSIUM_DEVICE void mma_f64(double* d, double a, double b) {
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(d[0]), "+d"(d[1])
      : "d"(a), "d"(b));
}

/// Tensor cores truncate as they add, which makes a long sum drift. Moving it into an ordinary one now and then cures
/// that.
template <int kCount>
FUSIUM_DEVICE void flush(float (&sums)[kCount], float (&totals)[kCount]) {
  FUSIUM_UNROLL
  for (int i = 0; i < kCount; ++i) {
    totals[i] += sums[i];
    sums[i] = 0;
  }
}

FUSIUM_DEVICE void round_to_tf32(u32 (&words)[4]) {
  FUSIUM_UNROLL
  for (u32& word : words) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
}

/// x, or the nearest number that is finite in TF32 and bf16. When x is cut into parts, an infinity then lives in the
/// remainder alone, and does not turn into the NaN of inf - inf.
FUSIUM_DEVICE float clamp_to_finite(float x) {
  constexpr float kLargest = 0x1.fep127F;
#if __CUDA_ARCH__ >= 860
  asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(kLargest));
  return x;
#else
  return fminf(fmaxf(x, -kLargest), kLargest);
#endif
}

/// The leading 11 bits of x, after adding `bias` below them.
FUSIUM_DEVICE u32 leading_bits(float x, u32 bias) { return (__float_as_uint(clamp_to_finite(x)) + bias) & 0xffffe000; }

/// An f32 factor as its leading bits, which are multiplied in TF32, and what the two cross terms need.
///
/// F32Math::split: those terms are 2^-11 as large, so bf16 does for them, and they are one instruction, in which a pair
/// of bf16 takes the place of each TF32. The error is about 2^-20 of a product.
/// F32Math::triple: the remainder in TF32, for an instruction each. The error is about 2^-23.
struct SplitF32 {
  u32 high;
  u32 corrections;
};

template <F32Math kMath, bool kWeight>
FUSIUM_DEVICE SplitF32 split_f32(float x) {
  const u32 high = leading_bits(x, kWeight || kMath == F32Math::triple ? 0x1000 : 0);
  const float leading = __uint_as_float(high);
  if constexpr (kMath == F32Math::triple) return {high, __float_as_uint(x - leading)};
  return {high, kWeight ? pack<bf16>(leading, x - leading) : pack<bf16>(x - leading, leading)};
}

/// The A operand of a matrix kernel's step. Load `words`, then prepare().
template <F32Math kMath>
struct InputFragment {
  u32 words[4];
  u32 corrections[4];

  FUSIUM_DEVICE void prepare() {
    if constexpr (kMath == F32Math::tf32) round_to_tf32(words);
    if constexpr (planes_of(kMath) > 1) {
      FUSIUM_UNROLL
      for (int i = 0; i < 4; ++i) {
        const SplitF32 parts = split_f32<kMath, false>(__uint_as_float(words[i]));
        words[i] = parts.high;
        corrections[i] = parts.corrections;
      }
    }
  }
};

/// f32 operands as the sums of two TF32 parts, which together keep 23 of their 24 bits. Attention's scores need them:
/// their errors are exponentiated.
template <int kCount>
struct SplitTf32 {
  u32 high[kCount];
  u32 low[kCount];

  FUSIUM_DEVICE void set(int i, float x) {
    const SplitF32 parts = split_f32<F32Math::triple, false>(x);
    high[i] = parts.high;
    low[i] = parts.corrections;
  }
};

/// An f32 product as three of TF32. Tensor cores truncate as they add, so the small terms have their own accumulator,
/// and callers keep both short.
FUSIUM_DEVICE void mma_split(float* large, float* small, const SplitTf32<4>& a, const SplitTf32<2>& b) {
  mma<f32>(small, a.low, b.high);
  mma<f32>(large, a.high, b.high);
  mma<f32>(small, a.high, b.low);
}

}  // namespace fusium::cuda
