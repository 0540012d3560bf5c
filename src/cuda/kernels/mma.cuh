// One warp's matrix instructions: a 16 x 8 accumulator, and 32 bytes along the sum.
#pragma once

#include "cuda/kernels/elements.cuh"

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

/// f32 operands as the sums of two TF32 parts, which together keep 23 of their 24 bits.
template <int kCount>
struct SplitTf32 {
  u32 high[kCount];
  u32 low[kCount];

  FUSIUM_DEVICE void set(int i, float x) {
    // Rounded to nearest, but never to infinity: an infinite x then lives in the low part alone, and does not turn into
    // the NaN of inf - inf.
    constexpr float kLargest = 0x1.ffcp127F;
    high[i] = (__float_as_uint(fminf(fmaxf(x, -kLargest), kLargest)) + 0x1000) & 0xffffe000;
    low[i] = __float_as_uint(x - __uint_as_float(high[i]));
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
